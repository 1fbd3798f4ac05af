"""Exports that `load` makes on first use, and keeps in the cache."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from edgespec.backends.choice import check_has_graphs
from edgespec.bundle.kinds import Name, gguf_path, hub_id
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.reading import open_bundle, verified
from edgespec.bundle.writing import staged_folder
from edgespec.cache import (
    Shelf,
    blaming_the_cache,
    cache_folder,
    entry_name,
    shelf,
    short_hash,
)
from edgespec.errors import EdgespecError
from edgespec.export.hf.lora import Adapter
from edgespec.export.recipe import EXPORTER_VERSION, Recipe
from edgespec.gguf.header import states_of_parts
from edgespec.names.origins import record_origin
from edgespec.progress import Progress

if TYPE_CHECKING:
    from edgespec.export.hf.checkpoint import Checkpoint

Opened = TypeVar("Opened")

_log = logging.getLogger("edgespec")


class CachedExport:
    """Of a target, or a target and its draft. A changed source is exported again."""

    def __init__(
        self,
        sources: Sequence[Name],
        progress: Progress,
        effort: str = "quick",
        portable: bool = True,
        adapter: Adapter | None = None,
        starting: Callable[[Name, str], None] | None = None,
    ) -> None:
        """With no calibration, one that is not `portable` serves the native backend alone.

        `starting` is given the name and the effort before any export, which it may refuse.
        """
        self._starting = starting
        self._sources, self._progress, self._effort = sources, progress, effort
        self._portable, self._adapter = portable or effort != "none", adapter
        self._checkpoints: list[Checkpoint] = []
        self.needs_graphs = False  # so that a model with none is refused before the long work

    def bundle(self) -> Bundle:
        return self._entry("bundles", _open_bundle, self._fill_bundle)

    def existing_bundle(self) -> Bundle | None:
        return self._existing("bundles", _open_bundle)

    def gguf(self, open_: Callable[[Path], Opened]) -> Opened:
        return self._entry("gguf", open_, self._fill_gguf)

    @property
    def _models(self) -> "tuple[Checkpoint, Checkpoint | None]":
        return self._checkpoints[0], next(iter(self._checkpoints[1:]), None)

    @property
    def _prefix(self) -> str:
        places = [hub_id(source) or str(_local(source)) for source in self._sources]
        places += [str(_local(self._adapter.folder))] if self._adapter else []
        return entry_name(places[0], places[1:], EXPORTER_VERSION, self._effort, self._portable)

    def _name(self, versions: Iterable[str]) -> str:
        adapter = [short_hash(self._adapter.digest)] if self._adapter else []
        return "-".join([self._prefix, *versions, *adapter])

    def _existing(self, name: Shelf, open_: Callable[[Path], Opened]) -> Opened | None:
        pattern = self._name(map(_version, self._sources))
        for folder in (cache_folder() / name).glob(pattern):
            with contextlib.suppress(EdgespecError):  # damaged: export it again
                return open_(folder)
        return None

    def _entry(
        self, name: Shelf, open_: Callable[[Path], Opened], fill: Callable[[Path], None]
    ) -> Opened:
        if not self._checkpoints and (found := self._existing(name, open_)):
            return found
        if self._starting:
            self._starting(self._sources[0], self._effort)
        prefix = self._prefix
        try:
            from edgespec.export.pipeline import open_source
            from edgespec.export.resuming import exclusive

            adapters = [self._adapter, None]
            self._checkpoints = self._checkpoints or [
                open_source(*each, self._progress)
                for each in zip(self._sources, adapters, strict=False)
            ]
            versions = map(_version, self._sources, self._checkpoints)
            folder = shelf(name) / self._name(versions)
            with exclusive(f"{name}-{prefix}"), blaming_the_cache():
                with contextlib.suppress(EdgespecError):  # another first run has just finished
                    return open_(folder)
                shutil.rmtree(folder, ignore_errors=True)
                record_origin(folder, self._sources)
                with staged_folder(folder, force=False) as staged:
                    fill(staged)
                for older in set(folder.parent.glob(f"{prefix}-*")) - {folder}:
                    shutil.rmtree(older, ignore_errors=True)
                return open_(folder)
        except ImportError as error:
            raise EdgespecError(
                f"{self._sources[0]} is not a bundle, "
                f"and exporting it needs the package {error.name}"
            ) from error

    def _fill_bundle(self, folder: Path) -> None:
        from edgespec.export.pipeline import Export
        from edgespec.export.uncalibrated import write_uncalibrated

        target, draft = self._models
        for model in self._checkpoints if self.needs_graphs else ():
            check_has_graphs(model.name, model.architecture)
        recipe = Recipe(target.name, draft.name if draft else None, effort=self._effort)
        if not self._portable:
            write_uncalibrated(recipe, target, draft, folder, self._progress, portable=False)
            return
        export = Export(recipe, target, draft, self._progress)
        if draft and self._effort != "none":
            alone = CachedExport(
                self._sources[:1], self._progress, self._effort, adapter=self._adapter
            )
            alone._checkpoints = [target]
            export.extend(alone.bundle(), folder)
        elif note := export.fill(folder, keeps_answers=True).manifest.settings.get("conversion"):
            _log.warning("%s: %s", self._sources[0], note)

    def _fill_gguf(self, folder: Path) -> None:
        from edgespec.gguf.convert.model import check_writable, write_gguf_folder

        for checkpoint in self._checkpoints:
            check_writable(checkpoint)
        write_gguf_folder(self.bundle(), *self._models, None, folder, self._progress)


def _open_bundle(folder: Path) -> Bundle:
    return verified(open_bundle(folder))


def _local(source: Name) -> Path:
    try:
        return (gguf_path(source) or Path(source)).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise EdgespecError(f"cannot open {source!s:.200}: {error}") from error


def _version(source: Name, opened: "Checkpoint | None" = None) -> str:
    """A hash of the source's revision or files. With no network, a pattern for any revision."""
    if not hub_id(source):
        with contextlib.suppress(OSError):  # opening it will say what is wrong
            return short_hash(states_of_parts(gguf_path(source) or _local(source)))
        return "absent"
    from edgespec.export.hf.hub import latest_revision

    revision = opened.folder.name if opened else latest_revision(source)  # as its cache names it
    return short_hash(revision) if revision else "*"
