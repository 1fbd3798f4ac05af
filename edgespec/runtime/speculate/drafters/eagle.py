"""EAGLE-3 (Li et al., 2025): a head on three of the target's layers, with its own vocabulary."""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.contract import Backend, Logits
from edgespec.runtime.speculate.drafters.head import Floats, ReadingHead, normalised
from edgespec.sources import EagleHead, Source
from edgespec.text.spelling import Pieces


class EagleDrafter(ReadingHead):
    def __init__(
        self,
        backend: Backend,
        head: EagleHead,
        target_backend: Backend,
        target: Source,
        ranking: Sequence[int],
    ) -> None:
        self._eagle, self._rows = head, {token: row for row, token in enumerate(head.tokens)}
        ranked = [self._rows[token] for token in ranking if token in self._rows]
        super().__init__(backend, head, target_backend, target, ranked)

    def pieces(self, token: int) -> Pieces:
        return (self._rows[token],) if token in self._rows else ()

    def _tokens(self, pieces: list[int]) -> list[int]:
        return [self._eagle.tokens[piece] for piece in pieces]

    def _of_target(self, states: Floats) -> Floats:
        if (norm := self._eagle.fusing_norm) is not None:
            states = normalised(states, norm, self._epsilon)
        return self._native.fuse(states)

    def _run(
        self, tokens: Sequence[int], states: Floats, parents: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        head = self._eagle
        embed = self._embedder.embeddings if head.embedding is None else head.embedding.__getitem__
        own = normalised(states, head.state_norm, self._epsilon)
        segment = self._segment(own if head.adds_to_normalised else states, parents, outputs)
        segment.inputs = np.hstack(
            [normalised(embed(list(tokens)), head.token_norm, self._epsilon), own]
        )
        logits = self.backend.run([segment])[0]
        assert segment.stream is not None
        return logits, segment.stream
