"""Guesses from the target itself, with some of its sublayers left out.

After Draft & Verify (Zhang et al., 2024). It shares the target's weights and its full-depth cache.
"""

from collections.abc import Callable, Sequence
from typing import cast

from edgespec.backends.contract import Backend, SkipsLayers, Steps
from edgespec.backends.top import top_tokens
from edgespec.runtime.early_exit import Depths, SkipDecode
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Evidence, from_logprobs
from edgespec.runtime.speculate.tree import Node


class ShallowDraft:
    def __init__(
        self, backend: Backend, steps: Steps, relative_cost: float, agreement: float
    ) -> None:
        self.backend, self._steps = backend, steps
        self.relative_cost = relative_cost
        self.agreement: float | None = agreement
        self._slots: dict[Node, int] = {}

    def begin(self, history: Sequence[int]) -> None:
        self._slots = {}
        cast(SkipsLayers, self.backend).prepare_skipping()

    def backlog(self, history: Sequence[int]) -> int:
        return 0

    def catch_up(self, history: Sequence[int], stop: Callable[[], bool]) -> None:
        """The target's cache is never behind."""

    def score(self, history: Sequence[int], nodes: Sequence[Node]) -> list[Evidence]:
        parents = []
        for node in nodes:
            parents.append(self._slots[node.parent] if node.parent else -1)
            self._slots[node] = len(self._slots)
        tokens, steps = [node.token for node in nodes], self._steps.repeat(len(nodes), axis=0)
        logits = cast(SkipsLayers, self.backend).forward(tokens, parents, len(nodes), steps)
        return [
            from_logprobs("draft", *row)
            for row in zip(*top_tokens(logits, CANDIDATES), strict=True)
        ]

    def end_proposal(self) -> None:
        if self._slots:
            self.backend.commit([])
            self._slots = {}

    def accept(self, path: Sequence[Node]) -> None:
        """The target's own pass has filled the cache."""

    def add_to_head(self, tokens: Sequence[int]) -> None:
        """Its head is whole."""

    def reset(self) -> None:
        self._slots = {}


def shallow_draft(backend: Backend, depths: Depths | None) -> ShallowDraft | None:
    """At the depth, of those that export measured, where one guess a round would gain most."""
    if not (depths and depths.found and isinstance(backend, SkipsLayers)):
        return None
    reach = depths.reach(SkipDecode())
    losses = [x for x in depths.found.losses if x.method == SkipDecode.name and x.speedup > 1]
    if not losses:
        return None
    best = max(losses, key=lambda loss: (1 + loss.agreement) / (1 + 1 / loss.speedup))
    steps = depths.shallow_row(min(best.speedup, reach))
    return ShallowDraft(backend, steps, 1 / depths.speedup(steps), best.agreement)
