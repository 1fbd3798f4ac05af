"""Joins export to the runtime: any kind of source in, a model out."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ParamSpec

from edgespec.backends.choice import BACKENDS, Hardware
from edgespec.backends.native.extension import chosen_kernels
from edgespec.bundle.kinds import Name, gguf_path, kind_of
from edgespec.bundle.layout import KV_MODES
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.reading import open_bundle, verified
from edgespec.device import MAX_THREADS
from edgespec.errors import UsageError
from edgespec.export.cached import CachedExport
from edgespec.gguf.keys import TARGET_NAME
from edgespec.gguf.llama_library import library
from edgespec.gguf.source import GgufFile
from edgespec.names import locate
from edgespec.options import REQUIRED, check_options, one_of, option, whole
from edgespec.progress import Progress, on_terminal, silent
from edgespec.runtime.model import Model
from edgespec.sources import Bundled, Source

P = ParamSpec("P")

_log = logging.getLogger("edgespec")


def _check_provider(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a name, such as 'cpu' or 'cuda'")


@dataclass(frozen=True)
class Loading:
    """Open a stored model. What the backend cannot run as it is, is exported into the cache."""

    source: Name = option(
        REQUIRED,
        "A bundle, a checkpoint folder, a GGUF file, optimum's export, "
        "owner/repo[@revision][:TAG] on the Hugging Face hub, or ollama:NAME.",
        metavar="MODEL",
    )
    draft: Name | None = option(
        None, "A small model with the same tokens. By default, the bundle's.", metavar="MODEL"
    )
    backend: str = option("auto", "auto, native, onnx or gguf.", one_of(BACKENDS))
    provider: str | None = option(
        None, "An ONNX Runtime provider, such as cuda, or gpu for a GGUF file.", _check_provider
    )
    threads: int | None = option(None, "By default, one a performance core.", whole(1, MAX_THREADS))
    context: int | None = option(
        None, "The most tokens in prompt and answer. By default, the model's.", whole(1)
    )
    kv: str | None = option(
        None,
        "The KV cache: auto, f16, int8, int4 or zipcache. By default, the bundle's.",
        one_of(KV_MODES),
    )
    draft_provider: str | None = option(None, "By default, the target's provider.", _check_provider)

    def __post_init__(self) -> None:
        check_options(self)

    def open(self, progress: Progress = silent) -> Model:
        source, draft = locate(self.source, progress), self.draft and locate(self.draft, progress)
        return replace(self, source=source, draft=draft)._open(progress)

    def _open(self, progress: Progress) -> Model:
        hardware, draft = Hardware(self.backend, self.provider, self.threads), None
        is_checkpoint = self.draft is not None and kind_of(self.draft) == "checkpoint"
        if self.draft is not None and is_checkpoint and kind_of(self.source) == "checkpoint":
            target = _exported([self.source, self.draft], hardware, progress)
        else:
            target = find_source(self.source, hardware, progress)
            if self.draft is not None:
                draft = find_source(self.draft, hardware if is_checkpoint else Hardware(), progress)
        bundles = [each.bundle for each in (target, draft) if isinstance(each, Bundled)]
        model = Model(
            target,
            hardware,
            draft=draft,
            draft_hardware=self._draft_hardware(hardware, not draft or draft.kind == target.kind),
            context=self.context,
            kv=self.kv,
            files=[file for bundle in bundles for file in bundle.held.values()],
        )
        if self.draft is not None and not model.target.batch_invariant:
            _log.warning(
                "on %s the draft is used only with speculate=draft, as it can change tokens there",
                model.backend,
            )
        return model

    def _draft_hardware(self, targets: Hardware, same_kind: bool) -> Hardware:
        """Beside a target on ONNX Runtime's CPU provider, "cpu" means that too."""
        if same_kind and self.draft_provider in (None, self.provider or "cpu"):
            return targets
        return Hardware("auto", self.draft_provider, self.threads)


def _opening(options: Callable[P, Loading]) -> Callable[P, Model]:
    def load(*arguments: P.args, **keywords: P.kwargs) -> Model:
        with on_terminal() as progress:
            return options(*arguments, **keywords).open(progress)

    load.__doc__, load.__qualname__ = options.__doc__, "load"
    load.__signature__ = inspect.signature(options).replace(return_annotation=Model)  # type: ignore[attr-defined]
    return load


load = _opening(Loading)


def find_source(name: Name, hardware: Hardware, progress: Progress = silent) -> Source:
    name = locate(name, progress)
    kind, path = kind_of(name), gguf_path(name)
    backend = hardware.choose(kind, name).backend
    if kind == "bundle":
        return Bundled(verified(find_bundle(name)))
    if path and backend == "gguf":
        return GgufFile(path)
    if kind == "optimum":
        from edgespec.export.hf.optimum import read_optimum_folder

        return read_optimum_folder(Path(name).expanduser())
    return _exported([path or name], hardware, progress)


def find_bundle(name: Name, progress: Progress = silent) -> Bundle:
    if kind_of(name := locate(name, progress)) == "bundle":
        return open_bundle(Path(name).expanduser())
    return CachedExport([name], progress).bundle()


def _exported(names: list[Name], hardware: Hardware, progress: Progress) -> Source:
    """The backend's engine is looked for first, or nothing could run the export."""
    backend, cached = hardware.choose("checkpoint").backend, CachedExport(names, progress)
    if backend == "gguf":
        library()
        return cached.gguf(lambda folder: GgufFile(folder / TARGET_NAME))
    if backend == "native":
        chosen_kernels()
    return Bundled(cached.bundle())
