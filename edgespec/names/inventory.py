"""All that is kept on this device, by the name of its model."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.manifest import MANIFEST_NAME
from edgespec.bundle.reading import read_manifest
from edgespec.cache import Shelf, cache_folder, short_hash
from edgespec.errors import EdgespecError
from edgespec.names import ollama
from edgespec.names.downloads import all_downloads, content_of
from edgespec.names.origins import origin_of

KINDS: dict[Shelf, str] = {
    "bundles": "bundle",
    "gguf": "GGUF export",
    "skipping": "early exit",
    "unfinished": "unfinished export",
    "references": "eval's reference",
    "peers": "peer's model",
}
_ENTRY = re.compile(r".*-[0-9a-f]{16}")  # the cache may be in a folder that has other uses


@dataclass(frozen=True)
class Part:
    kind: str
    path: str
    bytes: int
    read_only: bool = False  # another program's, which `rm` leaves
    draft: str | None = None


@dataclass(frozen=True)
class CachedModel:
    name: str
    bytes: int
    read_only: bool  # all of it
    parts: list[Part]


def cached_models() -> list[CachedModel]:
    found: defaultdict[str, dict[Part, list[Path]]] = defaultdict(dict)

    def add(
        name: str, kind: str, at: Path, files: list[Path], ours: bool, draft: str | None = None
    ) -> None:
        if files:
            found[name][Part(kind, str(at), size_of(files), not ours, draft)] = files
        for copy in copies_of(at):
            add(name, "copy for onnx", copy, files_in(copy), True)

    for record in all_downloads():
        for name in record.models:
            files = record.files(name)
            ours = [file for file in files if record.is_ours(content_of(file))]
            for chosen, is_ours in ((ours, True), ([f for f in files if f not in ours], False)):
                if chosen:
                    steps = chosen[-1].relative_to(record.folder).parts[:2]
                    add(name, _kind(files), Path(record.folder, *steps), chosen, is_ours)
    for model in ollama.models():
        add(model.name, "Ollama's file", next(iter(model.files()), Path()), model.files(), False)
    for entry, kind in entries():
        name, *drafts = origin_of(entry).names
        add(name, kind, entry, files_in(entry), True, *drafts[:1])
    return [
        CachedModel(
            name,
            size_of(file for files in parts.values() for file in files),
            all(part.read_only for part in parts),
            list(parts),
        )
        for name, parts in sorted(found.items(), key=lambda item: item[0].lower())
    ]


def entries() -> Iterator[tuple[Path, str]]:
    for shelf, kind in KINDS.items():
        for entry in sorted(cache_folder().glob(f"{shelf}/*")):
            if _ENTRY.fullmatch(entry.name) and entry.is_dir() and not entry.is_symlink():
                yield entry, kind


def copies_of(bundle: Path) -> Iterator[Path]:
    """The onnx backend names its private copies for their files' hashes."""
    with contextlib.suppress(EdgespecError):
        hashes = {name: file.sha256 for name, file in read_manifest(bundle).files.items()}
        for copy in cache_folder().glob("copies/*"):
            names = (file.relative_to(copy).as_posix() for file in files_in(copy))
            if copy.name == short_hash(sorted((name, hashes.get(name)) for name in names)):
                yield copy


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(files: Iterable[Path]) -> int:
    """A file with several names counts once, as when an export with a draft shares the target."""
    sizes = {}
    for file in files:
        with contextlib.suppress(OSError):  # another process has just removed it
            state = file.stat()
            sizes[state.st_dev, state.st_ino] = state.st_size
    return sum(sizes.values())


def _kind(files: list[Path]) -> str:
    if any(file.name == MANIFEST_NAME for file in files):
        return "downloaded bundle"
    is_gguf = any(file.suffix.lower() == ".gguf" for file in files)
    return "downloaded GGUF" if is_gguf else "downloaded checkpoint"
