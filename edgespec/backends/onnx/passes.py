"""Runs one pass of the graphs whose cache is in host memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits, Steps
from edgespec.bundle import graph_names as names
from edgespec.bundle.architecture import Architecture

CAPACITY_STEP = 256


class HostCache:
    def __init__(self, architecture: Architecture, graph: str) -> None:
        mixers, dtype = (
            architecture.attention.values(),
            np.dtype(np.int8 if graph == names.PACKED else "f4"),
        )
        # [key or value, 1, kv_heads, capacity, head_dim]
        self.layers: list[NDArray[Any]] = [
            np.zeros((2, 1, a.kv_heads, 0, a.head_dim), dtype) for a in mixers
        ]
        self.entry_bytes = [2 * a.kv_heads * a.head_dim * dtype.itemsize for a in mixers]

    def capacity(self, layer: int) -> int:
        return int(self.layers[layer].shape[3])

    def reserve(self, layer: int, slots: int, spare: float, step: int = CAPACITY_STEP) -> None:
        """Make room for `slots`. If that moves the entries, add a `spare` share."""
        old, capacity = self.layers[layer], self.capacity(layer)
        if slots > capacity:
            wanted = max(slots, int(capacity * (1 + spare)))
            shape = (*old.shape[:3], wanted + -wanted % step, old.shape[4])
            self.layers[layer] = np.zeros(shape, old.dtype)
            self.layers[layer][..., :capacity, :] = old

    def gather(self, layer: int, start: int, slots: Sequence[int]) -> None:
        """Move these slots, which ascend from `start` or later, to lie together from `start`."""
        if slots and slots[-1] >= start + len(slots):
            entries = self.layers[layer]
            entries[..., start : start + len(slots), :] = entries[..., slots, :]


@dataclass(frozen=True)
class Rows:
    """New rows, whose keys and values go into the cache from `first_slot` on."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    first_slot: int
    slot_positions: Callable[[], NDArray[np.int64]]  # [first_slot + rows]
    masks: Mapping[int, NDArray[np.float32]]  # window -> [rows, first_slot + rows]
    parent_slots: Sequence[int]
    steps: Steps | None  # [sublayers], which all of them share

    def inputs(self, outputs: int, padded: int = 0) -> dict[str, NDArray[Any]]:
        count = len(self.tokens)
        padding = np.zeros(max(padded - count, 0), np.int64)
        return {
            names.TOKENS: np.concatenate([self.tokens, padding]),
            names.POSITIONS: np.concatenate([self.positions, padding]),
            names.LOGIT_ROWS: np.arange(count - outputs, count, dtype=np.int64).clip(0),
        }


class Pass(Protocol):
    session: Any

    def run(self, rows: Rows, logits: Logits) -> None:
        """Fill `logits`, which may be empty, for the last of the rows."""

    def keep(self, start: int, slots: Sequence[int]) -> None:
        """These slots, which ascend from `start` or later, now lie together from `start`."""

    def reachable(self, length: int) -> int:
        """How near to `length` a rewind can come."""

    def kv_bytes(self, length: int) -> int: ...


class _OnHost:
    def __init__(self, cache: HostCache) -> None:
        self.cache = cache

    def keep(self, start: int, slots: Sequence[int]) -> None:
        for layer in range(len(self.cache.layers)):
            self.cache.gather(layer, start, slots)

    def reachable(self, length: int) -> int:
        return length  # windowed layers keep every entry too

    def kv_bytes(self, length: int) -> int:
        return length * sum(self.cache.entry_bytes)


class FusedPass(_OnHost):
    """The graph appends to the cache in place, through buffers that stay bound between passes."""

    def __init__(self, session: Any, cache: HostCache) -> None:
        super().__init__(cache)
        self.session, self._binding = session, session.io_binding()
        self._input_names = {each.name for each in session.get_inputs()}
        self._bound = [-1] * len(cache.layers)  # capacities

    def run(self, rows: Rows, logits: Logits) -> None:
        self._reserve([rows.first_slot + len(rows.tokens)] * len(self._bound))
        masks = {names.mask(window): mask[None, None] for window, mask in rows.masks.items()}
        inputs = masks | rows.inputs(len(logits))
        if names.slot_positions() in self._input_names:
            inputs[names.slot_positions()] = rows.slot_positions()
        self._execute(inputs, {names.LOGITS: logits})

    def _reserve(self, slots_by_layer: Sequence[int]) -> None:
        for layer, slots in enumerate(slots_by_layer):
            if slots > self._bound[layer]:
                self.cache.reserve(layer, slots, spare=0.5)
                self._bound[layer] = self.cache.capacity(layer)
                inputs, outputs = names.cache_inputs(layer), names.cache_outputs(names.FUSED, layer)
                for entries, old, new in zip(
                    self.cache.layers[layer], inputs, outputs, strict=True
                ):
                    self._binding.bind_input(old, *_buffer(entries))
                    self._binding.bind_output(new, *_buffer(entries))

    def _execute(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Mapping[str, NDArray[Any]]
    ) -> None:
        for name, array in inputs.items():
            self._binding.bind_input(name, *_buffer(array))
        for name, array in outputs.items():
            self._binding.bind_output(name, *_buffer(array))
        self.session.run_with_iobinding(self._binding)


class PlainPass(_OnHost):
    """The graph reads the cache's whole capacity, and its new entries are copied in afterwards."""

    def __init__(
        self,
        open_session: Callable[[int, int], Any],
        cache: HostCache,
        row_counts: Sequence[int],
        fixed_capacity: int,
    ) -> None:
        """With `row_counts`, a session is opened for each of them and each capacity."""
        super().__init__(cache)
        self._open_session, self._row_counts = open_session, row_counts
        self._fixed_capacity, self._layers = fixed_capacity, range(len(cache.layers))
        self._outputs = [names.LOGITS]
        for layer in self._layers:
            self._outputs += names.cache_outputs(names.PLAIN, layer)
            cache.reserve(layer, 1, spare=0, step=fixed_capacity or CAPACITY_STEP)
        self._sessions: dict[int, Any] = {}
        self._compiled_capacity = 0
        self.session = self._session_for(row_counts[0] if row_counts else 0)

    def run(self, rows: Rows, logits: Logits) -> None:
        cache, count, first = self.cache, len(rows.tokens), rows.first_slot
        if first + count > self._fixed_capacity > 0:
            raise ValueError(f"the tree overruns the {self._fixed_capacity} slots of a fixed cache")
        for layer in self._layers:
            # Spare slots slow every pass, but with fixed shapes each growth is a compilation.
            cache.reserve(layer, first + count, spare=1 if self._row_counts else 0)
        fixed, capacity = next((n for n in self._row_counts if n >= count), 0), cache.capacity(0)
        padded = fixed or count
        outputs = fixed or max(len(logits), 1)  # some providers cannot make an empty tensor

        inputs = rows.inputs(outputs, padded)
        for window, mask in rows.masks.items():
            spread = np.full((padded, capacity + padded), names.HIDDEN, np.float32)
            spread[:count, :first] = mask[:, :first]
            spread[:count, capacity : capacity + count] = mask[:, first:]
            inputs[names.mask(window)] = spread[None, None]
        cached: dict[str, NDArray[Any]] = {}
        for layer in self._layers:
            cached.update(zip(names.cache_inputs(layer), cache.layers[layer], strict=True))
        scores, *new_entries = self._session_for(fixed).run(self._outputs, inputs | cached)
        for entries, new in zip(cached.values(), new_entries, strict=True):
            entries[:, :, first : first + count] = new[:, :, :count]
        logits[...] = scores[outputs - len(logits) :]

    def _session_for(self, rows: int) -> Any:
        if rows and self._compiled_capacity != self.cache.capacity(0):
            self._sessions, self.session = {}, None
            self._compiled_capacity = self.cache.capacity(0)
        if rows not in self._sessions:
            self.session = self._sessions[rows] = self._open_session(rows, self._compiled_capacity)
        return self._sessions[rows]


def _buffer(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """A contiguous array as IOBinding takes it. The caller keeps the array alive."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
