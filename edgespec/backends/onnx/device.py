"""Runs a chain graph, whose cache and logits stay on the provider's device."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits, Scores, Shortlist
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.blocks import doubled
from edgespec.backends.onnx.graphs import Graphs
from edgespec.backends.onnx.passes import float_type
from edgespec.bundle import graph_names as names

FIRST_CAPACITY = 1024
_UNCAPTURED = -1
_LEAST_PROBABILITY = np.finfo(np.float32).tiny

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _Captured:
    """A pass that is replayed, and so reads and writes the same buffers each time."""

    number: int
    binding: Any
    options: Any
    inputs: dict[str, Any]
    logits: Any
    top: Any


class DeviceBlocks:
    def __init__(self, graphs: Graphs, kind: str, context: int, prompt_rows: int) -> None:
        provider, self._architecture = graphs.provider, graphs.model.architecture
        self._runtime, self._float = providers.onnxruntime(), float_type(kind)
        self._device = provider.device or "cpu", int(provider.options.get("device_id", 0))
        option = provider.capture_option
        self._captures = option is not None and provider.options.get(option, "1") == "1"
        self.session = graphs.open(kind, options={option: "1"} if option else None)
        self._cropper = graphs.open(names.crop(kind))
        # Bindings hold the cropper's buffers, and WebGPU crashes if they outlive it.
        weakref.finalize(self.session._sess, id, self._cropper).atexit = False
        self._input_names = {each.name for each in self.session.get_inputs()}
        self._in_place = provider.writes_in_place
        self._is_fused = kind != names.SCATTER
        self._head_rows, self._prompt_rows = graphs.head_rows, prompt_rows
        self._most_slots = context + -context % prompt_rows
        self._caches: list[Any] = [
            np.zeros((1, mixer.kv_heads, 1, mixer.head_dim), self._float)
            for mixer in self._architecture.attention.values()
            for _ in "kv"
        ]
        self.entry_bytes = sum(cache.nbytes for cache in self._caches)
        self._shapes = [cache.shape for cache in self._caches]
        self._capacity, self._numbers = 1, itertools.count()
        self._captured: dict[int, _Captured] = {}  # by rows
        self._binding: Any = None
        self._uncaptured = self._run_options(_UNCAPTURED)

    def run(self, tokens: Sequence[int], start: int, outputs: range) -> None:
        end = start + len(tokens)
        if (
            capacity := max(min(doubled(FIRST_CAPACITY, end), self._most_slots), end)
        ) != self._capacity:
            self._resize(capacity)
        inputs: Arrays = {names.TOKENS: np.array(tokens, np.int32)}
        if self._is_fused:
            inputs[names.LAST_SLOT] = np.array([end - 1], np.int32)
        if names.POSITIONS in self._input_names:
            inputs[names.POSITIONS] = np.arange(start, end, dtype=np.int64)
        if self._captures and len(outputs) == len(tokens) < self._prompt_rows:
            return self._replay(inputs)
        binding, inputs[names.LOGIT_ROWS] = self._binding, np.array(outputs, np.int32)
        if self._is_fused:
            inputs[names.SLOTS] = np.array([end], np.int32)
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(names.LOGITS, *self._device)
        binding.bind_output(names.TOP, "cpu")
        self.session.run_with_iobinding(binding, self._uncaptured)
        *caches, self._logits, self._top = binding.get_outputs()
        if not self._in_place:
            self._caches = caches
            self._bind_caches(binding)

    def logits(self, rows: slice) -> Logits:
        part = self._crop(self._logits, [rows.start, 0], [rows.stop, self._head_rows])
        return np.asarray(part.numpy(), np.float32)

    def scores(self, rows: slice) -> Scores:
        probabilities, tokens = np.split(self._top.numpy()[rows], 2, axis=1)
        logprobs, tokens = (
            np.log(np.maximum(probabilities, _LEAST_PROBABILITY)),
            tokens.astype(np.intp),
        )
        lists: list[Shortlist] = [
            _Shortlist(*each, self._head_rows, self, row)
            for row, each in enumerate(zip(tokens, logprobs, strict=True), rows.start)
        ]
        return lists

    def entries(self, start: int, stop: int) -> list[NDArray[Any]]:
        parts = [
            self._crop(cache, [0, 0, start, 0], [1, heads, stop, size]).numpy()
            for cache, (_, heads, _, size) in zip(self._caches, self._shapes, strict=True)
        ]
        return [np.concatenate(pair) for pair in zip(parts[::2], parts[1::2], strict=True)]

    def _replay(self, inputs: Arrays) -> None:
        rows = len(inputs[names.TOKENS])
        captured = self._captured.get(rows) or self._captured.setdefault(
            rows, self._capture(inputs)
        )
        for name, array in inputs.items():
            captured.inputs[name].update_inplace(array)
        self.session.run_with_iobinding(captured.binding, captured.options)
        self._logits, self._top = captured.logits, captured.top

    def _capture(self, inputs: Arrays) -> _Captured:
        rows, binding, number = len(inputs[names.TOKENS]), self._bound(), next(self._numbers)
        every_row = {names.LOGIT_ROWS: np.arange(rows, dtype=np.int32)}
        held = {name: self._upload(array) for name, array in (inputs | every_row).items()}
        for name, value in held.items():
            binding.bind_ortvalue_input(name, value)
        logits = self._upload(np.zeros((rows, self._head_rows), self._float))
        top = self._upload(np.zeros((rows, 2 * min(names.SHORTLIST, self._head_rows)), np.float32))
        binding.bind_ortvalue_output(names.LOGITS, logits)
        binding.bind_ortvalue_output(names.TOP, top)
        return _Captured(number, binding, self._run_options(number), held, logits, top)

    def _resize(self, capacity: int) -> None:
        for captured in self._captured.values():
            if hasattr(self.session, "release_captured_graph"):  # or it stays until the end
                self.session.release_captured_graph(captured.number)
        self._captured, self._binding, self._capacity = {}, None, 0
        for index, (_, heads, slots, size) in enumerate(self._shapes):
            pads = [0, 0, max(capacity - slots, 0), 0]
            self._caches[index] = self._crop(
                self._caches[index], [0] * 4, [1, heads, capacity, size], pads
            )
            self._shapes[index] = 1, heads, capacity, size
        self._tables = {}
        for index, rope in enumerate(self._architecture.rotaries):
            angles = np.outer(np.arange(capacity), rope.frequencies)
            for name, f in zip(names.rope_tables(index), (np.cos, np.sin), strict=True):
                if name in self._input_names:
                    table = (f(angles) * rope.scale).astype(self._float)
                    self._tables[name] = self._crop(table, [0, 0], table.shape, [0, 0])
        self._binding, self._capacity = self._bound(), capacity

    def _bound(self) -> Any:
        binding = self.session.io_binding()
        if self._is_fused:  # read once in a capture, so it must serve for any block
            binding.bind_cpu_input(names.SLOTS, np.array([self._shapes[0][2]], np.int32))
        else:
            binding.bind_cpu_input(
                names.SLOT_NUMBERS, np.arange(self._shapes[0][2], dtype=np.float32)
            )
        for name, table in self._tables.items():
            binding.bind_ortvalue_input(name, table)
        self._bind_caches(binding)
        return binding

    def _bind_caches(self, binding: Any) -> None:
        for index, cache in enumerate(self._caches):
            layer, side = divmod(index, 2)
            binding.bind_ortvalue_input(names.cache_inputs(layer)[side], cache)
            present = names.cache_outputs(names.CHAIN, layer)[side]
            if self._in_place:
                binding.bind_ortvalue_output(present, cache)
            else:
                binding.bind_output(present, *self._device)

    def _crop(
        self, whole: Any, starts: Sequence[int], ends: Sequence[int], pads: Sequence[int] = ()
    ) -> Any:
        """With `pads` of zeros after it, the part is made on the device. Otherwise it is fetched.

        A session of its own allocates it, since a replay overwrites what the main one has freed.
        """
        binding, none = self._cropper.io_binding(), [0] * len(starts)
        bind = (
            binding.bind_cpu_input if isinstance(whole, np.ndarray) else binding.bind_ortvalue_input
        )
        bind("whole", whole)
        for name, sizes in ("starts", starts), ("ends", ends), ("pads", [*none, *(pads or none)]):
            binding.bind_cpu_input(name, np.array(sizes, np.int64))
        binding.bind_output("part", *(self._device if pads else ["cpu"]))
        try:
            self._cropper.run_with_iobinding(binding)
        finally:
            binding.clear_binding_inputs()  # or the part would keep the whole alive
        return binding.get_outputs()[0]

    def _upload(self, array: NDArray[Any]) -> Any:
        return self._runtime.OrtValue.ortvalue_from_numpy(array, *self._device)

    def _run_options(self, number: int) -> Any:
        (options := self._runtime.RunOptions()).add_run_config_entry("gpu_graph_id", str(number))
        return options


@dataclass
class _Shortlist:
    tokens: NDArray[np.intp]
    logprobs: Logits
    vocabulary: int
    _blocks: DeviceBlocks
    _row: int

    def whole(self) -> Logits:
        return self._whole

    @cached_property
    def _whole(self) -> Logits:
        with providers.explained("cannot read the logits from the device"):
            logits: Logits = self._blocks.logits(slice(self._row, self._row + 1))[0]
        return logits
