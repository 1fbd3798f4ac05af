"""The one place where a backend is chosen, and where a source is opened on it."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

from edgespec.backends.contract import Backend
from edgespec.backends.native.extension import chosen_kernels, why_not_native
from edgespec.backends.onnx.graphs import PACKING_SINCE, Graphs
from edgespec.backends.onnx.providers import CPU, find_provider
from edgespec.bundle.architecture import Architecture
from edgespec.bundle.graph_names import PACKED
from edgespec.bundle.kinds import Kind
from edgespec.bundle.layout import with_cache
from edgespec.bundle.manifest import StoredModel
from edgespec.bundle.reading import Tensors
from edgespec.device import default_threads, starting_on_performance_cpus
from edgespec.errors import EdgespecError, UsageError
from edgespec.progress import Progress, by_bytes, silent
from edgespec.sources import Bundled, OptimumFolder, Source

if TYPE_CHECKING:
    from edgespec._native import Pool
    from edgespec.backends.native.backend import NativeBackend
    from edgespec.gguf.source import GgufFile

BACKENDS = ("auto", "native", "onnx", "gguf")
_ENGINES = {"onnx": "ONNX Runtime", "gguf": "llama.cpp"}

_log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    is_slower: bool = False  # than what this kind of source usually gets


def check_has_graphs(name: str, model: Architecture | StoredModel) -> None:
    if reason := model.why_no_graph():
        raise UsageError(
            f"{name} has no ONNX graph, since {reason}: run it on the native backend, or with "
            "--backend gguf, which also has --provider gpu"
        )


class Hardware:
    """What the user asked to run on. A target and its draft may share it, and so its threads."""

    def __init__(
        self,
        backend: str = "auto",
        provider: str | None = None,
        threads: int | None = None,
        progress: Progress = silent,
        step_rows: int | None = None,
    ) -> None:
        """`progress` hears of the loading of weights."""
        self._progress, self.step_rows = progress, step_rows
        if backend == "native" and provider not in (None, "cpu"):
            raise UsageError(f"the native backend runs on the CPU, not on {provider!r}")
        self.backend, self.provider, self.threads = backend, provider, threads or default_threads()
        self._warned_of: set[str] = set()

    def choose(self, kind: Kind, name: object = "", unfit: str | None = None) -> Choice:
        """`unfit` says why the native backend cannot run a GGUF file."""
        if kind == "optimum" and self.backend not in ("auto", "onnx"):
            raise UsageError(f"{name} holds optimum's graph, which only the onnx backend runs")
        if kind == "bundle" and self.backend == "gguf":
            raise UsageError(f"{name} is a bundle: for the gguf backend, export with --format gguf")
        if self.backend != "auto":
            return Choice(self.backend, "it was asked for")
        if kind == "optimum":
            return Choice("onnx", "it runs the file as it is")
        if kind == "gguf" and self.provider not in (None, "cpu"):
            return Choice("gguf", f"it has the provider {self.provider}")
        if kind == "gguf" and (reason := unfit or why_not_native()):
            return Choice("gguf", reason, is_slower=True)
        if self.provider not in (None, "cpu"):
            return Choice("onnx", f"it has the provider {self.provider}")
        if reason := why_not_native():
            return Choice("onnx", reason, is_slower=True)
        return Choice("native", "it is the fastest on a CPU")

    def choose_for(self, source: Source) -> Choice:
        unfit = cast("GgufFile", source).why_not_native if source.kind == "gguf" else None
        return self.choose(source.kind, source.location, unfit)

    def open(
        self,
        source: Source,
        context: int | None = None,
        kv: str | None = None,
        prefill_provider: str | None = None,
    ) -> Backend:
        choice = self.choose_for(source)
        context = min(context or source.facts.context, source.facts.context)
        _log.info("%s runs on %s, because %s", source.facts.source, choice.backend, choice.reason)
        if choice.is_slower and choice.reason not in self._warned_of:
            self._warned_of.add(choice.reason)
            engine = _ENGINES[choice.backend]
            _log.warning("running on %s, which is slower, because %s", engine, choice.reason)
        if prefill_provider:
            return self._open_handover(source, context, kv, prefill_provider)
        if choice.backend == "native" and (tensors := source.tensors):
            model = with_cache(tensors.description, kv) if kv else tensors.description
            return self.open_native(dataclasses.replace(tensors, description=model), context)
        self._progress(stage := f"Loading {source.facts.source}", 0)
        backend = self._open_other(source, context, kv)
        self._progress(stage, 1)
        return backend

    def _open_other(self, source: Source, context: int, kv: str | None) -> Backend:
        if isinstance(source, Bundled):
            model = with_cache(source.model, kv) if kv else source.model
            return self._open_onnx(Bundled(source.bundle, model), context, kv)
        if isinstance(source, OptimumFolder):
            from edgespec.backends.onnx.optimum import open_optimum

            return open_optimum(source, self.provider, self.threads, context, kv)
        from edgespec.backends.llamacpp.opening import open_gguf

        return open_gguf(cast("GgufFile", source), self.provider, self.threads, context, kv)

    def open_native(
        self, tensors: Tensors, context: int, target: Backend | None = None
    ) -> NativeBackend:
        """`target` is that of a draft head."""
        kernels = chosen_kernels()
        from edgespec.backends.native.backend import NativeBackend

        lender = cast("NativeBackend | None", target)
        told = by_bytes(self._progress, f"Loading {tensors.description.source}")
        return NativeBackend(
            tensors, pool=self._pool, kernels=kernels, context=context, target=lender, progress=told
        )

    def _open_handover(self, source: Source, context: int, kv: str | None, name: str) -> Backend:
        if not isinstance(source, Bundled) or self.choose_for(source).backend != "native":
            raise UsageError("prefill_provider needs a bundle or checkpoint, on the native backend")
        check_has_graphs(source.model.source, source.model)
        model = with_cache(source.model, kv) if kv else source.model
        if model.zipcache:
            raise UsageError("zipcache weighs the prompt's attention, so it needs its own prefill")
        from edgespec.backends.handover import Handover
        from edgespec.backends.onnx.opening import open_padded

        graphs = Graphs(source.bundle, source.model, self.threads, find_provider(name))
        prefiller = open_padded(graphs, context, only_prefill=True)[0]
        backend = Handover(
            dataclasses.replace(source.tensors, description=model),
            pool=self._pool,
            kernels=chosen_kernels(),
            context=context,
            progress=by_bytes(self._progress, f"Loading {model.source}"),
        )
        backend.prefill_on(prefiller)
        return backend

    def _open_onnx(self, source: Bundled, context: int, kv: str | None) -> Backend:
        from edgespec.backends.onnx.backend import OnnxBackend
        from edgespec.backends.onnx.opening import open_padded
        from edgespec.backends.onnx.padded import PaddedBackend

        check_has_graphs(source.model.source, source.model)
        if kv in ("int4", "zipcache"):
            raise UsageError(f"kv={kv} needs the native backend; onnx takes auto, int8 or f16")
        provider = find_provider(self.provider)
        graphs = Graphs(source.bundle, source.model, self.threads, provider)
        if provider.name == CPU.name and (self.step_rows or 1) == 1:
            backend: OnnxBackend | PaddedBackend = OnnxBackend(graphs, context)
        else:
            backend = open_padded(graphs, context, self.step_rows)[0]
        if kv == "int8" and backend.graph != PACKED:
            raise UsageError(
                "on onnx, kv=int8 needs a bundle exported with int4 weights or --kv int8 (by this "
                "release, if the model has key biases), and the CPU provider of ONNX Runtime "
                "{}.{} or later".format(*PACKING_SINCE)
            )
        return backend

    @cached_property
    def _pool(self) -> Pool:
        from edgespec._native import Pool

        try:
            with starting_on_performance_cpus(self.threads):
                return Pool(self.threads)
        except RuntimeError as error:
            raise EdgespecError(f"cannot start {self.threads} threads: {error}") from error
