"""The backend that runs a bundle's ONNX graphs through ONNX Runtime."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from edgespec.backends.contract import Logits, Segment, SingleSequence, Steps
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.agreement import check_agreement, check_once
from edgespec.backends.onnx.copies import private_copy
from edgespec.backends.onnx.gated import GatedPass
from edgespec.backends.onnx.graphs import choose_graph, fixed_shapes
from edgespec.backends.onnx.passes import FusedPass, HostCache, Pass, PlainPass, Rows
from edgespec.backends.onnx.resident import ResidentPass
from edgespec.backends.pending import PendingTree
from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError

_PASS_ROWS = 256  # bounds the attention scores that one pass holds


class OnnxBackend(SingleSequence):
    """A provider other than the CPU is first checked against the CPU."""

    name = "onnx"
    trees = True

    def __init__(
        self,
        bundle: Bundle,
        model: StoredModel,
        *,
        threads: int,
        context: int,
        provider: str | None = None,
        graph: str | None = None,
        checked: bool = True,
    ) -> None:
        """`graph` picks a kind of graph, in place of the one that suits the provider."""
        self._bundle, self._model, self._threads = bundle, model, threads
        self._provider = chosen = providers.find_provider(provider)
        self.provider, self.graph = chosen.name, graph or choose_graph(bundle, model, chosen)
        self.context, self._capacity = context, 0
        self.row_counts: tuple[int, ...] = (chosen.fixed_rows,) if chosen.fixed_rows else ()
        if self.graph == names.FIXED:
            self.row_counts, self._capacity = fixed_shapes(model)
            self.context = min(context, self._capacity - names.FIXED_SPARE_SLOTS)
        self.prompt_rows = self.row_counts[-1] if self.row_counts else _PASS_ROWS
        self._vocabulary = model.architecture.vocabulary
        self._head_rows = model.tensors[head_name(model.tensors)].shape[0]
        self._windows = {layer.window for layer in model.architecture.layers}
        self._tree = PendingTree(0)
        self._pass: Pass | None = self._open_pass()
        self.placement: dict[str, int] = {}  # provider -> nodes; empty when all are on the CPU
        if chosen.name != providers.CPU.name:
            self.placement = providers.node_placement(self._pass.session, chosen)
            if checked:
                self._check_on_first_use()

    @property
    def length(self) -> int:
        return self._tree.committed

    @property
    def kv_bytes(self) -> int:
        return self._pass.kv_bytes(self.length) if self._pass else 0

    def compare_with_cpu(self) -> float:
        """Empties the cache. Returns the logits' error as a share of their spread, or refuses."""
        reference = OnnxBackend(
            self._bundle,
            self._model,
            threads=self._threads,
            context=self.context,
            graph=names.PLAIN,
        )
        with contextlib.closing(reference):
            return check_agreement(self, reference, self._vocabulary, self.provider)

    def prepare_skipping(self) -> None:
        """The gated graph takes the place of the usual one, so the weights are loaded once."""
        if isinstance(self._running, GatedPass):
            return
        if self.provider != providers.CPU.name:
            raise EdgespecError(
                f"{self.provider} cannot skip layers: use the native backend, or the cpu provider"
            )
        kind = names.gated(self.graph)
        if not isinstance(self._pass, FusedPass) or kind not in self._model.graphs:
            raise EdgespecError(
                f"{self._bundle.folder} has no ONNX graph that can skip layers: "
                "export it again, or use the native backend"
            )
        manifest, cache, self._pass = self._bundle.manifest, self._pass.cache, None
        adapted = manifest.early_exit.order if manifest.early_exit and manifest.adapters else ()
        try:
            self._pass = GatedPass(self._session(kind), cache, self._model.architecture, adapted)
        finally:
            self._pass = self._pass or FusedPass(self._session(self.graph), cache)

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

    def _open_pass(self) -> Pass:
        architecture = self._model.architecture
        if self.graph == names.RESIDENT:
            device = self._provider.device or "cpu"
            return ResidentPass(self._session(self.graph), architecture, device)
        cache = HostCache(architecture, self.graph)
        if self.graph in (names.FUSED, names.PACKED):
            return FusedPass(self._session(self.graph), cache)

        def open_session(rows: int, capacity: int) -> Any:
            if self.graph == names.FIXED:
                return self._session(names.fixed(rows, capacity))
            return self._session(self.graph, names.fixed_sizes(rows, capacity) if rows else None)

        return PlainPass(open_session, cache, self.row_counts, self._capacity)

    def _session(self, kind: str, sizes: dict[str, int] | None = None) -> Any:
        folder, model = self._bundle.folder, self._model
        if kind not in model.graphs:
            raise EdgespecError(f"{folder} has no {kind} ONNX graph of {model.source}")
        if held := self._bundle.held:
            adapters = self._bundle.manifest.adapters_of(model)
            used = [
                model.weights,
                *model.graphs.values(),
                *([adapters.weights] if adapters else []),
            ]
            folder = private_copy({name: held[name] for name in used})
        path = folder / model.graphs[kind]
        return providers.open_session(path, self._provider, self._threads, sizes)

    def _check_on_first_use(self) -> None:
        model, files = self._model, self._bundle.manifest.files
        records = [files[name] for name in (model.weights, *model.graphs.values())]
        setting = (self.graph, self.context, providers.identity(self._provider))
        check_once(model.source, (records, setting), self.placement, self.compare_with_cpu)


def _passes(rows: int, most: int, steps: Steps | None) -> Iterator[tuple[int, int]]:
    """The rows of one pass must share their steps."""
    changes = [] if steps is None else (steps[1:] != steps[:-1]).any(axis=1).nonzero()[0] + 1
    for first, end in zip([0, *changes], [*changes, rows], strict=True):
        for start in range(first, end, most):
            yield start, min(start + most, int(end))
