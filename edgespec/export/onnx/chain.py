"""The graph for GPUs: one line of tokens, in the fewest kernels, with a cache written in place.

No node reads a shape or runs on the host, so a provider can capture a pass and replay it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.architecture import Architecture, Attention
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import StoredModel
from edgespec.export.onnx.attention import query_factors
from edgespec.export.onnx.builder import CONTRIB, GraphBuilder
from edgespec.export.onnx.dense import dense, embed, layer_end
from edgespec.export.onnx.operators import Operators, soft_cap, stream_scale

_INT32, _FLOAT = ir.DataType.INT32, ir.DataType.FLOAT


def can_fuse(a: Architecture) -> bool:
    """GroupQueryAttention applies rope itself only to such heads."""
    return all(m.head_dim % 16 == 0 and m.pairs % 8 == 0 for m in a.attention.values())


class _Joined(Operators):
    """Products of one input are one kernel, and so are a residual sum and the norm after it."""

    def __init__(self, graph: GraphBuilder, epsilon: float) -> None:
        super().__init__(graph, epsilon, stream_scale(graph))
        self._accuracy_level = 4 if graph.float == _FLOAT else 0
        self._sums: dict[ir.Value, ir.Value] = {}  # each becomes the output of its norm's node

    def joined(self, x: ir.Value, *matrices: str) -> ir.Value | None:
        """Their outputs side by side, if one product can make them."""
        graph, biases = self._graph, [f"{name}_bias" for name in matrices]
        if not graph.can_join(matrices) or len(set(map(graph.has, biases))) > 1:
            return None
        y = graph.product(x, matrices, self._accuracy_level)
        if graph.has(biases[0]):
            return graph.op("Add", y, graph.joined([graph.stored(bias) for bias in biases]))
        return y

    def linears(self, x: ir.Value, *matrices: str) -> Sequence[ir.Value]:
        if (y := self.joined(x, *matrices)) is None:
            return super().linears(x, *matrices)
        widths = self._graph.integers([self._graph.width(name) for name in matrices])
        return self._graph.op_with_outputs(len(matrices), "Split", y, widths, axis=2)

    def residual(self, stream: ir.Value, update: ir.Value) -> ir.Value:
        total = super().residual(self._sums.get(stream, stream), update)
        return self._sums.setdefault(total, total)

    def unit(self, x: ir.Value, width: int) -> ir.Value:
        return self._norm(x, self._graph.floats(np.ones(width)), self._epsilon)

    def _norm(self, x: ir.Value, weight: ir.Value, epsilon: float) -> ir.Value:
        graph, node = self._graph, x.producer()
        if x not in self._sums or x.uses() or not node:
            return graph.op("SimplifiedLayerNormalization", x, weight, epsilon=epsilon)
        normed, mean, deviation, self._sums[x] = graph.op_with_outputs(
            4, f"{CONTRIB}.SkipSimplifiedLayerNormalization", *node.inputs, weight, epsilon=epsilon
        )
        mean.name = deviation.name = ""
        graph.remove(node)
        return normed


class Chain(ABC):
    _ops: Operators

    def __init__(self, model: StoredModel, kind: str) -> None:
        self._model, self._architecture = model, model.architecture
        a, self._graph = model.architecture, (graph := GraphBuilder([model], kind, {}))
        self._tables = {
            index: [
                graph.input(name, graph.float, ["capacity", len(a.rotaries[index].frequencies)])
                for name in names.rope_tables(index)
            ]
            for index in sorted({layer.rotary for layer in a.layers if layer.rotary is not None})
        }

    def build(self) -> bytes:
        graph, ops, a = self._graph, self._ops, self._architecture
        x, inputs = embed(graph, ops, a, graph.input(names.TOKENS, _INT32, ["rows"]))
        for index, mixer in a.attention.items():
            shape = (1, mixer.kv_heads, "capacity", mixer.head_dim)
            past = [graph.input(name, graph.float, shape) for name in names.cache_inputs(index)]
            x, *cache = self._mix(x, index, mixer, past)
            for value, name in zip(cache, names.cache_outputs(names.CHAIN, index), strict=True):
                graph.output(value, name, shape)
            (x,) = dense(graph, ops, a.activation, f"layers.{index}.", x)
            x = layer_end(graph, ops, index, x, inputs)
        wanted = graph.input(names.LOGIT_ROWS, _INT32, ["outputs"])
        head = head_name(self._model.tensors)
        logits = ops.linear(graph.op("Gather", ops.norm(x, "norm"), wanted, axis=1), head)
        logits = graph.reshape(soft_cap(graph, logits, a.logit_softcap), -1, graph.width(head))
        graph.output(logits, names.LOGITS, ["outputs", graph.width(head)])
        count = min(names.SHORTLIST, graph.width(head))
        graph.output(_top(graph, logits, count), names.TOP, ["outputs", 2 * count], _FLOAT)
        return graph.serialize()

    @abstractmethod
    def _mix(
        self, before: ir.Value, index: int, a: Attention, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """The stream, and then the whole cache."""


class FusedChain(Chain):
    _ops: _Joined

    def __init__(self, model: StoredModel, kind: str) -> None:
        super().__init__(model, kind)
        a, graph = self._architecture, self._graph
        self._ops, self._factors = _Joined(graph, a.norm_epsilon), None
        self._sizes = [graph.input(name, _INT32, [1]) for name in (names.LAST_SLOT, names.SLOTS)]
        if a.query_growth:
            positions = graph.input(names.POSITIONS, ir.DataType.INT64, ["rows"])
            self._factors = query_factors(graph, a, positions)
        self._lent = {mixer.kv_source for mixer in a.attention.values()}
        self._rows: dict[int, Sequence[ir.Value]] = {}  # a layer's keys, before rope, and values

    def _mix(
        self, before: ir.Value, index: int, a: Attention, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        graph, ops, prefix = self._graph, self._ops, f"layers.{index}."
        qkv = self._project(ops.norm(before, prefix + "attention_norm"), index, a)
        rotary = self._architecture.layers[index].rotary
        mixed, *cache = graph.op_with_outputs(
            3,
            f"{CONTRIB}.GroupQueryAttention",
            *(*qkv, *past, *self._sizes, *(() if rotary is None else self._tables[rotary])),
            num_heads=a.heads,
            kv_num_heads=a.kv_heads,
            scale=float(a.scale),
            softcap=float(a.softcap),
            local_window_size=a.window or -1,
            do_rotary=int(rotary is not None),
        )
        update = ops.norm(ops.linear(mixed, prefix + "o"), prefix + "attention_out_norm")
        return ops.residual(before, update), *cache

    def _project(self, x: ir.Value, index: int, a: Attention) -> Sequence[ir.Value | None]:
        graph, ops, prefix = self._graph, self._ops, f"layers.{index}."
        parts = "q" if a.kv_source is not None else "qk" if a.keys_as_values else "qkv"
        matrices = [prefix + part for part in parts]
        is_altered = self._architecture.normalizes_values or self._factors is not None
        is_altered = is_altered or any(graph.has(f"{name}_norm") for name in matrices)
        is_whole = parts == "qkv" and not is_altered and index not in self._lent
        if is_whole and (packed := ops.joined(x, *matrices)) is not None:
            return packed, None, None

        def normed(y: ir.Value, heads: int, name: str | None) -> ir.Value:
            if name and not graph.has(name):
                return y
            y = graph.reshape(y, 1, -1, a.head_dim)
            y = ops.norm(y, name) if name else ops.unit(y, a.head_dim)
            return graph.reshape(y, 1, -1, heads * a.head_dim)

        q, *own = ops.linears(x, *matrices)
        q = normed(q, a.heads, prefix + "q_norm")
        if self._factors is not None:
            q = graph.op("Mul", q, self._factors)
        if own:
            v = (
                normed(own[-1], a.kv_heads, None)
                if self._architecture.normalizes_values
                else own[-1]
            )
            self._rows[index] = normed(own[0], a.kv_heads, prefix + "k_norm"), v
        return q, *self._rows[index if a.kv_source is None else a.kv_source]


def _top(graph: GraphBuilder, logits: ir.Value, count: int) -> ir.Value:
    """One tensor, since each costs a copy to the host. Float32 holds any token's id."""
    probabilities = graph.op("Softmax", graph.op("Cast", logits, to=int(_FLOAT)), axis=-1)
    highest, tokens = graph.op_with_outputs(2, "TopK", probabilities, graph.integers([count]))
    return graph.op("Concat", highest, graph.op("Cast", tokens, to=int(_FLOAT)), axis=1)


def crop_graph(kind: str) -> bytes:
    """For tensors of any rank: the part from `starts` to `ends`, with `pads` of zeros around it."""
    graph = GraphBuilder([], kind, {})
    whole = graph.input("whole", graph.float, None)
    starts, ends, pads = (
        graph.input(name, ir.DataType.INT64, [f"{name}.size"])
        for name in ("starts", "ends", "pads")
    )
    graph.output(graph.op("Pad", graph.op("Slice", whole, starts, ends), pads), "part", None)
    return graph.serialize()
