"""Gemma 4's assistant. It reads the target's KV cache, and so has nothing to prefill or keep.

All of a round's tokens stand at the root's position, and know of each other only by their states.
"""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.runtime.speculate.drafters.head import Floats, HeadDrafter
from edgespec.runtime.speculate.tree import Node


class AssistantDrafter(HeadDrafter):
    def _run_root(self, history: Sequence[int]) -> tuple[Logits, Floats]:
        return self._run(history[-1:], self._target.states[-1][None], (), 1)

    def _slot(self, parent: Node) -> int:
        return -1

    def _run(
        self, tokens: Sequence[int], states: Floats, parents: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        stream = self._native.fuse(np.hstack([self._embedder.embeddings(tokens), states]))
        segment = self._segment(stream, [-1] * len(tokens), outputs)
        segment.lender = self._target.cache
        logits, final = self._final(segment)
        return logits, self._native.unfuse(final)
