"""Qwen3.5's layer for multi-token prediction. It shares the target's head."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.runtime.speculate.drafters.head import Floats, ReadingHead, normalised
from edgespec.sources import MtpHead


class MtpDrafter(ReadingHead):
    def _run(
        self, tokens: Sequence[int], states: Floats, parents: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        head = cast(MtpHead, self._source)
        embedded = normalised(self._embedder.embeddings(tokens), head.token_norm, self._epsilon)
        both = np.hstack([embedded, normalised(states, head.state_norm, self._epsilon)])
        return self._final(self._segment(self._native.fuse(both), parents, outputs))
