"""One decoder pass as an ONNX graph. `docs/bundle-format.md` lists its inputs and outputs."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import has_separable_key_bias, head_name
from edgespec.bundle.manifest import Adapters, StoredModel
from edgespec.export.onnx.attention import Angles, FusedAttention, PlainAttention, soft_cap
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.quant.search import Floats

# MatMulNBits may round its input to int8 at level 4, which is several times faster on a CPU.
_INT8_ACCURACY = 4
_FLOAT = ir.DataType.FLOAT
_HEADROOM = 1 / 8  # keeps the reciprocal of any float16 a normal float16

Values = Sequence[ir.Value]


class Decoder:
    """Activations are [1, rows, width]."""

    def __init__(
        self, model: StoredModel, kind: str, peaks: Floats | None, adapters: Adapters | None = None
    ) -> None:
        self._model, self._kind = model, kind
        self._architecture = a = model.architecture
        self._fused = kind.startswith((names.FUSED, names.PACKED))
        self._packed = kind.startswith(names.PACKED)
        sizes = names.fixed_sizes(*shape) if (shape := names.fixed_shape(kind)) else {}
        self._graph = graph = GraphBuilder([model, *filter(None, [adapters])], kind, sizes)
        self._tokens = graph.input(names.TOKENS, ir.DataType.INT64, ["rows"])
        positions = graph.input(names.POSITIONS, ir.DataType.INT64, ["rows"])
        self._logit_rows = graph.input(names.LOGIT_ROWS, ir.DataType.INT64, ["outputs"])
        self._masks = self._declare_masks()
        self._kept = None
        if kind == names.RESIDENT:
            self._kept = graph.input(names.KEPT, ir.DataType.INT64, ["capacity"])
        self._attention = (
            FusedAttention(graph, a, positions, peaks if self._packed else None)
            if self._fused
            else PlainAttention(graph, a)
        )
        self._angles = [self._attention.angles(positions, rotary) for rotary in a.rotaries]
        self._slot_angles = self._declare_slot_angles() if self._packed else {}

    def build(self) -> bytes:
        graph, a = self._graph, self._architecture
        x = graph.scale(graph.lookup("embedding", self._tokens), a.embedding_scale)
        x = graph.reshape(x, 1, -1, a.hidden)
        for layer in range(len(a.layers)):
            x = self._layer(x, layer)
        self._end_layers()
        x = self._norm(graph.op("Gather", x, self._logit_rows, axis=1), "norm")
        head = head_name(self._model.tensors)
        logits = soft_cap(graph, self._linear(x, head), a.logit_softcap)
        logits = graph.op("Squeeze", logits, graph.integers([0]))
        graph.output(logits, names.LOGITS, ["outputs", self._model.tensors[head].shape[0]])
        return graph.serialize()

    def _declare_masks(self) -> list[ir.Value]:
        """By layer."""
        windows, shape = (
            [layer.window for layer in self._architecture.layers],
            (1, 1, "rows", "slots"),
        )
        masks = {w: self._graph.input(names.mask(w), _FLOAT, shape) for w in sorted(set(windows))}
        return [masks[window] for window in windows]

    def _declare_slot_angles(self) -> dict[int, Angles]:
        """For each layer whose keys have a bias that turns."""
        a, inputs, angles, by_layer = self._architecture, {}, {}, {}
        for index, layer in enumerate(a.layers):
            if layer.rotary is not None and has_separable_key_bias(self._model.tensors, index):
                name, size = self._slot_positions(index)
                if name not in inputs:
                    inputs[name] = self._graph.input(name, ir.DataType.INT64, [size])
                if (key := (name, layer.rotary)) not in angles:
                    angles[key] = self._attention.angles(inputs[name], a.rotaries[layer.rotary])
                by_layer[index] = angles[key]
        return by_layer

    def _slot_positions(self, layer: int) -> tuple[str, str]:
        """The names of the input and of its size."""
        return names.slot_positions(), "slots"

    def _layer(self, x: ir.Value, index: int) -> ir.Value:
        graph, a = self._graph, self._architecture
        dtype = ir.DataType.INT8 if self._packed else _FLOAT
        shape = (1, a.kv_heads, "capacity" if self._kept is None else "stored", a.head_dim)
        past = [graph.input(name, dtype, shape) for name in names.cache_inputs(index)]
        if self._kept is not None:
            past = [graph.op("Gather", entries, self._kept, axis=2) for entries in past]
        x, *cache = self._sublayer(2 * index, partial(self._attend, x, index, past), x, *past)
        if self._kept is not None:
            cache = [graph.op("Concat", *pair, axis=2) for pair in zip(past, cache, strict=True)]
        whole = self._fused or self._kept is not None
        shape = (1, a.kv_heads, f"present.{index}" if whole else "rows", a.head_dim)
        outputs = names.cache_outputs(self._kind if whole else names.PLAIN, index)
        for value, name in zip(cache, outputs, strict=True):
            graph.output(value, name, shape, dtype)
        return self._sublayer(2 * index + 1, partial(self._feed_forward, x, index), x)[0]

    def _sublayer(self, sublayer: int, run: Callable[[], Values], *unchanged: ir.Value) -> Values:
        """`run` gives the stream and any cache outputs; `unchanged` are those before it."""
        return run()

    def _end_layers(self) -> None:
        pass

    def _attend(self, before: ir.Value, index: int, past: Values) -> Values:
        graph, a, prefix = self._graph, self._architecture, f"layers.{index}."
        layer = a.layers[index]
        x = self._norm(before, prefix + "attention_norm")

        # An 8-bit cache holds keys and values without their biases, which would swamp them.
        key_apart = self._packed and has_separable_key_bias(self._model.tensors, index)
        value_apart = self._packed and graph.has(prefix + "v_bias")

        def for_each_head(bias: str) -> ir.Value:
            shared = [head * a.kv_heads // a.heads for head in range(a.heads)]
            by_head = graph.reshape(graph.stored(prefix + bias), a.kv_heads, a.head_dim)
            return graph.reshape(graph.op("Gather", by_head, graph.integers(shared)), -1)

        def positioned(name: str, heads: int, biased: bool = True) -> ir.Value:
            y = self._linear(x, name, biased)
            if graph.has(f"{name}_norm"):
                y = self._norm(graph.reshape(y, 1, -1, a.head_dim), f"{name}_norm")
                y = graph.reshape(y, 1, -1, heads * a.head_dim)
            if layer.rotary is None:
                return y
            return self._attention.rotate(y, heads, self._angles[layer.rotary])

        q, k = (
            positioned(prefix + "q", a.heads),
            positioned(prefix + "k", a.kv_heads, not key_apart),
        )
        v, attention = self._linear(x, prefix + "v", not value_apart), self._attention
        if index in self._slot_angles and isinstance(attention, FusedAttention):
            added = attention.bias_scores(q, for_each_head("k_bias"), self._slot_angles[index])
            mixed, *cache = attention.attend(index, (q, k, v), past, self._masks[index], added)
        else:
            mixed, *cache = attention.attend(index, (q, k, v), past, self._masks[index])
        if value_apart:
            mixed = graph.op("Add", mixed, for_each_head("v_bias"))
        update = self._norm(self._linear(mixed, prefix + "o"), prefix + "attention_out_norm")
        return graph.op("Add", before, update), *cache

    def _feed_forward(self, before: ir.Value, index: int) -> Values:
        op, prefix = self._graph.op, f"layers.{index}."
        x = self._norm(before, prefix + "ffn_norm")
        gate = self._linear(x, prefix + "gate")
        if self._architecture.activation == "silu":
            gate = op("Mul", gate, op("Sigmoid", gate))
        else:
            gate = op("Gelu", gate, approximate="tanh")
        gated = op("Mul", gate, self._linear(x, prefix + "up"))
        update = self._norm(self._linear(gated, prefix + "down"), prefix + "ffn_out_norm")
        return [op("Add", before, update)]

    def _linear(self, x: ir.Value, name: str, biased: bool = True) -> ir.Value:
        graph = self._graph
        y = graph.product(x, name, _INT8_ACCURACY if self._fused else 0)
        return (
            graph.op("Add", y, graph.stored(f"{name}_bias"))
            if biased and graph.has(f"{name}_bias")
            else y
        )

    def _norm(self, x: ir.Value, name: str) -> ir.Value:
        """The named norm, if the model has it."""
        graph = self._graph
        if not graph.has(name):
            return x
        normalise = _normalise if self._fused else _normalise_within_float16
        unit = normalise(graph, x, self._architecture.norm_epsilon)
        return graph.op("Mul", unit, graph.stored(name))


def _normalise(graph: GraphBuilder, x: ir.Value, epsilon: float) -> ir.Value:
    """x / rms(x), in the spelling that ONNX Runtime fuses into one operator."""
    op = graph.op
    mean_square = op("ReduceMean", op("Pow", x, graph.floats(2)), graph.integers([-1]))
    return op("Div", x, op("Sqrt", op("Add", mean_square, graph.floats(epsilon))))


def _normalise_within_float16(graph: GraphBuilder, x: ir.Value, epsilon: float) -> ir.Value:
    """The same, in units of the row's peak: activations reach thousands, whose squares overflow."""
    op, last_axis = graph.op, graph.integers([-1])
    x, floor = graph.scale(x, _HEADROOM), graph.floats(epsilon**0.5 * _HEADROOM)
    peak = op("Add", op("ReduceMax", op("Abs", x), last_axis), floor)
    relative, floor = op("Div", x, peak), op("Div", floor, peak)
    mean_square = op("ReduceMean", op("Mul", relative, relative), last_axis)
    rms = op("Sqrt", op("Add", mean_square, op("Mul", floor, floor)))
    return op("Div", x, op("Mul", rms, peak))
