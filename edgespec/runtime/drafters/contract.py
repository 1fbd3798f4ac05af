"""What a drafter tells the planner."""

from collections.abc import Sequence
from typing import Protocol

from edgespec.runtime.top import Top

CONTEXT_TOKENS = 8
Context = tuple[int, ...]  # the latest tokens, up to CONTEXT_TOKENS

# (kind, tokens, strengths from 0 to 1). A drafter need not know how far to trust itself: what a
# strength is worth is learnt for each kind. A plain tuple, because each round makes dozens.
Evidence = tuple[str, Sequence[int], Sequence[float]]

CANDIDATES = 6  # taken from one distribution
# Of each row that the target scores. They join the draft's trimmed head, since a rare token that
# the target has considered is often chosen soon after.
NOTED_TOKENS = 16
_FAINTEST_LOGPROB = -5.0


class Drafter(Protocol):
    """A source of guesses that cost next to nothing."""

    def guess(self, context: Context) -> list[Evidence]: ...

    def read(self, history: Sequence[int], start: int) -> None:
        """The tokens of `history` from `start` on are new."""

    def observe(self, contexts: Sequence[Context], top: Top) -> None:
        """What the target thought of each row that it scored, rejected ones too."""

    def reset(self) -> None:
        """Forget all that was learnt since loading."""


def from_logprobs(kind: str, tokens: Sequence[int], logprobs: Sequence[float]) -> Evidence:
    """Evidence from the likeliest tokens of a distribution, in order."""
    strengths = [1 - x / _FAINTEST_LOGPROB for x in logprobs if x > _FAINTEST_LOGPROB]
    return kind, tokens[: len(strengths)], strengths
