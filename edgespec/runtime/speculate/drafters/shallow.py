"""Drafts from the target itself, with some of its sublayers left out.

After Draft & Verify (Zhang et al., 2024). It shares the target's weights and its full-depth cache.
"""

import copy
import weakref
from collections.abc import Sequence
from typing import cast

from edgespec.backends.contract import Backend, Segment, SkipsLayers, Steps
from edgespec.backends.top import top_tokens
from edgespec.runtime.early_exit import Depths, SkipDecode
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Drafter, from_logprobs
from edgespec.runtime.speculate.tree import Features, Node


class ShallowDrafter(Drafter):
    _target: CachedSequence  # only in a sequence's copy

    def __init__(self, steps: Steps, budget: DraftBudget) -> None:
        self._steps, self.budget = steps, budget

    def for_sequence(self, target: CachedSequence) -> "ShallowDrafter":
        own = copy.copy(self)
        own._target = weakref.proxy(target)  # a circle would keep its pages from being freed
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        self._slots: dict[Node, int] = {}
        cast(SkipsLayers, self._target.backend).prepare_skipping()

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        parents = []
        for node in nodes:
            parents.append(self._slots[node.parent] if node.parent else -1)
            self._slots[node] = len(self._slots)
        tokens, steps = [node.token for node in nodes], self._steps.repeat(len(nodes), axis=0)
        segment = Segment(self._target.cache, tokens, parents, len(nodes), steps)
        top = top_tokens(self._target.backend.run([segment])[0], CANDIDATES)
        return [[from_logprobs("draft", *row)] for row in zip(*top, strict=True)]

    def end_proposal(self) -> None:
        if self._slots:
            self._target.cache.commit([])
            self._slots = {}


def shallow_drafter(backend: Backend, depths: Depths | None) -> ShallowDrafter | None:
    """At the depth, of those that export measured, where one token a round would gain most."""
    if not (depths and depths.found and isinstance(backend, SkipsLayers)):
        return None
    reach = depths.reach(SkipDecode())
    losses = [x for x in depths.found.losses if x.method == SkipDecode.name and x.speedup > 1]
    if not losses:
        return None
    best = max(losses, key=lambda loss: (1 + loss.agreement) / (1 + 1 / loss.speedup))
    steps = depths.shallow_row(min(best.speedup, reach))
    return ShallowDrafter(steps, DraftBudget(backend, 1 / depths.speedup(steps), best.agreement))
