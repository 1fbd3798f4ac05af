"""From a model's name to a source that the hardware can run, by an export if need be."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.backends.native.extension import chosen_kernels
from edgespec.bundle.kinds import Name, gguf_path, kind_of
from edgespec.bundle.manifest import Bundle
from edgespec.bundle.reading import open_bundle, verified
from edgespec.errors import UsageError
from edgespec.export.cached import CachedExport
from edgespec.export.hf.lora import Adapter
from edgespec.gguf.keys import TARGET_NAME
from edgespec.gguf.llama_library import library
from edgespec.gguf.source import GgufFile
from edgespec.names import locate
from edgespec.progress import Progress, silent
from edgespec.sources import Bundled, Source

_log = logging.getLogger("edgespec")
_UNCALIBRATED = (
    "%s was rounded with no calibration, to start sooner. Calibrating takes minutes, once, and on "
    "SmolLM2 it cuts the loss by a quarter: edgespec pull %s --effort quick"
)


def find_source(
    name: Name, hardware: Hardware, progress: Progress = silent, effort: str | None = None
) -> Source:
    return Finder(hardware, progress, effort).source(locate(name, progress))


def find_bundle(name: Name, progress: Progress = silent) -> Bundle:
    """One that ONNX Runtime can run too."""
    if kind_of(name := locate(name, progress)) == "bundle":
        return open_bundle(Path(name).expanduser())
    calibrated = Finder(Hardware(), progress).calibrated([name])
    return calibrated or CachedExport([name], progress, "none").bundle()


@dataclass(frozen=True)
class Finder:
    hardware: Hardware
    progress: Progress
    effort: str | None = None
    adapter: Adapter | None = None
    before_export: Callable[[Name, str], None] | None = None
    wants_graphs: bool = False  # even where the backend is native

    def source(self, name: Name) -> Source:
        kind, path = kind_of(name), gguf_path(name)
        backend = self.hardware.choose(kind, name).backend
        if kind == "bundle":
            return self._adapted(Bundled(verified(find_bundle(name))))
        if kind == "optimum":
            from edgespec.export.hf.optimum import read_optimum_folder

            return self._adapted(read_optimum_folder(Path(name).expanduser()))
        if path and backend != "onnx":
            file = GgufFile(path)
            if file.tensors or self.hardware.choose_for(file).backend == "gguf":
                return self._adapted(file)
        if exported := self.exported([path or name], self.effort or ("quick" if path else None)):
            return exported
        rounded = CachedExport(
            [name], self.progress, "none", self.wants_graphs, self.adapter, self.before_export
        )
        if not (bundle := rounded.existing_bundle()):
            bundle = rounded.bundle()
            if self.effort is None:
                flags = f" --lora {shlex.quote(str(self.adapter.folder))}" if self.adapter else ""
                _log.warning(_UNCALIBRATED, name, shlex.quote(str(name)) + flags)
        return Bundled(bundle)

    def exported(self, names: list[Name], effort: str | None) -> Source | None:
        """None if plain rounding, of each model alone, is all that is needed.

        The backend's engine is looked for first, or nothing could run the export.
        """
        backend = self.hardware.choose("checkpoint").backend
        cached = CachedExport(
            names, self.progress, effort or "quick", True, self.adapter, self.before_export
        )
        cached.needs_graphs = backend == "onnx"
        if backend == "gguf":
            library()
            return cached.gguf(lambda folder: GgufFile(folder / TARGET_NAME))
        if backend == "native":
            chosen_kernels()
            if effort in (None, "none"):
                bundle = None if effort else self.calibrated(names)
                return Bundled(bundle) if bundle else None
        return Bundled(cached.bundle())

    def calibrated(self, names: list[Name]) -> Bundle | None:
        exports = (
            CachedExport(names, self.progress, e, True, self.adapter) for e in ("best", "quick")
        )
        return next(filter(None, (each.existing_bundle() for each in exports)), None)

    def _adapted(self, source: Source) -> Source:
        if not self.adapter:
            return source
        is_native = self.hardware.choose_for(source).backend == "native"
        if not (is_native and isinstance(source, Bundled | GgufFile)):
            raise UsageError(
                f"only the native backend merges an adapter into {source.location}: for another, "
                "give the checkpoint, or use export --lora"
            )
        from edgespec.export.adapting import adapted

        return adapted(source, self.adapter)
