"""One decoder pass as an ONNX graph. `docs/bundle-format.md` lists its inputs and outputs."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import has_separable_key_bias, head_name
from edgespec.bundle.manifest import Adapters, StoredModel
from edgespec.export.onnx.attention import View, attention, query_factors
from edgespec.export.onnx.builder import GraphBuilder
from edgespec.export.onnx.dense import dense, embed, layer_end
from edgespec.export.onnx.operators import Angles, Fused, Plain, soft_cap
from edgespec.quant.search import Floats

Values = Sequence[ir.Value]


class Decoder:
    def __init__(
        self,
        model: StoredModel,
        kind: str,
        peaks: Sequence[Floats] | None,
        adapters: Adapters | None = None,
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
        self._peaks = peaks if self._packed else None
        self._ops: Fused | Plain = Plain(graph, a.norm_epsilon, a.context)
        if self._fused:
            self._ops = Fused(graph, a.norm_epsilon, positions)
        self._angles = {rope: self._ops.angles(positions, rope) for rope in a.rotaries}
        self._slot_angles = self._declare_slot_angles() if self._packed else {}
        self._rows: dict[str, tuple[ir.Value, ir.Value]] = {}
        self._query_factors = query_factors(graph, a, positions)

    def build(self) -> bytes:
        graph, a = self._graph, self._architecture
        x, inputs = embed(graph, self._ops, a, self._tokens)
        for layer in range(len(a.layers)):
            x = layer_end(graph, self._ops, layer, self._layer(x, layer), inputs)
        self._end_layers()
        x = self._ops.norm(graph.op("Gather", x, self._logit_rows, axis=1), "norm")
        head = head_name(self._model.tensors)
        logits = soft_cap(graph, self._ops.linear(x, head), a.logit_softcap)
        logits = graph.op("Squeeze", logits, graph.integers([0]))
        graph.output(logits, names.LOGITS, ["outputs", self._model.tensors[head].shape[0]])
        return graph.serialize()

    def _declare_masks(self) -> list[ir.Value]:
        """By layer."""
        windows, shape = (
            [layer.window for layer in self._architecture.layers],
            (1, 1, "rows", "slots"),
        )
        masks = {
            w: self._graph.input(names.mask(w), self._graph.float, shape)
            for w in sorted(set(windows))
        }
        return [masks[window] for window in windows]

    def _declare_slot_angles(self) -> dict[int, Angles]:
        """For each layer whose keys have a bias that rotates."""
        a, inputs, angles, by_layer = self._architecture, {}, {}, {}
        for index, layer in enumerate(a.layers):
            if layer.rotary is not None and has_separable_key_bias(self._model.tensors, index):
                name, size = self._slot_positions(index)
                if name not in inputs:
                    inputs[name] = self._graph.input(name, ir.DataType.INT64, [size])
                if (key := (name, layer.rotary)) not in angles:
                    angles[key] = self._ops.angles(inputs[name], a.rotaries[layer.rotary])
                by_layer[index] = angles[key]
        return by_layer

    def _slot_positions(self, layer: int) -> tuple[str, str]:
        """The names of the input and of its size."""
        return names.slot_positions(), "slots"

    def _layer(self, x: ir.Value, index: int) -> ir.Value:
        graph, a, prefix = self._graph, self._architecture.attention[index], f"layers.{index}."
        dtype = ir.DataType.INT8 if self._packed else graph.float
        shape = (1, a.kv_heads, "capacity", a.head_dim)
        past = [graph.input(name, dtype, shape) for name in names.cache_inputs(index)]
        angles = (self._angles[a.rope] if a.rope else None), self._slot_angles.get(index)
        peaks, normalizes = (
            self._peaks[index] if self._peaks else None,
            self._architecture.normalizes_values,
        )
        view = View(
            past, self._masks[index], *angles, peaks, self._query_factors, normalizes, self._rows
        )
        mixer = partial(attention, graph, self._ops, a, prefix, x, view)
        x, *cache = self._sublayer(2 * index, mixer, x, *past)
        shape = (1, a.kv_heads, f"present.{index}" if self._fused else "rows", a.head_dim)
        outputs = names.cache_outputs(self._kind if self._fused else names.PLAIN, index)
        for value, name in zip(cache, outputs, strict=True):
            graph.output(value, name, shape, dtype)
        ffn = partial(dense, graph, self._ops, self._architecture.activation, prefix, x)
        return self._sublayer(2 * index + 1, ffn, x)[0]

    def _sublayer(self, sublayer: int, run: Callable[[], Values], *unchanged: ir.Value) -> Values:
        """`run` gives the stream and any cache outputs; `unchanged` are those before it."""
        return run()

    def _end_layers(self) -> None:
        pass
