"""Draft tokens from a trained head on the target's hidden states.

Each of its rows pairs a token with the state that came before it. For text, that is the target's.
For a draft token it is the head's own output, so such rows are never kept.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Backend, Logits, Segment
from edgespec.backends.pending import shared_length
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.drafters.contract import Verdict, from_logprobs
from edgespec.runtime.speculate.drafters.model_drafter import ModelDrafter
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import DraftHead, Source
from edgespec.text.spelling import Pieces

if TYPE_CHECKING:
    from edgespec.backends.native.backend import NativeBackend

Floats = NDArray[np.float32]


def normalised(rows: NDArray[np.floating], weight: Floats, epsilon: float) -> Floats:
    rows = rows.astype(np.float32, copy=False)
    squares = np.square(rows).mean(axis=1, keepdims=True) + epsilon
    return cast(Floats, rows / np.sqrt(squares) * weight)


class HeadDrafter(ModelDrafter):
    _target: CachedSequence  # only in a sequence's copy

    def __init__(
        self,
        backend: Backend,
        head: DraftHead,
        target_backend: Backend,
        target: Source,
        ranking: Sequence[int],
    ) -> None:
        self._source, self.taps, self._architecture = (
            head,
            head.taps,
            head.tensors.description.architecture,
        )
        self._epsilon = self._architecture.norm_epsilon
        self._native, self._embedder = (
            cast("NativeBackend", backend),
            cast("NativeBackend", target_backend),
        )
        super().__init__(backend, head, target, ranking)

    def pieces(self, token: int) -> Pieces:
        return (token,)

    def for_sequence(self, target: CachedSequence) -> Self:
        own = super().for_sequence(target)
        own._target = weakref.proxy(target)  # a circle would keep its pages from being freed
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        self._pending: dict[Node, tuple[int, Floats]] = {}  # each with its number and its output
        self._renew_head(history)

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        """A row needs its parent's output, so each level of the nodes takes a pass."""
        pending, logits, self.passes = self._pending, {}, 0
        while level := [
            n for n in nodes if n not in pending and (not n.parent or n.parent in pending)
        ]:
            if parents := [node.parent for node in level if node.parent]:
                states, slots = (
                    np.stack([pending[p][1] for p in parents]),
                    list(map(self._slot, parents)),
                )
                found, outputs = self._run([n.token for n in level], states, slots, len(level))
            else:
                found, outputs = self._run_root(history)
            for node, row, output in zip(level, found, outputs[-len(level) :], strict=True):
                pending[node], logits[node] = (len(pending), output), row
            self.passes += 1
        top = self._likeliest(np.stack([logits[node] for node in nodes]))
        return [
            [from_logprobs("draft", self._tokens(rows), lps)]
            for rows, lps in zip(*top, strict=True)
        ]

    def end_proposal(self) -> None:
        self._pending = {}

    def _run_root(self, history: Sequence[int]) -> tuple[Logits, Floats]:
        raise NotImplementedError

    def _slot(self, parent: Node) -> int:
        """Its number in the head's own pending tree."""
        raise NotImplementedError

    def _run(
        self, tokens: Sequence[int], states: Floats, parents: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        """The last rows' logits, and every row's state."""
        raise NotImplementedError

    def _tokens(self, pieces: list[int]) -> list[int]:
        return pieces

    def _segment(self, stream: Floats, parents: Sequence[int], outputs: int) -> Segment:
        return Segment(self._sequence.cache, [0] * len(stream), parents, outputs, stream=stream)

    def _final(self, segment: Segment) -> tuple[Logits, Floats]:
        """Runs it, for its logits and the states that they were made of."""
        segment.taps = [len(self._architecture.layers)]
        logits = self.backend.run([segment])[0]
        assert segment.tapped is not None
        return logits, segment.tapped[0]


class ReadingHead(HeadDrafter):
    """One with a cache of its own, into which it reads the text."""

    _positions: list[int]  # of the tokens in its rows. These two only in a sequence's copy
    _text: list[int]  # as it was when they were read

    def for_sequence(self, target: CachedSequence) -> Self:
        own = super().for_sequence(target)
        own._positions, own._text = [], []
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        shared = shared_length(self._text, history[:-1])
        kept = sum(position < shared for position in self._positions)
        del self._positions[self._sequence.cache.truncate(kept) :]
        self._text = list(history)
        super().begin(history, known)

    def backlog(self, history: Sequence[int]) -> int:
        return 0 if self._pending else len(self._unread(history)) - 1

    def prefill(self, history: Sequence[int]) -> None:
        positions = self._sequence.passes(self._unread(history)[:-1])[0]
        self._read(history, positions, 0)
        self._keep(positions)

    def end_proposal(self) -> None:
        if self._pending:
            self._keep(self._reading)
        super().end_proposal()

    def observe(self, verdict: Verdict) -> None:
        self._text += verdict.history[len(self._text) :]
        super().observe(verdict)

    def _run_root(self, history: Sequence[int]) -> tuple[Logits, Floats]:
        self._reading = self._unread(history)
        return self._read(history, self._reading, 1)

    def _slot(self, parent: Node) -> int:
        return len(self._reading) - 1 + self._pending[parent][0]

    def _of_target(self, states: Floats) -> Floats:
        """The target's states, as its own."""
        return states

    def _keep(self, positions: Sequence[int]) -> None:
        self._sequence.cache.commit(range(len(positions)))
        self._positions += positions

    def _unread(self, history: Sequence[int]) -> Sequence[int]:
        """Up to the root's position. The target has kept only its latest states."""
        first = self._positions[-1] + 1 if self._positions else 0
        return range(max(first, len(history) - len(self._target.states)), len(history))

    def _read(
        self, history: Sequence[int], positions: Sequence[int], outputs: int
    ) -> tuple[Logits, Floats]:
        states = np.stack([self._target.states[each - len(history)] for each in positions])
        tokens = [history[position] for position in positions]
        return self._run(tokens, self._of_target(states), range(-1, len(tokens) - 1), outputs)
