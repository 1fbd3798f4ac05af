"""Joins export to the runtime: any kind of source in, a model out."""

import contextlib
import os
import shutil
from pathlib import Path

from edgespec.bundle.cache_modes import KV_MODES
from edgespec.bundle.manifest import MANIFEST_NAME, VERSION, Bundle
from edgespec.bundle.reading import open_bundle
from edgespec.cache import cache_folder, entry_name
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.progress import Progress, silent
from edgespec.runtime.backends.opening import Hardware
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
    """Open a bundle. A checkpoint folder or Hugging Face id is first exported into the cache."""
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
        check_choice("kv", kv, KV_MODES)
    if context is not None:
        check_integer("context", context, 1)
    if draft is not None and not is_bundle(source) and not is_bundle(draft):
        bundle, other_draft = _cached_export(source, draft, progress), None
    else:
        bundle = find_bundle(source, progress)
        other_draft = None if draft is None else find_bundle(draft, progress)
    return open_parts(bundle, hardware, other_draft=other_draft, context=context, kv=kv)


def find_bundle(source: Source, progress: Progress = silent) -> Bundle:
    if is_bundle(source):
        return open_bundle(Path(source).expanduser())
    return _cached_export(source, None, progress)


def is_bundle(source: Source) -> bool:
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
    folder = cache_folder() / "bundles" / entry_name(names, VERSION)
    with contextlib.suppress(EdgespecError):  # absent or damaged: export it again
        return open_bundle(folder)
    try:
        from edgespec.export.pipeline import export_bundle
        from edgespec.export.recipe import Recipe
        from edgespec.export.resuming import exclusive

        with exclusive(folder.name):
            with contextlib.suppress(EdgespecError):  # another first run has just finished
                return open_bundle(folder)
            shutil.rmtree(folder, ignore_errors=True)
            recipe = Recipe(names[0], names[1] if draft is not None else None)
            return export_bundle(recipe, folder, progress=progress)
    except ImportError as error:
        raise EdgespecError(
            f"{names[0]} is not a bundle, and exporting it needs the package {error.name}"
        ) from error
    except OSError as error:
        raise EdgespecError(f"cannot use the cache, which EDGESPEC_CACHE moves: {error}") from error
