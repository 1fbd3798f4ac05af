"""What the planner needs from a drafter whose passes cost time."""

from collections.abc import Callable, Sequence
from typing import Protocol

from edgespec.runtime.backends.contract import Backend
from edgespec.runtime.drafters.contract import Evidence
from edgespec.runtime.tree import Node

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
