"""Products, norms, rope and tree attention, in fused operators and in plain ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgespec.bundle.architecture import Attention, Rotary
from edgespec.export.onnx.builder import CONTRIB, GraphBuilder
from edgespec.quant.cache import fixed_steps
from edgespec.quant.search import Floats

_HEADROOM = 1 / 8  # keeps the reciprocal of any float16 a normal float16
_SHRUNK = 1 / 64  # a power of two, so that no bit changes
_WRITERS = ("attention_out_norm", "ffn_out_norm", "embedding_norm")  # to the stream
_READERS = ("attention_norm", "ffn_norm", "norm")
_PACKING = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}


@dataclass(frozen=True)
class Angles:
    pairs: int
    cosines: ir.Value  # [rows, pairs]
    sines: ir.Value


def soft_cap(graph: GraphBuilder, x: ir.Value, cap: float) -> ir.Value:
    return graph.scale(graph.op("Tanh", graph.scale(x, 1 / cap)), cap) if cap else x


def _rotate(
    graph: GraphBuilder, x: ir.Value, y: ir.Value, cosines: ir.Value, sines: ir.Value
) -> tuple[ir.Value, ir.Value]:
    op = graph.op
    return (
        op("Sub", op("Mul", x, cosines), op("Mul", y, sines)),
        op("Add", op("Mul", y, cosines), op("Mul", x, sines)),
    )


def stream_scale(graph: GraphBuilder) -> float:
    """Gemma's stream outgrows float16. All that is added to it has a norm, which can shrink it."""
    return _SHRUNK if all(graph.has(f"layers.0.{name}") for name in _WRITERS[:2]) else 1.0


class Operators:
    """Activations are [1, rows, width]. The stream is kept at `scale` times its true size."""

    _accuracy_level = 0

    def __init__(self, graph: GraphBuilder, epsilon: float, scale: float = 1.0) -> None:
        self._graph, self._epsilon, self.scale = graph, epsilon, scale

    def linear(self, x: ir.Value, name: str, biased: bool = True) -> ir.Value:
        graph = self._graph
        y = graph.product(x, [name], self._accuracy_level)
        has_bias = biased and graph.has(f"{name}_bias")
        return graph.op("Add", y, graph.stored(f"{name}_bias")) if has_bias else y

    def linears(self, x: ir.Value, *names: str) -> Sequence[ir.Value]:
        return [self.linear(x, name) for name in names]

    def residual(self, stream: ir.Value, update: ir.Value) -> ir.Value:
        return self._graph.op("Add", stream, update)

    def norm(self, x: ir.Value, name: str) -> ir.Value:
        """The named norm, if the model has it."""
        graph, part = self._graph, name.rpartition(".")[2]
        if not graph.has(name):
            return x
        weight = graph.scale(graph.stored(name), self.scale if part in _WRITERS else 1)
        return self._norm(x, weight, self._epsilon * (self.scale**2 if part in _READERS else 1))

    def unit(self, x: ir.Value, width: int) -> ir.Value:
        return self._unit(x, self._epsilon)

    def _norm(self, x: ir.Value, weight: ir.Value, epsilon: float) -> ir.Value:
        return self._graph.op("Mul", self._unit(x, epsilon), weight)

    def _unit(self, x: ir.Value, epsilon: float) -> ir.Value:
        """x / rms(x), in units of the row's peak, since the squares would overflow float16."""
        graph, op = self._graph, self._graph.op
        x, floor = graph.scale(x, _HEADROOM), graph.floats(epsilon**0.5 * _HEADROOM)
        size = op("Max", x, graph.scale(x, -1)) if graph.is_dense else op("Abs", x)  # for CoreML
        peak = op("Add", graph.reduce("ReduceMax", size), floor)
        relative, floor = op("Div", x, peak), op("Div", floor, peak)
        mean_square = graph.reduce("ReduceMean", op("Mul", relative, relative))
        rms = op("Sqrt", op("Add", mean_square, op("Mul", floor, floor)))
        return op("Div", x, op("Mul", rms, peak))


class Fused(Operators):
    """The new rows take the last of the mask's slots. Cache outputs may alias the inputs."""

    _accuracy_level = 4  # MatMulNBits may then round its input to int8, which is much faster

    def __init__(self, graph: GraphBuilder, epsilon: float, positions: ir.Value) -> None:
        super().__init__(graph, epsilon)
        rows = graph.op("Squeeze", graph.op("Shape", positions))
        row_numbers = graph.op("Range", graph.integers(0), rows, graph.integers(1))
        self._row_numbers = graph.reshape(row_numbers, 1, -1)
        self._lengths: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def _unit(self, x: ir.Value, epsilon: float) -> ir.Value:
        """In the spelling that ONNX Runtime fuses into one operator."""
        graph, op = self._graph, self._graph.op
        mean_square = graph.reduce("ReduceMean", op("Pow", x, graph.floats(2)))
        return op("Div", x, op("Sqrt", op("Add", mean_square, graph.floats(epsilon))))

    def angles(self, positions: ir.Value, rotary: Rotary) -> Angles:
        """Computed for the rows at hand, as a table for a long context takes tens of megabytes."""
        graph = self._graph
        column = graph.reshape(graph.to_float(positions), -1, 1)
        angles = graph.op("Mul", column, graph.floats(rotary.frequencies))
        cosines, sines = (graph.scale(graph.op(f, angles), rotary.scale) for f in ("Cos", "Sin"))
        return Angles(len(rotary.frequencies), cosines, sines)

    def rotate(self, a: Attention, x: ir.Value, heads: int, angles: Angles) -> ir.Value:
        return self._graph.op(
            f"{CONTRIB}.RotaryEmbedding",
            x,
            self._row_numbers,
            angles.cosines,
            angles.sines,
            num_heads=heads,
            rotary_embedding_dim=2 * angles.pairs,
        )

    def bias_scores(
        self, a: Attention, queries: ir.Value, key_bias: ir.Value, of_slots: Angles
    ) -> ir.Value:
        """What a key bias, [heads * head_dim], adds to the scores: [1, heads, rows, slots].

        Channels that do not rotate add the same to all of a row's scores, and so are left out.
        """
        graph, op, pairs = self._graph, self._graph.op, of_slots.pairs

        def halves(x: ir.Value) -> list[ir.Value]:  # each [1, heads, rows, pairs]
            x = op("Transpose", graph.reshape(x, 1, -1, a.heads, a.head_dim), perm=[0, 2, 1, 3])
            ends = [(0, pairs, 3), (pairs, 2 * pairs, 3)]
            return [op("Slice", x, *(graph.integers([n]) for n in end)) for end in ends]

        (x, y), (first, second) = halves(graph.scale(queries, a.scale)), halves(key_bias)
        factors = op("Concat", *_rotate(graph, x, y, first, op("Neg", second)), axis=3)
        angles = op("Concat", of_slots.cosines, of_slots.sines, axis=1)
        return op("MatMul", factors, op("Transpose", angles, perm=[1, 0]))

    def attend(
        self,
        a: Attention,
        qkv: Sequence[ir.Value],
        past: Sequence[ir.Value],
        mask: ir.Value,
        peaks: Floats | None,
        added: ir.Value | None,
    ) -> Sequence[ir.Value]:
        """The mixed values, then the cache's two outputs. `added` goes into the scores.

        With `peaks`, [key or value, kv_heads, head_dim], the cache has 8 bits.
        """
        graph, packing = self._graph, {}
        if mask not in self._lengths:
            slots, int32 = graph.op("Shape", mask, start=3), int(ir.DataType.INT32)
            self._lengths[mask] = (
                graph.op("Cast", graph.op("Sub", slots, graph.integers(1)), to=int32),
                graph.op("Cast", graph.op("Squeeze", slots), to=int32),
            )
        scales: list[ir.Value | None] = []
        if peaks is not None:
            packing = _PACKING
            steps = fixed_steps(peaks)
            scales = [None, *(graph.floats(side[None, :, None]) for side in steps)]  # no head sink
        # The operator's own causal mask goes by slot, and so hides no ancestor. Its window would.
        return graph.op_with_outputs(
            3,
            f"{CONTRIB}.GroupQueryAttention",
            *(*qkv, *past, *self._lengths[mask]),
            *(None, None, None),  # cosines, sines and positions: the rotation is already done
            mask if added is None else graph.op("Add", mask, added),
            *scales,
            num_heads=a.heads,
            kv_num_heads=a.kv_heads,
            scale=float(a.scale),
            softcap=float(a.softcap),
            **packing,
        )


class Plain(Operators):
    """The mask's slots are the cache's whole capacity and then the new rows. No cache is copied."""

    def __init__(self, graph: GraphBuilder, epsilon: float, context: int) -> None:
        super().__init__(graph, epsilon, stream_scale(graph))
        self._context = context

    def angles(self, positions: ir.Value, rotary: Rotary) -> Angles:
        """The sum of a coarse and a fine angle, each from a small table.

        Providers that compute in float16 cannot hold position * frequency itself.
        """
        graph, op = self._graph, self._graph.op
        base = math.isqrt(self._context) + 1

        def looked_up(digits: ir.Value, unit: int, scale: float) -> list[ir.Value]:
            table = np.outer(np.arange(base) * unit, rotary.frequencies)
            return [op("Gather", graph.floats(f(table) * scale), digits) for f in (np.cos, np.sin)]

        coarse = op("Div", positions, graph.integers(base))
        fine = op("Sub", positions, op("Mul", coarse, graph.integers(base)))
        rotated = _rotate(graph, *looked_up(coarse, base, rotary.scale), *looked_up(fine, 1, 1))
        return Angles(len(rotary.frequencies), *rotated)

    def rotate(self, a: Attention, x: ir.Value, heads: int, angles: Angles) -> ir.Value:
        graph, head_dim, pairs = self._graph, a.head_dim, angles.pairs
        op = graph.op
        sizes = [size for size in (pairs, pairs, head_dim - 2 * pairs) if size]
        by_head = graph.reshape(x, -1, heads, head_dim)
        first, second, *still = graph.op_with_outputs(
            len(sizes), "Split", by_head, graph.integers(sizes), axis=2
        )
        cosines, sines = (graph.reshape(t, -1, 1, pairs) for t in (angles.cosines, angles.sines))
        rotated = _rotate(graph, first, second, cosines, sines)
        return graph.reshape(op("Concat", *rotated, *still, axis=2), 1, -1, heads * head_dim)

    def attend(
        self, a: Attention, qkv: Sequence[ir.Value], past: Sequence[ir.Value], mask: ir.Value
    ) -> Sequence[ir.Value]:
        """The mixed values, then the new keys and values."""
        graph, op = self._graph, self._graph.op
        (queries, keys, values), (past_keys, past_values) = self._by_head(a, qkv), past
        products = [
            op("MatMul", queries, op("Transpose", part, perm=[0, 1, 3, 2]))
            for part in (past_keys, keys)
        ]
        weights = self._weights(
            a, soft_cap(graph, op("Concat", *products, axis=3), a.softcap), mask
        )
        sizes = op("Concat", *(op("Shape", t, start=2, end=3) for t in (past_keys, keys)), axis=0)
        of_past, of_new = graph.op_with_outputs(2, "Split", weights, sizes, axis=3)
        mixed = op("Add", op("MatMul", of_past, past_values), op("MatMul", of_new, values))
        return self._by_row(a, mixed), keys, values

    def _by_head(self, a: Attention, qkv: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """Heads that share a key head become its rows: [1, kv_heads, sharing * rows, head_dim]."""
        graph, (q, k, v) = self._graph, qkv

        def heads_first(x: ir.Value, heads: int) -> ir.Value:
            x = graph.reshape(x, 1, -1, heads, a.head_dim)
            return graph.op("Transpose", x, perm=[0, 2, 1, 3])

        queries = self._regrouped(heads_first(graph.scale(q, a.scale), a.heads), a.kv_heads)
        return queries, heads_first(k, a.kv_heads), heads_first(v, a.kv_heads)

    def _weights(self, a: Attention, scores: ir.Value, mask: ir.Value) -> ir.Value:
        masked = self._graph.op("Add", self._regrouped(scores, a.heads), mask)
        return self._regrouped(self._graph.op("Softmax", masked, axis=-1), a.kv_heads)

    def _by_row(self, a: Attention, mixed: ir.Value) -> ir.Value:
        rows_first = self._graph.op("Transpose", self._regrouped(mixed, a.heads), perm=[0, 2, 1, 3])
        return self._graph.reshape(rows_first, 1, -1, a.heads * a.head_dim)

    def _regrouped(self, x: ir.Value, groups: int) -> ir.Value:
        return self._graph.reshape(x, 1, groups, -1, 0)  # 0 keeps the last dimension
