"""What a drafter tells the planner."""

from collections.abc import Callable, Sequence
from typing import Protocol

from edgespec.backends.contract import Backend
from edgespec.backends.top import Top
from edgespec.runtime.speculate.tree import CONTEXT_TOKENS as CONTEXT_TOKENS
from edgespec.runtime.speculate.tree import Context as Context
from edgespec.runtime.speculate.tree import Evidence as Evidence
from edgespec.runtime.speculate.tree import Node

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


MAX_BACKLOG = 8  # unseen tokens that may ride along with a tree's pass


class Draft(Protocol):
    backend: Backend
    relative_cost: float  # of a pass, against the target's
    agreement: float | None  # with the target, where export measured it

    def begin(self, history: Sequence[int]) -> None: ...

    def backlog(self, history: Sequence[int]) -> int:
        """The tokens that it must read before it can score a node."""

    def catch_up(self, history: Sequence[int], stop: Callable[[], bool]) -> None: ...

    def score(self, history: Sequence[int], nodes: Sequence[Node]) -> list[Evidence]:
        """Each node's parent is earlier in `nodes`, or was scored before in this round."""

    def end_proposal(self) -> None:
        """The target's pass comes next."""

    def accept(self, path: Sequence[Node]) -> None:
        """End the round, and keep what was scored of the path that the target took."""

    def add_to_head(self, tokens: Sequence[int]) -> None: ...

    def reset(self) -> None: ...
