"""Runs the resident graph, whose cache never leaves the provider's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.backends.onnx.passes import Rows
from edgespec.bundle import graph_names as names
from edgespec.bundle.architecture import Architecture


class ResidentPass:
    """One pass's cache outputs are the next one's inputs. The graph drops what was not kept.

    A hidden entry comes first in the cache, since some providers cannot take an empty tensor.
    """

    def __init__(self, session: Any, architecture: Architecture, device: str) -> None:
        a, self.session, self._device = architecture, session, device
        layers = range(len(a.layers))
        self._inputs = [name for layer in layers for name in names.cache_inputs(layer)]
        self._outputs = [n for i in layers for n in names.cache_outputs(names.RESIDENT, i)]
        shapes = [
            (1, mixer.kv_heads, 1, mixer.head_dim) for mixer in a.attention.values() for _ in "kv"
        ]
        self._nothing = [np.zeros(shape, np.float32) for shape in shapes]
        self.entries: list[Any] = []  # on the device
        self._places = np.empty(0, np.int64)  # of each slot, in `entries`

    def run(self, rows: Rows, logits: Logits) -> None:
        binding, count = self.session.io_binding(), len(rows.tokens)
        outputs = max(len(logits), 1)
        inputs = rows.inputs(outputs)
        inputs[names.KEPT] = np.concatenate([[0], self._places[: rows.first_slot]])
        for window, mask in rows.masks.items():
            hidden = np.full((count, 1), names.HIDDEN, np.float32)
            inputs[names.mask(window)] = np.hstack([hidden, mask])[None, None]
        if not self.entries:
            inputs |= dict(zip(self._inputs, self._nothing, strict=True))
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, entries in zip(self._inputs, self.entries, strict=False):
            binding.bind_ortvalue_input(name, entries)
        binding.bind_output(names.LOGITS, "cpu")
        for name in self._outputs:
            binding.bind_output(name, self._device)
        self.session.run_with_iobinding(binding)
        scores, *self.entries = binding.get_outputs()
        self._places = np.arange(1, 1 + rows.first_slot + count)
        logits[...] = scores.numpy()[outputs - len(logits) :]

    def keep(self, start: int, slots: Sequence[int]) -> None:
        self._places = np.concatenate([self._places[:start], self._places[list(slots)]])

    def reachable(self, length: int) -> int:
        return length

    def kv_bytes(self, length: int) -> int:
        return length * sum(entry.nbytes for entry in self._nothing)
