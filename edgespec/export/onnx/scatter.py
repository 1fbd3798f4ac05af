"""The chain in basic operators, for a GPU whose fused attention cannot run the model.

DirectML's has no rope, window or soft cap. The mask is made on the device, from the positions.
"""

from collections.abc import Sequence

import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.architecture import Attention
from edgespec.bundle.manifest import StoredModel
from edgespec.export.onnx.attention import View, attention, query_factors
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.export.onnx.chain import Chain
from edgespec.export.onnx.operators import Angles, Plain, soft_cap

_FLOAT = ir.DataType.FLOAT


class _Scattering(Plain):
    def __init__(self, graph: GraphBuilder, epsilon: float, positions: ir.Value) -> None:
        super().__init__(graph, epsilon, 0)
        slots = graph.reshape(positions, 1, 1, -1, 1)
        self._slots = graph.op("Mul", slots, graph.integers([0, 0, 1]))
        self._places: dict[int, ir.Value] = {}  # by key heads: [1, heads, rows, 3]

    def attend(
        self, a: Attention, qkv: Sequence[ir.Value], past: Sequence[ir.Value], mask: ir.Value
    ) -> Sequence[ir.Value]:
        graph, op = self._graph, self._graph.op
        if a.kv_heads not in self._places:
            heads = graph.integers([[[0, head, 0]] for head in range(a.kv_heads)])
            self._places[a.kv_heads] = op("Add", self._slots, heads)
        queries, *new = self._by_head(a, qkv)
        keys, values = (
            op("ScatterND", old, self._places[a.kv_heads], rows)
            for old, rows in zip(past, new, strict=True)
        )
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
        weights = self._weights(a, soft_cap(graph, scores, a.softcap), mask)
        return self._by_row(a, op("MatMul", weights, values)), keys, values


class ScatterChain(Chain):
    _ops: _Scattering

    def __init__(self, model: StoredModel, kind: str) -> None:
        super().__init__(model, kind)
        a, graph, op = self._architecture, self._graph, self._graph.op
        positions = graph.input(names.POSITIONS, ir.DataType.INT64, ["rows"])
        self._ops = _Scattering(graph, a.norm_epsilon, positions)
        self._factors = query_factors(graph, a, positions)
        self._angles = {
            index: Angles(
                len(a.rotaries[index].frequencies), *(op("Gather", t, positions) for t in pair)
            )
            for index, pair in self._tables.items()
        }
        column = graph.reshape(op("Cast", positions, to=int(_FLOAT)), -1, 1)
        ahead = op("Sub", graph.input(names.SLOT_NUMBERS, _FLOAT, ["capacity"]), column)
        self._masks = {
            w: self._mask(ahead, w) for w in sorted({layer.window for layer in a.layers})
        }
        self._rows: dict[str, tuple[ir.Value, ir.Value]] = {}

    def _mask(self, ahead: ir.Value, window: int) -> ir.Value:
        """`ahead` is each slot less each row's position, in float32, which holds it exactly."""
        graph, op = self._graph, self._graph.op
        if window:
            ahead = op("Max", ahead, op("Sub", graph.floats(1 - window, _FLOAT), ahead))
        hidden = op("Clip", ahead, graph.floats(0, _FLOAT), graph.floats(1, _FLOAT))
        return graph.scale(graph.to_float(hidden), names.HIDDEN)

    def _mix(
        self, before: ir.Value, index: int, a: Attention, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        whole, rotary = self._architecture, self._architecture.layers[index].rotary
        angles, mask = None if rotary is None else self._angles[rotary], self._masks[a.window]
        view = View(
            past, mask, angles, None, None, self._factors, whole.normalizes_values, self._rows
        )
        return attention(self._graph, self._ops, a, f"layers.{index}.", before, view)
