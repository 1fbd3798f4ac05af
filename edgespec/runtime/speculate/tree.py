"""The tree of draft tokens that one pass of the target checks."""

from __future__ import annotations

from collections.abc import Sequence

CONTEXT_TOKENS = 8
Context = tuple[int, ...]  # the latest tokens, up to CONTEXT_TOKENS

# (kind, tokens, strengths from 0 to 1). A drafter need not know how far to trust itself: what a
# strength is worth is learnt for each kind. A plain tuple, because each round makes dozens.
Features = tuple[str, Sequence[int], Sequence[float]]


class Node:
    """A token and what may follow it. The root is the last token chosen, not a drafted one."""

    __slots__ = (
        *("probabilities", "children", "context", "depth", "drafted"),
        *("features", "free_features", "parent", "ranked", "reach", "token"),
    )

    def __init__(self, context: Context, parent: Node | None = None) -> None:
        self.token = context[-1]
        self.context = context
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.reach = 1.0  # the probability that the target accepts the whole path to here
        self.drafted = False  # whether the draft model has looked at what follows
        self.features: list[Features] = []
        self.free_features = 0  # the first ones, which are not the draft model's
        self.probabilities: dict[int, float] = {}  # of each next token
        self.ranked: list[tuple[float, int]] | None = None  # (probability, token); None until asked
        self.children: dict[int, Node] = {}

    def child(self, token: int) -> Node:
        child = self.children.get(token)
        if child is None:
            child = self.children[token] = Node((*self.context[1 - CONTEXT_TOKENS :], token), self)
        return child

    def path(self) -> list[int]:
        """The drafted tokens from the root down to here."""
        return [*self.parent.path(), self.token] if self.parent else []


def root_of(history: Sequence[int]) -> Node:
    return Node(tuple(history[-CONTEXT_TOKENS:]))


class Tree:
    """The nodes chosen for a pass, as rows. Parents come before their children."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self._rows = {node: row for row, node in enumerate(nodes)}
        self.tokens = [node.token for node in nodes]
        self.parents = [self._rows[node.parent] if node.parent else -1 for node in nodes]

    def tokens_after(self, row: int) -> list[int]:
        return [token for token, child in self.nodes[row].children.items() if child in self._rows]

    def row_after(self, row: int, token: int) -> int | None:
        child = self.nodes[row].children.get(token)
        return self._rows.get(child) if child else None
