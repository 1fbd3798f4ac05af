"""A decoder with the inputs and outputs that onnxruntime-genai drives: batches of plain chains."""

from collections.abc import Sequence

import onnx_ir as ir

from edgespec.bundle.architecture import Attention
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import StoredModel
from edgespec.export.onnx.attention import View, attention, query_factors
from edgespec.export.onnx.builder import CONTRIB, GraphBuilder
from edgespec.export.onnx.dense import dense, embed, layer_end
from edgespec.export.onnx.operators import Fused, soft_cap
from edgespec.quant.search import Floats

INPUTS = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
INPUTS |= {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")}
OUTPUTS = {"logits": "logits"}
OUTPUTS |= {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")}
_TOKENS = "batch_size", "sequence_length"


class _Chains(Fused):
    """All but attention takes the batch's tokens as the rows of one sequence."""

    def __init__(
        self,
        graph: GraphBuilder,
        epsilon: float,
        positions: ir.Value,
        ids: ir.Value,
        mask: ir.Value,
    ) -> None:
        super().__init__(graph, epsilon, positions)
        op, int32 = graph.op, int(ir.DataType.INT32)
        self._by_sequence = op("Concat", op("Shape", ids), graph.integers([-1]), axis=0)
        lengths = op("ReduceSum", mask, graph.integers([1]), keepdims=0)
        self._sizes = (
            op("Cast", op("Sub", lengths, graph.integers(1)), to=int32),
            op("Cast", op("Squeeze", op("Shape", mask, start=1)), to=int32),
        )

    def in_sequences(self, x: ir.Value) -> ir.Value:
        return self._graph.op("Reshape", x, self._by_sequence)

    def attend(
        self,
        a: Attention,
        qkv: Sequence[ir.Value],
        past: Sequence[ir.Value],
        mask: ir.Value,
        peaks: Floats | None,
        added: ir.Value | None,
    ) -> Sequence[ir.Value]:
        mixed, *cache = self._graph.op_with_outputs(
            3,
            f"{CONTRIB}.GroupQueryAttention",
            *(*map(self.in_sequences, qkv), *past, *self._sizes),
            num_heads=a.heads,
            kv_num_heads=a.kv_heads,
            scale=float(a.scale),
            softcap=float(a.softcap),
            local_window_size=a.window or -1,
        )
        return [self._graph.reshape(mixed, 1, -1, a.heads * a.head_dim), *cache]


def genai_graph(model: StoredModel) -> bytes:
    a, graph = model.architecture, GraphBuilder([model], "decoder", {})
    ids = graph.input("input_ids", ir.DataType.INT64, _TOKENS)
    mask = graph.input("attention_mask", ir.DataType.INT64, ("batch_size", "total_sequence_length"))
    positions = graph.reshape(graph.input("position_ids", ir.DataType.INT64, _TOKENS), -1)
    tokens, ops = graph.reshape(ids, -1), _Chains(graph, a.norm_epsilon, positions, ids, mask)
    angles = {rope: ops.angles(positions, rope) for rope in a.rotaries}
    factors, rows = query_factors(graph, a, positions), dict[str, tuple[ir.Value, ir.Value]]()

    x, inputs = embed(graph, ops, a, tokens)
    for index, mixer in a.attention.items():
        prefix = f"layers.{index}."
        shape: list[int | str] = [
            "batch_size",
            mixer.kv_heads,
            "past_sequence_length",
            mixer.head_dim,
        ]
        past = [
            graph.input(INPUTS[f"past_{part}_names"] % index, ir.DataType.FLOAT, shape)
            for part in ("key", "value")
        ]
        own = angles[mixer.rope] if mixer.rope else None
        view = View(past, mask, own, None, None, factors, a.normalizes_values, rows)
        x, *cache = attention(graph, ops, mixer, prefix, x, view)
        shape[2] = "total_sequence_length"
        for value, part in zip(cache, ("key", "value"), strict=True):
            graph.output(value, OUTPUTS[f"present_{part}_names"] % index, shape)
        x = layer_end(graph, ops, index, dense(graph, ops, a.activation, prefix, x)[0], inputs)
    logits = ops.linear(ops.in_sequences(ops.norm(x, "norm")), head_name(model.tensors))
    graph.output(soft_cap(graph, logits, a.logit_softcap), "logits", (*_TOKENS, a.vocabulary))
    return graph.serialize()
