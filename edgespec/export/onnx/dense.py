"""The gated feed-forward block in an ONNX graph."""

import onnx_ir as ir

from edgespec.bundle.manifest import Dense
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.export.onnx.operators import Operators


def dense(
    graph: GraphBuilder, ops: Operators, block: Dense, prefix: str, before: ir.Value
) -> list[ir.Value]:
    op = graph.op
    x = ops.norm(before, prefix + "ffn_norm")
    gate = ops.linear(x, prefix + "gate")
    if block.activation == "silu":
        gate = op("Mul", gate, op("Sigmoid", gate))
    else:
        gate = op("Gelu", gate, approximate="tanh")
    gated = op("Mul", gate, ops.linear(x, prefix + "up"))
    update = ops.norm(ops.linear(gated, prefix + "down"), prefix + "ffn_out_norm")
    return [op("Add", before, update)]
