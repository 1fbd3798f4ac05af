"""Joins export to the runtime: any kind of source in, a model out."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.bundle.kinds import Name, gguf_path, is_bundle, is_checkpoint, is_optimum_folder
from edgespec.bundle.layout import KV_MODES
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.reading import open_bundle
from edgespec.errors import UsageError
from edgespec.export.cached import CachedExport
from edgespec.gguf.keys import TARGET_NAME
from edgespec.options import check_choice, check_integer
from edgespec.progress import Progress, on_terminal, silent
from edgespec.runtime.model import Model
from edgespec.runtime.parts import Parts, open_parts
from edgespec.sources import Bundled, Source

_log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Loading:
    """The arguments of `load`."""

    source: Name
    draft: Name | None = None
    backend: str = "auto"
    provider: str | None = None
    threads: int | None = None
    context: int | None = None
    kv: str | None = None
    draft_provider: str | None = None


def load(
    source: Name,
    draft: Name | None = None,
    backend: str = "auto",
    provider: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    kv: str | None = None,
    draft_provider: str | None = None,
) -> Model:
    """Open a stored model. What the backend cannot run as it is, is exported into the cache."""
    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    with on_terminal() as progress:
        return Model(load_parts(loading, progress))


def load_parts(loading: Loading, progress: Progress = silent) -> Parts:
    source, draft, backend = loading.source, loading.draft, loading.backend
    hardware = draft_hardware = Hardware(backend, loading.provider, loading.threads)
    if loading.draft_provider is not None:
        # Beside a target on ONNX Runtime's CPU provider, "cpu" means that too.
        same = loading.draft_provider == (loading.provider or "cpu")
        draft_hardware = Hardware(
            backend if same else "auto", loading.draft_provider, loading.threads
        )
    if loading.kv is not None:
        check_choice("kv", loading.kv, KV_MODES)
    if loading.context is not None:
        check_integer("context", loading.context, 1)
    other_draft = None
    if draft is not None and is_checkpoint(source) and is_checkpoint(draft):
        target = _exported(source, draft, backend, progress)
    else:
        target = find_source(source, backend, progress)
        if draft is not None:
            other_draft = find_source(draft, backend if is_checkpoint(draft) else "auto", progress)
    if other_draft and type(other_draft) is not type(target) and loading.draft_provider is None:
        draft_hardware = Hardware(threads=loading.threads)  # the target's may not suit its format
    parts = open_parts(
        target,
        hardware,
        other_draft=other_draft,
        draft_hardware=draft_hardware,
        context=loading.context,
        kv=loading.kv,
    )
    if draft is not None and not parts.target.backend.batch_invariant:
        _log.warning(
            "on %s the draft is used only with speculate=draft, since it can change tokens there",
            parts.target.backend.name,
        )
    bundles = [each.bundle for each in (target, other_draft) if isinstance(each, Bundled)]
    return replace(parts, files=[file for bundle in bundles for file in bundle.held.values()])


def find_source(source: Name, backend: str = "auto", progress: Progress = silent) -> Source:
    if is_bundle(source):
        return Bundled(open_bundle(Path(source).expanduser()))
    if (path := gguf_path(source)) and backend in ("auto", "gguf"):
        return _gguf_file(path)
    if is_optimum_folder(source):
        from edgespec.export.hf.optimum import read_optimum_folder

        if backend not in ("auto", "onnx"):
            raise UsageError(f"{source} holds optimum's graph, which only the onnx backend runs")
        return read_optimum_folder(Path(source).expanduser())
    return _exported(path or source, None, backend, progress)


def find_bundle(source: Name, progress: Progress = silent) -> Bundle:
    if is_bundle(source):
        return open_bundle(Path(source).expanduser())
    return CachedExport([source], progress).bundle()


def _gguf_file(path: Path) -> Source:
    from edgespec.gguf.source import GgufFile

    return GgufFile(path)


def _exported(source: Name, draft: Name | None, backend: str, progress: Progress) -> Source:
    cached = CachedExport([source] if draft is None else [source, draft], progress)
    if backend != "gguf":
        return Bundled(cached.bundle())
    from edgespec.gguf.llama_library import library

    library()  # before an export that nothing could run
    return cached.gguf(lambda folder: _gguf_file(folder / TARGET_NAME))
