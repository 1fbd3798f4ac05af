"""Runs one pass of each kind of graph, over a KV cache that grows with use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import Architecture
from edgespec.runtime.backends.contract import Logits

_CAPACITY_STEP = 256


class Cache:
    def __init__(self, architecture: Architecture, graph: str) -> None:
        a, dtype = architecture, np.int8 if graph == names.PACKED else np.float32
        # [layers, key or value, 1, kv_heads, capacity, head_dim]
        self.entries: NDArray[Any] = np.zeros(
            (len(a.layers), 2, 1, a.kv_heads, 0, a.head_dim), dtype
        )
        self.slot_bytes = len(a.layers) * 2 * a.kv_heads * a.head_dim * self.entries.itemsize

    @property
    def capacity(self) -> int:
        return int(self.entries.shape[4])

    def reserve(self, slots: int, spare: float) -> bool:
        """Make room for `slots`. If that moves the entries, add a `spare` share and say so."""
        if slots <= self.capacity:
            return False
        wanted = max(slots, int(self.capacity * (1 + spare)))
        old = self.entries
        capacity = wanted + -wanted % _CAPACITY_STEP
        self.entries = np.zeros((*old.shape[:4], capacity, old.shape[5]), old.dtype)
        self.entries[..., : old.shape[4], :] = old
        return True

    def release(self) -> None:
        self.entries = self.entries[..., :0, :].copy()

    def gather(self, start: int, slots: Sequence[int]) -> None:
        """Move these slots, which ascend from `start` or later, to lie together from `start`."""
        settled = sum(slot == place for place, slot in enumerate(slots, start))
        if settled < len(slots):
            moved = self.entries[..., slots[settled:], :]
            self.entries[..., start + settled : start + len(slots), :] = moved

    def inputs(self) -> dict[str, NDArray[Any]]:
        return {
            name: self.entries[layer, side]
            for layer in range(len(self.entries))
            for side, name in enumerate(names.cache_inputs(layer))
        }

    def output_names(self, kind: str) -> list[str]:
        layers = range(len(self.entries))
        return [name for layer in layers for name in names.cache_outputs(kind, layer)]


@dataclass(frozen=True)
class Rows:
    """New rows, whose keys and values go into the cache from `first_slot` on."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    first_slot: int
    masks: Mapping[str, NDArray[np.float32]]  # input name -> [rows, first_slot + rows]


class Pass(Protocol):
    session: Any

    def run(self, rows: Rows, logits: Logits) -> None:
        """Fill `logits`, which may be empty, for the last of the rows."""


class FusedPass:
    """The graph appends to the cache in place, through buffers that stay bound between passes."""

    def __init__(self, session: Any, cache: Cache) -> None:
        self.session, self._cache = session, cache
        self._binding = session.io_binding()

    def run(self, rows: Rows, logits: Logits) -> None:
        binding, count = self._binding, len(rows.tokens)
        if self._cache.reserve(rows.first_slot + count, spare=0.5):
            outputs = self._cache.output_names(names.FUSED)
            for (name, entries), output in zip(self._cache.inputs().items(), outputs, strict=True):
                binding.bind_input(name, *_buffer(entries))
                binding.bind_output(output, *_buffer(entries))
        inputs = {name: mask[None, None] for name, mask in rows.masks.items()} | {
            names.TOKENS: rows.tokens,
            names.POSITIONS: rows.positions,
            names.LOGIT_ROWS: np.arange(count - len(logits), count, dtype=np.int64),
        }
        for name, array in inputs.items():
            binding.bind_input(name, *_buffer(array))
        binding.bind_output(names.LOGITS, *_buffer(logits))
        self.session.run_with_iobinding(binding)


class PlainPass:
    """The graph reads the cache's whole capacity, and its new entries are copied in afterwards."""

    def __init__(
        self, open_session: Callable[[Mapping[str, int]], Any], cache: Cache, fixed_rows: int | None
    ) -> None:
        self._open_session, self._cache, self._fixed_rows = open_session, cache, fixed_rows
        self._outputs = [names.LOGITS, *cache.output_names(names.PLAIN)]
        cache.reserve(1, spare=0)
        self._open()

    def run(self, rows: Rows, logits: Logits) -> None:
        cache, count, first = self._cache, len(rows.tokens), rows.first_slot
        # Spare slots slow every pass, but with fixed shapes each growth is a compilation.
        cache.reserve(first + count, spare=1 if self._fixed_rows else 0)
        if self._fixed_rows and self._compiled_capacity != cache.capacity:
            self._open()
        padded = self._fixed_rows or count
        # Some providers cannot make an empty tensor.
        outputs = self._fixed_rows or max(len(logits), 1)

        inputs: dict[str, NDArray[Any]] = {
            names.TOKENS: np.pad(rows.tokens, (0, padded - count)),
            names.POSITIONS: np.pad(rows.positions, (0, padded - count)),
            names.LOGIT_ROWS: np.arange(count - outputs, count, dtype=np.int64).clip(0),
        }
        for name, mask in rows.masks.items():
            spread = np.full((padded, cache.capacity + padded), names.HIDDEN, np.float32)
            spread[:count, :first] = mask[:, :first]
            spread[:count, cache.capacity : cache.capacity + count] = mask[:, first:]
            inputs[name] = spread[None, None]
        cached = cache.inputs()
        scores, *new_entries = self.session.run(self._outputs, inputs | cached)
        for entries, new in zip(cached.values(), new_entries, strict=True):
            entries[:, :, first : first + count] = new[:, :, :count]
        logits[...] = scores[outputs - len(logits) :]

    def _open(self) -> None:
        rows, capacity = self._fixed_rows, self._cache.capacity
        sizes = {}
        if rows:
            sizes = {"rows": rows, "outputs": rows, "capacity": capacity, "slots": capacity + rows}
        self.session = self._open_session(sizes)
        self._compiled_capacity = capacity


def _buffer(array: NDArray[Any]) -> tuple[str, int, type, tuple[int, ...], int]:
    """A contiguous array as IOBinding takes it. The caller keeps the array alive."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
