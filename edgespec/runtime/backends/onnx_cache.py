"""A KV cache in host memory. Each layer's grows with that layer's use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import Architecture

CAPACITY_STEP = 256


class HostCache:
    def __init__(self, architecture: Architecture, graph: str) -> None:
        a, dtype = architecture, np.dtype(np.int8 if graph == names.PACKED else np.float32)
        # [key or value, 1, kv_heads, capacity, head_dim]
        self.layers: list[NDArray[Any]] = [
            np.zeros((2, 1, a.kv_heads, 0, a.head_dim), dtype) for _ in a.layers
        ]
        self.entry_bytes = 2 * a.kv_heads * a.head_dim * dtype.itemsize  # of a token in one layer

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
