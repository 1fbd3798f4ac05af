"""The backend that runs a bundle's ONNX graphs through ONNX Runtime."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from edgespec.bundle import graph_names as names
from edgespec.bundle.layout import head_name
from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError
from edgespec.runtime.backends import onnx_providers as providers
from edgespec.runtime.backends.contract import Backend, Logits
from edgespec.runtime.backends.onnx_graphs import cpu_graph
from edgespec.runtime.backends.onnx_passes import Cache, FusedPass, Pass, PlainPass, Rows
from edgespec.runtime.backends.onnx_tree import PendingTree

_PASS_ROWS = 256  # bounds the attention scores that one pass holds
_PROBE_ROWS = 40  # some providers go wrong only from 32 rows up
# Of the logits' spread. Float16 arithmetic costs a few thousandths; a wrong mask, several tenths.
_PROBE_TOLERANCE = 0.05


class OnnxBackend:
    """A `Backend`. A provider other than the CPU is first checked against the CPU.

    `graph` picks a kind of graph. Left out, providers other than the CPU take the plain one, since
    their fused attention is absent, float16 only, or wrong for a tree.
    """

    name = "onnx"

    def __init__(
        self,
        bundle: Bundle,
        model: StoredModel,
        *,
        threads: int,
        context: int,
        provider: str | None = None,
        graph: str | None = None,
    ) -> None:
        chosen = providers.find_provider(provider)
        on_cpu = chosen.name == providers.CPU.name
        self.graph = graph or (cpu_graph(model) if on_cpu else names.PLAIN)
        if self.graph not in model.graphs:
            raise EdgespecError(f"{bundle.folder} has no {self.graph} ONNX graph of {model.source}")
        self.context = context
        self.prompt_rows = chosen.fixed_rows or _PASS_ROWS
        self.provider = chosen.name
        self.placement: dict[str, int] = {}  # provider -> nodes; empty when all are on the CPU
        self._path = bundle.folder / model.graphs[self.graph]
        self._vocabulary = model.architecture.vocabulary
        self._head_rows = model.tensors[head_name(model.tensors)].shape[0]
        self._windows = {layer.window for layer in model.architecture.layers}
        self._tree = PendingTree(0)
        self._cache = Cache(model.architecture, self.graph)

        open_session = functools.partial(providers.open_session, self._path, chosen, threads)
        self._pass: Pass | None = (
            PlainPass(open_session, self._cache, chosen.fixed_rows)
            if self.graph == names.PLAIN
            else FusedPass(open_session(), self._cache)
        )
        if not on_cpu:
            self.placement = providers.node_placement(self._pass.session, chosen)
            reference = OnnxBackend(
                bundle, model, threads=threads, context=context, graph=self.graph
            )
            with contextlib.closing(reference):
                check_agreement(self, reference, self._vocabulary, chosen.name)

    @property
    def length(self) -> int:
        return self._tree.committed

    @property
    def kv_bytes(self) -> int:
        return self.length * self._cache.slot_bytes

    def forward(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        if self._pass is None:
            raise EdgespecError("the model is closed")
        if len(tokens) != len(parents) or not 0 <= outputs <= len(tokens):
            raise ValueError("each token needs a parent, and outputs cannot outnumber tokens")
        if not all(0 <= token < self._vocabulary for token in tokens):
            raise EdgespecError(f"token ids must be from 0 to {self._vocabulary - 1}")
        tree, first = self._tree, len(self._tree)
        logits = np.empty((outputs, self._head_rows), np.float32)
        tree.extend(parents, self.context)
        first_output = len(tree) - outputs
        try:
            for start in range(first, len(tree), self.prompt_rows):
                stop = min(start + self.prompt_rows, len(tree))
                rows = Rows(
                    tokens=np.array(tokens[start - first : stop - first], np.int64),
                    positions=np.array(tree.positions[start:stop], np.int64),
                    first_slot=tree.committed + start,
                    masks={names.mask(w): tree.mask(start, stop, w) for w in self._windows},
                )
                wanted = slice(max(start - first_output, 0), max(stop - first_output, 0))
                with providers.explained(f"{self.provider} failed to run {self._path}"):
                    self._pass.run(rows, logits[wanted])
        except BaseException:
            tree.shorten(first)
            raise
        return logits

    def commit(self, path: Sequence[int]) -> None:
        if not self._tree.is_chain(path):
            raise ValueError("the path is not a chain of pending nodes")
        self._cache.gather(self.length, [self.length + node for node in path])
        self._tree = PendingTree(self.length + len(path))

    def truncate(self, length: int) -> int:
        # Windowed layers keep every entry too, so any length can be reached.
        self._tree = PendingTree(max(min(length, self.length), 0))
        return self.length

    def end_prompt(self) -> None:
        pass

    def close(self) -> None:
        self._pass = None
        self._tree = PendingTree(0)
        self._cache.release()


def check_agreement(backend: Backend, reference: Backend, vocabulary: int, name: str) -> None:
    """Refuse a backend whose logits differ from the reference's on a prompt, a tree or a token."""
    actual, expected = _probe(backend, vocabulary), _probe(reference, vocabulary)
    error, spread = (actual - expected).std(axis=1), expected.std(axis=1)
    if not (error <= _PROBE_TOLERANCE * spread).all():
        raise EdgespecError(
            f"{name} gives wrong logits for this model: they differ from the CPU's by "
            f"{error.max():.3g}, where their spread is {spread.mean():.3g}"
        )


def _probe(backend: Backend, vocabulary: int) -> Logits:
    tokens = [(7919 * index + 13) % vocabulary for index in range(_PROBE_ROWS)]
    prompt = min(_PROBE_ROWS, backend.context - 3)
    logits = [backend.forward(tokens[:1], [-1], 1)]
    backend.commit([])
    if prompt > 0:
        logits.append(backend.forward(tokens[:prompt], range(-1, prompt - 1), prompt))
        backend.commit(range(prompt))
        logits.append(backend.forward(tokens[:5], [-1, -1, 0, 1, 3], 5))
        backend.commit([1, 3])
        logits.append(backend.forward(tokens[:1], [-1], 1))
    backend.truncate(0)
    return np.concatenate(logits)
