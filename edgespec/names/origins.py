"""Which models each folder in the cache was made from."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from edgespec.bundle.hub_names import hub_name, parse_hub_name
from edgespec.bundle.kinds import Name, gguf_path
from edgespec.bundle.reading import read_manifest
from edgespec.cache import cache_folder
from edgespec.errors import EdgespecError
from edgespec.names import ollama
from edgespec.names.downloads import all_downloads
from edgespec.names.records import read_record, write_record


@dataclasses.dataclass(frozen=True)
class Origin:
    """The target first, then any draft."""

    names: list[str]  # as `list` shows them
    places: list[str]  # hub names, or paths with their links followed


def record_origin(entry: Path, sources: Sequence[Name]) -> None:
    """`sources` are as `locate` gave them. The record lies apart, so a bundle stays as written."""
    if not read_record(path := record_path(entry)):
        origin = Origin(list(map(_name_of, sources)), list(map(place_of, sources)))
        write_record("origins", path.name, origin)


def origin_of(entry: Path) -> Origin:
    match read_record(record_path(entry)):
        case {"names": [*names], "places": [*places]} if names and all(
            isinstance(each, str) for each in names + places
        ):
            return Origin(names, places)
    # An older release made it. Its GGUF files came from the bundle of the same name.
    for folder in (entry, cache_folder() / "bundles" / entry.name):
        with contextlib.suppress(EdgespecError):
            manifest = read_manifest(folder)
            names = [model.source for model in (manifest.target, manifest.draft) if model]
            if parse_hub_name(names[0]):
                return Origin(names, [])
    return Origin([entry.name], [])


def record_path(entry: Path) -> Path:
    return cache_folder() / "origins" / f"{entry.parent.name}-{entry.name}.json"


def place_of(source: Name) -> str:
    if name := hub_name(source):
        return str(name)
    return os.path.realpath(os.path.expanduser(gguf_path(source) or source))  # noqa: PTH111


def _name_of(source: Name) -> str:
    if name := hub_name(source):
        return str(name)
    path = Path(source).expanduser().absolute()
    for record in all_downloads():
        for model in record.models if path.is_relative_to(record.folder) else ():
            if any(path in (file, file.parent) for file in record.files(model)):
                return model
    if path.parent.name == "blobs":
        for found in ollama.models():
            if path in found.files():
                return found.name
    return os.path.normpath(path)
