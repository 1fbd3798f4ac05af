"""One decoder pass as an ONNX graph. `docs/bundle-format.md` lists its inputs and outputs."""

import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Architecture, StoredModel
from edgespec.export.onnx_attention import FusedAttention, PlainAttention, soft_cap
from edgespec.export.onnx_builder import GraphBuilder
from edgespec.quant.search import Floats

_FUSED_HEAD_MULTIPLE = 8  # GroupQueryAttention refuses other head sizes
# MatMulNBits may round its input to int8 at level 4, which is several times faster on a CPU.
_ACCURACY_LEVELS = {names.FUSED: 4, names.PACKED: 4, names.PLAIN: 0}
_HEADROOM = 1 / 8  # keeps the reciprocal of any float16 a normal float16


def graph_kinds(architecture: Architecture, *, calibrated: bool) -> tuple[str, ...]:
    if architecture.head_dim % _FUSED_HEAD_MULTIPLE:
        return (names.PLAIN,)
    return (names.FUSED, names.PLAIN, names.PACKED) if calibrated else (names.FUSED, names.PLAIN)


def serialize_decoder(model: StoredModel, kind: str, cache_peaks: Floats | None) -> bytes:
    return _Decoder(model, kind, cache_peaks if kind == names.PACKED else None).build()


class _Decoder:
    """Activations are [1, rows, width]."""

    def __init__(self, model: StoredModel, kind: str, cache_peaks: Floats | None) -> None:
        self._model, self._kind = model, kind
        self._architecture = a = model.architecture
        self._graph = graph = GraphBuilder(model, kind)
        self._tokens = graph.input(names.TOKENS, ir.DataType.INT64, ["rows"])
        positions = graph.input(names.POSITIONS, ir.DataType.INT64, ["rows"])
        self._logit_rows = graph.input(names.LOGIT_ROWS, ir.DataType.INT64, ["outputs"])
        self._masks = {
            window: graph.input(names.mask(window), ir.DataType.FLOAT, [1, 1, "rows", "slots"])
            for window in sorted({layer.window for layer in a.layers})
        }
        self._attention = (
            PlainAttention(graph, a)
            if kind == names.PLAIN
            else FusedAttention(graph, a, self._masks[a.layers[0].window], cache_peaks)
        )
        self._angles = [self._attention.angles(positions, rotary) for rotary in a.rotaries]

    def build(self) -> bytes:
        graph, a = self._graph, self._architecture
        x = graph.scale(graph.lookup("embedding", self._tokens), a.embedding_scale)
        x = graph.reshape(x, 1, -1, a.hidden)
        for layer in range(len(a.layers)):
            x = graph.op("Add", x, self._attend(x, layer))
            x = graph.op("Add", x, self._feed_forward(x, f"layers.{layer}."))
        x = self._norm(graph.op("Gather", x, self._logit_rows, axis=1), "norm")
        head = head_name(self._model.tensors)
        logits = soft_cap(graph, self._linear(x, head), a.logit_softcap)
        logits = graph.op("Squeeze", logits, graph.integers([0]))
        graph.output(logits, names.LOGITS, ["outputs", self._model.tensors[head].shape[0]])
        return graph.serialize()

    def _attend(self, x: ir.Value, index: int) -> ir.Value:
        graph, a, prefix = self._graph, self._architecture, f"layers.{index}."
        layer = a.layers[index]
        x = self._norm(x, prefix + "attention_norm")

        def positioned(name: str, heads: int) -> ir.Value:
            y = self._linear(x, name)
            if graph.has(f"{name}_norm"):
                y = self._norm(graph.reshape(y, 1, -1, a.head_dim), f"{name}_norm")
                y = graph.reshape(y, 1, -1, heads * a.head_dim)
            if layer.rotary is None:
                return y
            return self._attention.rotate(y, heads, self._angles[layer.rotary])

        q, k = positioned(prefix + "q", a.heads), positioned(prefix + "k", a.kv_heads)
        v = self._linear(x, prefix + "v")
        mixed = self._attention.attend(index, q, k, v, self._masks[layer.window])
        return self._norm(self._linear(mixed, prefix + "o"), prefix + "attention_out_norm")

    def _feed_forward(self, x: ir.Value, prefix: str) -> ir.Value:
        op = self._graph.op
        x = self._norm(x, prefix + "ffn_norm")
        gate = self._linear(x, prefix + "gate")
        if self._architecture.activation == "silu":
            gate = op("Mul", gate, op("Sigmoid", gate))
        else:
            gate = op("Gelu", gate, approximate="tanh")
        gated = op("Mul", gate, self._linear(x, prefix + "up"))
        return self._norm(self._linear(gated, prefix + "down"), prefix + "ffn_out_norm")

    def _linear(self, x: ir.Value, name: str) -> ir.Value:
        graph = self._graph
        y = graph.product(x, name, _ACCURACY_LEVELS[self._kind])
        return graph.op("Add", y, graph.stored(f"{name}_bias")) if graph.has(f"{name}_bias") else y

    def _norm(self, x: ir.Value, name: str) -> ir.Value:
        """The named norm, if the model has it."""
        graph = self._graph
        if not graph.has(name):
            return x
        normalise = _normalise_within_float16 if self._kind == names.PLAIN else _normalise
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
