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


def float_type(graph: str) -> type[np.floating]:
    return np.float16 if graph in names.HALVES else np.float32


class HostCache:
    def __init__(self, architecture: Architecture, graph: str) -> None:
        mixers = architecture.attention.values()
        self.dtype = dtype = np.dtype(np.int8 if graph == names.PACKED else float_type(graph))
        # [key or value, 1, kv_heads, capacity, head_dim]
        self.layers: list[NDArray[Any]] = [
            np.zeros((2, 1, a.kv_heads, 0, a.head_dim), dtype) for a in mixers
        ]
        self.entry_bytes = [2 * a.kv_heads * a.head_dim * dtype.itemsize for a in mixers]

    def capacity(self, layer: int) -> int:
        return int(self.layers[layer].shape[3])

    def reserve(self, layer: int, slots: int, spare: float) -> None:
        """Make room for `slots`. If that moves the entries, add a `spare` share."""
        if slots > (capacity := self.capacity(layer)):
            wanted = max(slots, int(capacity * (1 + spare)))
            self.resize(layer, wanted + -wanted % CAPACITY_STEP)

    def resize(self, layer: int, capacity: int) -> None:
        old, kept = self.layers[layer], min(capacity, self.capacity(layer))
        self.layers[layer] = np.zeros((*old.shape[:3], capacity, old.shape[4]), old.dtype)
        self.layers[layer][..., :kept, :] = old[..., :kept, :]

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

    def inputs(self, outputs: int) -> dict[str, NDArray[Any]]:
        count = len(self.tokens)
        return {
            names.TOKENS: self.tokens,
            names.POSITIONS: self.positions,
            names.LOGIT_ROWS: np.arange(count - outputs, count, dtype=np.int64),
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
    def __init__(self, session: Any, cache: HostCache) -> None:
        super().__init__(cache)
        self.session = session

    def run(self, rows: Rows, logits: Logits) -> None:
        for layer in range(len(self.cache.layers)):  # spare slots would slow every pass
            self.cache.reserve(layer, rows.first_slot + len(rows.tokens), spare=0)
        inputs = rows.inputs(max(len(logits), 1))
        scores = run_plain(self.session, self.cache, inputs, rows.masks, rows.first_slot)
        logits[...] = scores[len(scores) - len(logits) :]


def run_plain(
    session: Any,
    cache: HostCache,
    inputs: dict[str, NDArray[Any]],
    masks: Mapping[int, NDArray[np.float32]],
    first: int,
) -> NDArray[Any]:
    """The graph reads the cache's whole capacity, and its new entries are copied in afterwards."""
    count, capacity = len(inputs[names.TOKENS]), cache.capacity(0)
    for window, mask in masks.items():
        spread = np.full((1, 1, count, capacity + count), names.HIDDEN, cache.dtype)
        spread[..., :first], spread[..., capacity:] = mask[:, :first], mask[:, first:]
        inputs[names.mask(window)] = spread
    cached: dict[str, NDArray[Any]] = {}
    outputs = [names.LOGITS]
    for layer, pair in enumerate(cache.layers):
        cached.update(zip(names.cache_inputs(layer), pair, strict=True))
        outputs += names.cache_outputs(names.PLAIN, layer)
    scores, *new_entries = session.run(outputs, inputs | cached)
    for entries, new in zip(cached.values(), new_entries, strict=True):
        entries[:, :, first : first + count] = new[:, :, : capacity - first]
    return np.asarray(scores)


def _buffer(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """A contiguous array as IOBinding takes it. The caller keeps the array alive."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
