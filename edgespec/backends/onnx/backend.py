"""The backend for ONNX Runtime's CPU provider. It runs whole trees, and can skip layers."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from edgespec.backends.contract import Logits, Segment, SingleSequence, Steps
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.gated import GatedPass
from edgespec.backends.onnx.graphs import Graphs, cpu_graph
from edgespec.backends.onnx.passes import FusedPass, HostCache, Pass, PlainPass, Rows
from edgespec.backends.pending import PendingTree
from edgespec.bundle import graph_names as names
from edgespec.errors import EdgespecError

_PASS_ROWS = 256  # bounds the attention scores that one pass holds


class OnnxBackend(SingleSequence):
    name = "onnx"
    trees = True
    row_counts: tuple[int, ...] = ()

    def __init__(self, graphs: Graphs, context: int, graph: str | None = None) -> None:
        """`graph` picks a kind of graph, in place of the fastest."""
        self._graphs, self._bundle, self._model = graphs, graphs.bundle, graphs.model
        self.provider, a = graphs.provider.name, graphs.model.architecture
        self.graph = graph or cpu_graph(graphs.bundle, graphs.model)
        self.context, self.prompt_rows = context, _PASS_ROWS
        self._vocabulary, self._head_rows = a.vocabulary, graphs.head_rows
        self._windows = {layer.window for layer in a.layers}
        self._tree = PendingTree(0)
        kind = FusedPass if self.graph in (names.FUSED, names.PACKED) else PlainPass
        self._pass: Pass | None = kind(graphs.open(self.graph), HostCache(a, self.graph))

    @property
    def length(self) -> int:
        return self._tree.committed

    @property
    def kv_bytes(self) -> int:
        return self._pass.kv_bytes(self.length) if self._pass else 0

    def prepare_skipping(self) -> None:
        """The gated graph takes the place of the usual one, so the weights are loaded once."""
        if isinstance(self._running, GatedPass):
            return
        kind = names.gated(self.graph)
        if not isinstance(self._pass, FusedPass) or kind not in self._model.graphs:
            raise EdgespecError(
                f"{self._bundle.folder} has no ONNX graph that can skip layers: "
                "export it again, or use the native backend"
            )
        manifest, cache, self._pass = self._bundle.manifest, self._pass.cache, None
        adapted = manifest.early_exit.order if manifest.early_exit and manifest.adapters else ()
        try:
            self._pass = GatedPass(
                self._graphs.open(kind), cache, self._model.architecture, adapted
            )
        finally:
            self._pass = self._pass or FusedPass(self._graphs.open(self.graph), cache)

    def _forward(self, segment: Segment) -> Logits:
        tokens, parents, outputs = segment.tokens, segment.parents, segment.outputs
        running, steps = self._running, segment.steps
        if steps is not None and not isinstance(running, GatedPass):
            raise ValueError("skipping was not prepared")
        tree, first, silent = self._tree, len(self._tree), len(tokens) - outputs
        logits = np.empty((outputs, self._head_rows), np.float32)
        tree.extend(parents, self.context)
        try:
            for start, stop in _passes(len(tokens), self.prompt_rows, steps):
                rows = Rows(
                    tokens=np.array(tokens[start:stop], np.int64),
                    positions=np.array(tree.positions[first + start : first + stop], np.int64),
                    first_slot=tree.committed + first + start,
                    slot_positions=partial(tree.slot_positions, first + stop),
                    masks={w: tree.mask(first + start, first + stop, w) for w in self._windows},
                    parent_slots=[tree.committed + parent for parent in parents[start:stop]],
                    steps=None if steps is None else steps[start],
                )
                with providers.explained(f"{self.provider} failed to run {self._model.source}"):
                    running.run(rows, logits[max(start - silent, 0) : max(stop - silent, 0)])
        except BaseException:
            tree.shorten(first)
            raise
        return logits

    def commit(self, path: Sequence[int]) -> None:
        if not self._tree.is_chain(path):
            raise ValueError("the path is not a chain of pending nodes")
        self._running.keep(self.length, [self.length + node for node in path])
        self._tree = PendingTree(self.length + len(path))

    def truncate(self, length: int) -> int:
        self._tree = PendingTree(self._running.reachable(max(min(length, self.length), 0)))
        return self.length

    def close(self) -> None:
        self._pass = None
        self._tree = PendingTree(0)

    @property
    def _running(self) -> Pass:
        if self._pass is None:
            raise EdgespecError("the model is closed")
        return self._pass


def _passes(rows: int, most: int, steps: Steps | None) -> Iterator[tuple[int, int]]:
    """The rows of one pass must share their steps."""
    changes = [] if steps is None else (steps[1:] != steps[:-1]).any(axis=1).nonzero()[0] + 1
    for first, end in zip([0, *changes], [*changes, rows], strict=True):
        for start in range(first, end, most):
            yield start, min(start + most, int(end))
