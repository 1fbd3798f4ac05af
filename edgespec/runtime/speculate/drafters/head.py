"""Draft tokens from a trained head on the target's hidden states: EAGLE-3 (Li et al., 2025).

Each of its rows pairs a token with the state that came before it. For text, that is the target's.
For a draft token it is the head's own output, so such rows are never kept.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Backend, Logits, Segment
from edgespec.runtime.sequence import CachedSequence, shared_length
from edgespec.runtime.speculate.drafters.contract import Verdict, from_logprobs
from edgespec.runtime.speculate.drafters.model_drafter import ModelDrafter
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import DraftHead, Source
from edgespec.text.spelling import Pieces

if TYPE_CHECKING:
    from edgespec.backends.native.backend import NativeBackend

Floats = NDArray[np.float32]


class HeadDrafter(ModelDrafter):
    _target: CachedSequence  # these three only in a sequence's copy
    _positions: list[int]  # of the tokens in its rows
    _text: list[int]  # as it was when they were read

    def __init__(
        self,
        backend: Backend,
        head: DraftHead,
        target_backend: Backend,
        target: Source,
        ranking: Sequence[int],
    ) -> None:
        self._source, self.taps = head, head.taps
        self._rows = {token: row for row, token in enumerate(head.tokens)}
        self._embedder = cast("NativeBackend", target_backend)
        ranked = [self._rows[token] for token in ranking if token in self._rows]
        super().__init__(backend, head, target, ranked)

    def pieces(self, token: int) -> Pieces:
        return (self._rows[token],) if token in self._rows else ()

    def for_sequence(self, target: CachedSequence) -> Self:
        own = super().for_sequence(target)
        own._target = weakref.proxy(target)  # a circle would keep its pages from being freed
        own._positions, own._text = [], []
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        self._pending: dict[Node, tuple[int, Floats]] = {}  # each with its slot and its output
        shared = shared_length(self._text, history[:-1])
        kept = sum(position < shared for position in self._positions)
        del self._positions[self._sequence.cache.truncate(kept) :]
        self._text = list(history)
        self._renew_head(history)

    def backlog(self, history: Sequence[int]) -> int:
        return 0 if self._pending else len(self._unread(history)) - 1

    def prefill(self, history: Sequence[int]) -> None:
        positions = self._sequence.passes(self._unread(history)[:-1])[0]
        self._read(history, positions, 0)
        self._sequence.cache.commit(range(len(positions)))
        self._positions += positions

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        """A row needs its parent's output, so each level of the nodes takes a pass."""
        pending, logits, self.passes = self._pending, {}, 0
        while level := [
            n for n in nodes if n not in pending and (not n.parent or n.parent in pending)
        ]:
            if pending:
                parents, states = zip(*(pending[n.parent] for n in level if n.parent), strict=True)
                found, outputs = self._run(
                    [n.token for n in level], np.stack(states), parents, len(level)
                )
            else:
                self._reading = self._unread(history)
                found, outputs = self._read(history, self._reading, 1)
            for node, row, output in zip(level, found, outputs[-len(level) :], strict=True):
                pending[node], logits[node] = (len(self._reading) - 1 + len(pending), output), row
            self.passes += 1
        tokens = self._source.tokens
        return [
            [from_logprobs("draft", [tokens[row] for row in rows], logprobs)]
            for rows, logprobs in zip(
                *self._likeliest(np.stack([logits[n] for n in nodes])), strict=True
            )
        ]

    def end_proposal(self) -> None:
        if self._pending:
            self._sequence.cache.commit(range(len(self._reading)))
            self._positions += self._reading
            self._pending = {}

    def observe(self, verdict: Verdict) -> None:
        self._text += verdict.history[len(self._text) :]
        super().observe(verdict)

    def _unread(self, history: Sequence[int]) -> Sequence[int]:
        """Up to the root's position. The target has kept only its latest states."""
        first = self._positions[-1] + 1 if self._positions else 0
        return range(max(first, len(history) - len(self._target.states)), len(history))

    def _read(
        self, history: Sequence[int], positions: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        states = np.stack([self._target.states[each - len(history)] for each in positions])
        if (norm := self._source.fusing_norm) is not None:
            states = self._normalised(states, norm)
        stream = cast("NativeBackend", self.backend).fuse(states)
        tokens = [history[position] for position in positions]
        return self._run(tokens, stream, range(-1, len(tokens) - 1), outputs)

    def _run(
        self, tokens: Sequence[int], states: Floats, parents: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        head = self._source
        embed = self._embedder.embeddings if head.embedding is None else head.embedding.__getitem__
        normalised = self._normalised(states, head.state_norm)
        inputs = np.hstack([self._normalised(embed(list(tokens)), head.token_norm), normalised])
        stream = normalised if head.adds_to_normalised else states
        segment = Segment(self._sequence.cache, [0] * len(tokens), parents, outputs)
        segment.stream, segment.inputs = stream, inputs
        return self.backend.run([segment])[0], stream

    def _normalised(self, rows: NDArray[np.floating], weight: Floats) -> Floats:
        rows = rows.astype(np.float32, copy=False)
        squares = np.square(rows).mean(axis=1, keepdims=True) + self._source.norm_epsilon
        return cast(Floats, rows / np.sqrt(squares) * weight)
