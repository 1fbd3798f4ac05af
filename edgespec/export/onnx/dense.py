"""The gated feed-forward block in an ONNX graph, the embedding, and Gemma 4's for each layer."""

import onnx_ir as ir

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.layout import LAYER_EMBEDDING
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.export.onnx.operators import Operators


def dense(
    graph: GraphBuilder, ops: Operators, activation: str, prefix: str, before: ir.Value
) -> list[ir.Value]:
    op = graph.op
    x = ops.norm(before, prefix + "ffn_norm")
    gate, up = ops.linears(x, prefix + "gate", prefix + "up")
    gate = op("Mul", gate, op("Sigmoid", gate)) if activation == "silu" else graph.gelu(gate)
    gated = op("Mul", gate, up)
    update = ops.norm(ops.linear(gated, prefix + "down"), prefix + "ffn_out_norm")
    return [ops.residual(before, update)]


def embed(
    graph: GraphBuilder, ops: Operators, a: Architecture, tokens: ir.Value
) -> tuple[ir.Value, ir.Value | None]:
    """The stream, and what `layer_end` needs."""
    x = graph.scale(graph.lookup("embedding", tokens), a.embedding_scale)
    x = graph.reshape(x, 1, -1, a.hidden)
    inputs = _layer_inputs(graph, ops, a, tokens, x) if a.layer_embedding else None
    return graph.scale(x, ops.scale), inputs


def _layer_inputs(
    graph: GraphBuilder, ops: Operators, a: Architecture, tokens: ir.Value, embedded: ir.Value
) -> ir.Value:
    """Each layer's own embedding of the tokens: [1, rows, layers, width]."""
    shape = 1, -1, len(a.layers), a.layer_embedding
    projected = graph.scale(ops.linear(embedded, "layer_projection"), a.hidden**-0.5)
    projected = ops.norm(graph.reshape(projected, *shape), "layer_projection_norm")
    own = graph.scale(graph.lookup(LAYER_EMBEDDING, tokens), a.layer_embedding**0.5)
    return graph.scale(graph.op("Add", projected, graph.reshape(own, *shape)), 0.5**0.5)


def layer_end(
    graph: GraphBuilder, ops: Operators, index: int, x: ir.Value, inputs: ir.Value | None
) -> ir.Value:
    op, prefix = graph.op, f"layers.{index}."
    if inputs is not None:
        gate = graph.scale(ops.linear(x, prefix + "embedding_gate"), 1 / ops.scale)
        gate = graph.gelu(gate)
        gated = op("Mul", gate, op("Gather", inputs, graph.integers(index), axis=2))
        update = ops.linear(gated, prefix + "embedding_out")
        x = op("Add", x, ops.norm(update, prefix + "embedding_norm"))
    scale = prefix + "output_scale"
    return op("Mul", x, graph.stored(scale)) if graph.has(scale) else x
