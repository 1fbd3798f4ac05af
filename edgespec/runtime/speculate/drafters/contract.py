"""What every drafter is to the planner, be it a table or a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.top import Top
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.tree import Features, Node

CANDIDATES = 6  # taken from one distribution
# Of each row that the target scores. They join the draft's trimmed head, since a rare token that
# the target has considered is often chosen soon after.
NOTED_TOKENS = 16
_FAINTEST_LOGPROB = -5.0


@dataclass(slots=True)
class Verdict:
    """What the target made of a tree."""

    history: Sequence[int]  # whose last `len(path)` tokens are new
    nodes: Sequence[Node]  # all that it scored, rejected ones too
    path: Sequence[Node]
    top: Top  # by node. Empty while the planner backs off


class Drafter:
    """Only `propose` is required. The planner learns for itself how far to trust the outcome."""

    # Of one whose passes cost time, and which is asked only where that pays.
    budget: DraftBudget | None = None
    view = "drafted"  # of one with a budget: the starting weights for the nodes that it has seen
    passes = 1  # that its last proposal took

    def for_sequence(self, target: CachedSequence) -> "Drafter":
        """A drafter that keeps state about one conversation returns a copy to hold that."""
        return self

    def begin(self, history: Sequence[int], known: int) -> None:
        """An answer starts. The tokens from `known` on were not in the target's cache."""

    def backlog(self, history: Sequence[int]) -> int:
        """The tokens that it must prefill before it can propose."""
        return 0

    def prefill(self, history: Sequence[int]) -> None:
        """Run one pass of the backlog."""

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        """What may follow each node. Its parent is earlier in `nodes`, or came in this round."""
        raise NotImplementedError

    def end_proposal(self) -> None:
        """The target's pass comes next."""

    def observe(self, verdict: Verdict) -> None:
        pass

    def reset(self) -> None:
        """Forget all that was learnt since loading."""
        if self.budget:
            self.budget.reset()


def from_logprobs(kind: str, tokens: Sequence[int], logprobs: Sequence[float]) -> Features:
    """From the likeliest tokens of a distribution, in order."""
    strengths = [1 - x / _FAINTEST_LOGPROB for x in logprobs if x > _FAINTEST_LOGPROB]
    return kind, tokens[: len(strengths)], strengths
