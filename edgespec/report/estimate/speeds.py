"""Times the native kernels on made-up models, so that any real model's pass can be forecast."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.native.extension import chosen_kernels
from edgespec.device import starting_on_performance_cpus
from edgespec.gguf.header import NATIVE_TYPES

if TYPE_CHECKING:
    from edgespec._native import Shape

HIDDEN, _FFN, _HEAD_DIM = 2048, 4096, 64
_LAYER_WEIGHTS = HIDDEN * (3 * _FFN + 4 * _HEAD_DIM)
_BUFFER_BYTES = 256 << 20  # well past the caches
_BYTE = 0x2C  # of which every format makes small, normal numbers
_ROWS, _CONTEXT = 64, 512
_THIN_LAYERS, _THIN_HEADS = 4, 16
_LEAST_ROUNDS, _LEAST_SECONDS = 3, 4.0


@dataclass(frozen=True)
class Speeds:
    decoding: dict[str, float]  # weights a second for one row, by type
    prefill: dict[str, float]  # multiply-adds a second for many rows, by type
    attention: float  # multiply-adds a second
    layer_seconds: float  # that a layer takes however small it is


def measure_speeds(threads: int, types: Collection[str] = NATIVE_TYPES) -> Speeds:
    """All take turns, since other work slows a machine in bursts. The quicker readings count."""
    made, passes = _MadeUp(threads), dict[tuple[str, str], Callable[[], float]]()
    layers = {kind: max(_BUFFER_BYTES // made.layer_bytes(kind) - 1, 1) for kind in types}
    for kind in types:
        passes["one", kind] = made.timer(kind, layers[kind], 1)
        passes["many", kind] = made.timer(kind, 1, _ROWS)
    for name, rows, context in ("one", 1, 0), ("short", _ROWS, 0), ("long", _ROWS, _CONTEXT):
        passes[name, ""] = made.timer("Q4_0", _THIN_LAYERS, rows, context, is_thin=True)
    readings, started, rounds = defaultdict(list), perf_counter(), 0
    while (rounds := rounds + 1) <= _LEAST_ROUNDS or perf_counter() - started < _LEAST_SECONDS:
        for key, run in passes.items():
            readings[key].append(run())
    seconds = {key: float(np.percentile(values, 30)) for key, values in readings.items()}
    products = _THIN_LAYERS * _ROWS * _CONTEXT * 2 * _THIN_HEADS * _HEAD_DIM
    attending = max(seconds["long", ""] - seconds["short", ""], seconds["long", ""] / 2)
    return Speeds(
        {kind: layers[kind] * _LAYER_WEIGHTS / seconds["one", kind] for kind in types},
        {kind: _ROWS * _LAYER_WEIGHTS / seconds["many", kind] for kind in types},
        products / attending,
        seconds["one", ""] / _THIN_LAYERS,
    )


class _MadeUp:
    """Models whose weights are all one buffer."""

    def __init__(self, threads: int) -> None:
        self._kernels = chosen_kernels()
        from edgespec import _native

        with starting_on_performance_cpus(threads):
            self._native, self._pool = _native, _native.Pool(threads)
        whole = np.full(_BUFFER_BYTES + 4096, _BYTE, np.uint8)
        self._buffer: NDArray[np.uint8] = whole[-whole.ctypes.data % 4096 :]

    def layer_bytes(self, kind: str) -> int:
        return self._native.Model(self._shape(kind, 1, is_thin=False)).packed.size

    def timer(
        self, kind: str, layers: int, rows: int, context: int = 0, *, is_thin: bool = False
    ) -> Callable[[], float]:
        native, shape = self._native, self._shape(kind, layers, is_thin)
        model = native.Model(shape, self._buffer[: native.Model(shape).packed.size])
        norms = [f"layers.{i}.{part}_norm" for i in range(layers) for part in ("attention", "ffn")]
        for name in (*norms, "norm"):
            model.set_vector(name, np.full(_HEAD_DIM if is_thin else HIDDEN, 1e-3, np.float32))
        sequence = native.Sequence(model, native.PagePool(), self._pool)
        batch, logits = (
            native.Batch(model, self._pool, self._kernels),
            np.empty((1, 32), np.float32),
        )

        def forward(count: int) -> None:
            chain = sequence, [1] * count, list(range(-1, count - 1)), logits
            batch.forward([(*chain, None, None, [], None, None, 0, None)])

        def run() -> float:
            started = perf_counter()
            forward(rows)
            seconds = perf_counter() - started
            sequence.commit([])
            return seconds

        if context:
            forward(context)
            sequence.commit(range(context))
        return run

    def _shape(self, kind: str, layers: int, is_thin: bool) -> "Shape":
        from edgespec import _native as native

        attention = native.AttentionShape(
            heads=_THIN_HEADS if is_thin else 1,
            kv_heads=_THIN_HEADS // 4 if is_thin else 1,
            head_dim=_HEAD_DIM,
            scale=0.1,
            softcap=0,
            window=0,
            rope=-1,
            key_bits=16,
            value_bits=16,
            key_bias=[],
            kv_source=-1,
            gated=False,
            keys_as_values=False,
            normalizes_values=False,
            query_growth=0,
            query_period=1,
        )
        layer = native.LayerShape(
            attention, native.DenseShape(256 if is_thin else _FFN, False, 0, 1)
        )
        parts = ("q", "k", "v", "o", "gate", "up", "down")
        formats = {f"layers.{i}.{part}": kind for i in range(layers) for part in parts}
        # Its rows are too short for the types that come in blocks of 256.
        formats |= {f"layers.{i}.o": "Q4_0" for i in range(layers)} | {"embedding": kind}
        return native.Shape(
            hidden=_HEAD_DIM if is_thin else HIDDEN,
            vocabulary=32,
            context=_CONTEXT + _ROWS,
            norm_epsilon=1e-5,
            embedding_scale=1,
            logit_softcap=0,
            salient_share=0,
            adapter_rank=0,
            layers=[layer] * layers,
            ropes=[],
            formats=formats,
            layer_embedding=0,
            fused=0,
            unfused=0,
            wide_attention=False,
            borrows_cache=False,
        )
