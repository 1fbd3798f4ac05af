"""Joins export to the runtime: any kind of source in, a model out."""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

from edgespec.bundle.manifest import MANIFEST_NAME, VERSION, Bundle
from edgespec.bundle.reading import open_bundle
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.progress import Progress, silent
from edgespec.runtime.backends.opening import KV_BITS, Hardware
from edgespec.runtime.model import Model
from edgespec.runtime.parts import Parts, open_parts
from edgespec.runtime.settings import check_choice, check_integer

Source = str | os.PathLike[str]


def load(
    source: Source,
    draft: Source | None = None,
    backend: str = "auto",
    provider: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    kv: str | None = None,
) -> Model:
    """Open a bundle, or export a checkpoint folder or Hugging Face id into the cache and open it."""
    return Model(load_parts(source, draft, Hardware(backend, provider, threads), context, kv))


def load_parts(
    source: Source,
    draft: Source | None,
    hardware: Hardware,
    context: int | None = None,
    kv: str | None = None,
    progress: Progress = silent,
) -> Parts:
    if kv is not None:
        check_choice("kv", kv, ("auto", *KV_BITS))
    if context is not None:
        check_integer("context", context, 1)
    if draft is not None and not _is_bundle(source) and not _is_bundle(draft):
        bundle, other_draft = _cached_export(source, draft, progress), None
    else:
        bundle = find_bundle(source, progress)
        other_draft = None if draft is None else find_bundle(draft, progress)
    return open_parts(bundle, hardware, other_draft=other_draft, context=context, kv=kv)


def find_bundle(source: Source, progress: Progress = silent) -> Bundle:
    if _is_bundle(source):
        return open_bundle(Path(source).expanduser())
    return _cached_export(source, None, progress)


def cache_folder() -> Path:
    if chosen := os.environ.get("EDGESPEC_CACHE"):
        return Path(chosen).expanduser()
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or usual) / "edgespec"


def _is_bundle(source: Source) -> bool:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is a folder or a Hugging Face id, not {source!r}")
    try:
        folder = Path(source).expanduser()
        # A bundle that has lost its manifest should be reported as that.
        return (folder / MANIFEST_NAME).exists() or (folder / "target.data").exists()
    except (OSError, RuntimeError):
        return False


def _cached_export(source: Source, draft: Source | None, progress: Progress) -> Bundle:
    names = [os.fspath(name) for name in (source, draft) if name is not None]
    key = hashlib.sha256(repr((VERSION, [_identity(name) for name in names])).encode()).hexdigest()
    label = re.sub(r"[^\w.-]+", "-", Path(names[0]).name, flags=re.ASCII)[:60]
    folder = cache_folder() / "bundles" / f"{label}-{key[:16]}"
    with contextlib.suppress(EdgespecError):  # absent or damaged: export it again
        return open_bundle(folder)
    try:
        from edgespec.export.pipeline import Recipe, export_bundle

        recipe = Recipe(names[0], names[1] if draft is not None else None)
        return export_bundle(recipe, folder, force=folder.exists(), progress=progress)
    except ImportError as error:
        raise EdgespecError(
            f"{names[0]} is not a bundle, and exporting it needs the package {error.name}"
        ) from error
    except EdgespecError:
        with contextlib.suppress(EdgespecError):  # another first run may have finished meanwhile
            return open_bundle(folder)
        raise


def _identity(name: str) -> object:
    """A folder is known by its files too, so that a changed checkpoint is exported again."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        folder = Path(name).expanduser().resolve()
        files = sorted((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
        return str(folder), [(file, status.st_size, status.st_mtime_ns) for file, status in files]
    return name
