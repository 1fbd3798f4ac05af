"""The decoder with each sublayer in a branch, so that a pass reads only what it runs."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from edgespec.bundle import graph_names as names
from edgespec.bundle.manifest import EarlyExit, StoredModel
from edgespec.export.onnx.decoder import Decoder, Values
from edgespec.quant.search import Floats


class GatedDecoder(Decoder):
    def __init__(
        self, model: StoredModel, kind: str, peaks: Sequence[Floats] | None, early_exit: EarlyExit
    ) -> None:
        super().__init__(model, kind, peaks, early_exit.adapters)
        graph, sublayers = self._graph, [2 * len(model.architecture.layers)]
        self._adapted = early_exit.order if early_exit.adapters else ()
        self._runs = graph.input(names.RUNS, ir.DataType.BOOL, sublayers)
        self._misses: dict[int, ir.Value] = {}
        self._misses_shape = (len(self._adapted), "rows", model.architecture.hidden)
        if self._adapted:
            self._adapts = graph.input(names.ADAPTS, ir.DataType.BOOL, sublayers)
            self._carried = graph.input(names.CARRIED, ir.DataType.FLOAT, self._misses_shape)

    def _declare_masks(self) -> list[ir.Value]:
        return [
            self._graph.input(names.layer_mask(i), ir.DataType.FLOAT, (1, 1, "rows", f"slots.{i}"))
            for i in range(len(self._architecture.layers))
        ]

    def _slot_positions(self, layer: int) -> tuple[str, str]:
        return names.slot_positions(layer), f"slots.{layer}"

    def _sublayer(self, sublayer: int, run: Callable[[], Values], *unchanged: ir.Value) -> Values:
        graph, op, before = self._graph, self._graph.op, unchanged[0]
        runs = op("Gather", self._runs, graph.integers(sublayer))
        after, *cache = graph.either(runs, run, unchanged)

        def adapt() -> Values:
            prefix, place = f"adapters.{sublayer}.", self._adapted.index(sublayer)
            low = self._ops.linear(self._ops.norm(before, prefix + "norm"), prefix + "in")
            update = op("Add", self._ops.linear(low, prefix + "out"), graph.stored(prefix + "bias"))
            estimate = op("Add", before, update)
            miss = op("Gather", self._carried, graph.integers([place]))
            repaired = op("Add", estimate, op("Mul", miss, graph.stored(prefix + "carry")))
            return op("Where", runs, after, repaired), op("Sub", after, estimate)

        if sublayer not in self._adapted:
            return after, *cache
        adapts = op("Gather", self._adapts, graph.integers(sublayer))
        stream, self._misses[sublayer] = graph.either(adapts, adapt, [after, after])
        return stream, *cache

    def _end_layers(self) -> None:
        if self._adapted:
            misses = self._graph.op("Concat", *map(self._misses.get, self._adapted), axis=0)
            self._graph.output(misses, names.MISSES, self._misses_shape)
