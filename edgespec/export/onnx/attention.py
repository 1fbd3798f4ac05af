"""The attention block in an ONNX graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from edgespec.bundle.architecture import Architecture, Attention
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.export.onnx.operators import Angles, Fused, Plain
from edgespec.quant.search import Floats


@dataclass(frozen=True)
class View:
    """What one layer's attention is given, besides the stream."""

    past: Sequence[ir.Value]
    mask: ir.Value
    angles: Angles | None  # of the rows
    slot_angles: Angles | None  # where the keys' bias is kept apart, and rotates
    peaks: Floats | None  # for an 8-bit cache
    query_factors: ir.Value | None  # [1, rows, 1]
    normalizes_values: bool
    # Each layer leaves its rows' keys and values here. One that shares them caches its own copy.
    rows: dict[str, tuple[ir.Value, ir.Value]]


def query_factors(graph: GraphBuilder, a: Architecture, positions: ir.Value) -> ir.Value | None:
    if not a.query_growth:
        return None
    periods = graph.to_float(graph.op("Div", positions, graph.integers(a.query_period)))
    growth = graph.op("Log", graph.op("Add", periods, graph.floats(1)))
    factors = graph.op("Add", graph.scale(growth, a.query_growth), graph.floats(1))
    return graph.reshape(factors, 1, -1, 1)


def attention(
    graph: GraphBuilder, ops: Fused | Plain, a: Attention, prefix: str, before: ir.Value, view: View
) -> list[ir.Value]:
    """The stream, and then the cache's two outputs."""
    x = ops.norm(before, prefix + "attention_norm")

    # An 8-bit cache holds keys and values without their biases, which would swamp them.
    key_apart = view.peaks is not None and not graph.has(prefix + "k_norm")
    value_apart = view.peaks is not None and graph.has(prefix + "v_bias")
    value_apart = value_apart and not view.normalizes_values

    def for_each_head(bias: str) -> ir.Value:
        shared = [head * a.kv_heads // a.heads for head in range(a.heads)]
        by_head = graph.reshape(graph.stored(prefix + bias), a.kv_heads, a.head_dim)
        return graph.reshape(graph.op("Gather", by_head, graph.integers(shared)), -1)

    def positioned(name: str, heads: int, biased: bool = True) -> ir.Value:
        y = ops.linear(x, name, biased)
        if graph.has(f"{name}_norm"):
            y = ops.norm(graph.reshape(y, 1, -1, a.head_dim), f"{name}_norm")
            y = graph.reshape(y, 1, -1, heads * a.head_dim)
        return ops.rotate(a, y, heads, view.angles) if view.angles else y

    q = positioned(prefix + "q", a.heads)
    if view.query_factors is not None:
        q = graph.op("Mul", q, view.query_factors)
    if a.kv_source is None:
        v = ops.linear(x, prefix + ("k" if a.keys_as_values else "v"), not value_apart)
        if view.normalizes_values:
            v = ops.unit(graph.reshape(v, 1, -1, a.head_dim), a.head_dim)
            v = graph.reshape(v, 1, -1, a.kv_heads * a.head_dim)
        view.rows[prefix] = positioned(prefix + "k", a.kv_heads, not key_apart), v
    qkv = q, *view.rows[prefix if a.kv_source is None else f"layers.{a.kv_source}."]
    if isinstance(ops, Fused):
        angles = view.slot_angles
        added = ops.bias_scores(a, q, for_each_head("k_bias"), angles) if angles else None
        mixed, *cache = ops.attend(a, qkv, view.past, view.mask, view.peaks, added)
    else:
        mixed, *cache = ops.attend(a, qkv, view.past, view.mask)
    if value_apart:
        mixed = graph.op("Add", mixed, for_each_head("v_bias"))
    update = ops.norm(ops.linear(mixed, prefix + "o"), prefix + "attention_out_norm")
    return [ops.residual(before, update), *cache]
