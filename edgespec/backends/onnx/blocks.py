"""What runs one block of positions, and how that is done with a cache in host memory."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits, Scores
from edgespec.backends.onnx.graphs import Graphs, fixed_shapes
from edgespec.backends.onnx.passes import CAPACITY_STEP, HostCache, run_plain
from edgespec.bundle import graph_names as names


class Blocks(Protocol):
    """A cache's capacity can change the order of a sum, so it depends on the block's end alone."""

    session: Any  # one that shows where the nodes run
    entry_bytes: int  # of a token's keys and values

    def run(self, tokens: Sequence[int], start: int, outputs: range) -> None:
        """The tokens fill the block. Those that are `outputs` can then be read."""

    def logits(self, rows: slice) -> Logits:
        """Of these of the outputs."""

    def scores(self, rows: slice) -> Scores: ...

    def entries(self, start: int, stop: int) -> list[NDArray[Any]]:
        """By layer, [key or value, kv_heads, positions, head_dim]."""


def doubled(least: int, end: int) -> int:
    return least << ((end - 1) // least).bit_length()


class HostBlocks:
    """For providers that read their inputs from host memory, as NPUs and integrated GPUs can."""

    def __init__(self, graphs: Graphs, kind: str, rows: int) -> None:
        """`rows` is a size of block that it will be given."""
        self._graphs, self._kind, a = graphs, kind, graphs.model.architecture
        self._cache, self._windows = HostCache(a, kind), {layer.window for layer in a.layers}
        self._is_compiled = kind == names.FIXED or bool(graphs.provider.fixed_rows)
        self._sessions: dict[int, Any] = {}
        self.entry_bytes = sum(self._cache.entry_bytes)
        self._prepare(rows, rows)

    def run(self, tokens: Sequence[int], start: int, outputs: range) -> None:
        self._prepare(len(tokens), start + len(tokens))
        slots = np.arange(start + len(tokens))
        # Padding may run past the context, and so past the tables of angles.
        positions = slots[start:].clip(max=self._graphs.model.architecture.context - 1)
        behind = slots[start:, None] - slots
        masks = {
            window: np.float32(names.HIDDEN) * ((behind < 0) | (behind >= (window or len(slots))))
            for window in self._windows
        }
        rows = range(len(tokens)) if self._is_compiled else outputs
        inputs = {
            names.TOKENS: np.array(tokens, np.int64),
            names.POSITIONS: positions,
            names.LOGIT_ROWS: np.array(rows, np.int64),
        }
        scores = run_plain(self.session, self._cache, inputs, masks, start)
        self._logits = scores[outputs.start - rows.start :]

    def logits(self, rows: slice) -> Logits:
        return self._logits[rows].astype(np.float32)

    def scores(self, rows: slice) -> Scores:
        return self.logits(rows)

    def entries(self, start: int, stop: int) -> list[NDArray[Any]]:
        return [pair[:, 0, :, start:stop] for pair in self._cache.layers]

    def _prepare(self, rows: int, end: int) -> None:
        # Spare slots slow every pass, but with fixed shapes each change is a compilation.
        capacity = doubled(CAPACITY_STEP, end) if self._is_compiled else end + -end % CAPACITY_STEP
        if self._kind == names.FIXED:
            capacity = fixed_shapes(self._graphs.model)[1]
        if capacity != self._cache.capacity(0):
            for layer in range(len(self._cache.layers)):
                self._cache.resize(layer, capacity)
            if self._is_compiled:
                self._sessions, self.session = {}, None
        rows *= self._is_compiled
        if rows not in self._sessions:
            kind = names.fixed(rows, capacity) if self._kind == names.FIXED else self._kind
            sizes = names.fixed_sizes(rows, capacity) if rows else None
            self._sessions[rows] = self._graphs.open(kind, sizes)
        self.session = self._sessions[rows]
