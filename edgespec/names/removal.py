"""Removes what edgespec cached for a model, and never a user's or another program's files."""

import contextlib
import os
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from edgespec.bundle.hub_names import HubName, parse_hub_name
from edgespec.bundle.writing import PREFIX, workspace
from edgespec.cache import blaming_the_cache, entry_name
from edgespec.errors import EdgespecError, UsageError
from edgespec.names import hub, ollama, tags
from edgespec.names.downloads import all_downloads, downloads_in, remove_downloads
from edgespec.names.inventory import cached_models, copies_of, entries, files_in, size_of
from edgespec.names.origins import origin_of, place_of, record_path

_UNRECORDED_EXPORTERS = (1, 2, 3)  # their entries have only a hash of their source in their name


@dataclass(frozen=True)
class Removal:
    freed: int  # bytes
    left: list[str]  # a sentence for each thing that stays


@dataclass
class _Model:
    """The names and the places that records may know it by."""

    names: set[str] = field(default_factory=set)
    places: set[str] = field(default_factory=set)
    bundles: list[Path] = field(default_factory=list)


def remove(name: str) -> Removal:
    """Nothing is asked of the hub."""
    if not name:
        raise UsageError("the model's name is empty")
    is_local = os.path.lexists(Path(name).expanduser())
    is_ollama = not is_local and name.startswith(ollama.PREFIX)
    on_hub = None if is_local else parse_hub_name(name)
    model, left = _Model(), []
    if is_ollama:
        model.names.add(wanted := ollama.full_name(name).lower())
        for found in ollama.models():
            if found.name.lower() == wanted:
                model.places.update(map(place_of, found.files()))
                left = [f"{found.name} itself is Ollama's: `ollama rm` removes it"]
    else:  # a folder that has gone may still have exports
        path = Path(name).expanduser().absolute()
        model = _Model(set(), {place_of(path), os.path.normpath(path)}, [path])
        model.names |= set() if is_local else {name.lower()}
        left = [f"{name} itself is yours, and stays"] if is_local else []
    downloads = _add_downloads(on_hub, model) if on_hub else []

    folders = [entry for entry, _ in entries() if _is_made_from(entry, model)]
    folders += {copy for bundle in model.bundles + folders for copy in copies_of(bundle)}
    if not folders and not downloads:
        raise EdgespecError(f"edgespec has cached nothing for {name}. {_advice(on_hub, left)}")
    with blaming_the_cache():
        freed = _remove_folders(folders) + sum(remove_downloads(*each) for each in downloads)
    if on_hub:
        left += _left_on_hub({folder for folder, _ in downloads}, on_hub)
    return Removal(freed, left)


def _add_downloads(wanted: HubName, model: _Model) -> list[tuple[Path, str]]:
    """The repositories' folders and the names there that `run` would take this name for."""
    found = []
    model.names.add(str(wanted).lower())
    model.places.add(str(wanted))
    if wanted.tag in (None, "latest"):
        model.names.add(str(HubName(wanted.repo, wanted.revision, tags.DEFAULT_TAG)).lower())
    untagged = str(HubName(wanted.repo, wanted.revision)).lower()
    for record in all_downloads():
        kin = [name for name in record.models if name.lower().partition(":")[0] == untagged]
        if not wanted.tag and untagged in map(str.lower, kin):  # a checkpoint or a bundle
            model.names = {untagged}
        files = {f.split("/", 2)[-1]: name for name in kin for f in record.models[name]}
        chosen = [name for name in kin if name.lower() in model.names]
        picked = {files[file] for file in tags.matching(files, wanted.tag)}
        for name in chosen or (picked if len(picked) == 1 else ()):
            found.append((Path(record.folder), name))
            model.names.add(name.lower())
            for file in record.files(name):
                model.places.update(map(place_of, [file] if ":" in name else [file, file.parent]))
                model.bundles += {file.parent} - set(model.bundles)
    return found


def _is_made_from(entry: Path, model: _Model) -> bool:
    origin = origin_of(entry)
    older = (entry_name(p, [], version) for p in model.places for version in _UNRECORDED_EXPORTERS)
    return (
        any(name.lower() in model.names for name in origin.names)
        or not model.places.isdisjoint(origin.places + origin.names[: len(origin.places)])
        or entry.name.startswith(tuple(older))
    )


def _remove_folders(folders: list[Path]) -> int:
    """Returns the bytes freed, which are none for a file that has a link elsewhere."""
    states = [file.lstat() for folder in folders for file in files_in(folder)]
    links = Counter((state.st_dev, state.st_ino) for state in states)
    for folder in folders:
        shutil.rmtree(folder)
        record_path(folder).unlink(missing_ok=True)
    for shelf in {folder.parent for folder in folders}:
        if any(shelf.glob(f"{PREFIX}*")):
            with workspace(shelf):  # which clears away those of killed exports
                pass
    gone = (state for state in states if links[state.st_dev, state.st_ino] >= state.st_nlink)
    return sum({(state.st_dev, state.st_ino): state.st_size for state in gone}.values())


def _left_on_hub(folders: set[Path], name: HubName) -> list[str]:
    with contextlib.suppress(ImportError):
        folders = folders or {hub.repository_folder(name)}
    notes = []
    for folder in folders:
        record = downloads_in(folder)
        used = {file for other in record.models for file in record.files(other)}
        if count := size_of(set(files_in(folder / "snapshots")) - used):
            notes.append(
                f"{count / 1e6:,.1f} MB stay in {folder}, "
                "since edgespec has no record of downloading them"
            )
    return notes


def _advice(on_hub: HubName | None, left: list[str]) -> str:
    names = (model.name for model in (cached_models() if on_hub else ()))
    repo = on_hub.repo.lower() if on_hub else None
    if kin := [n for n in names if (found := parse_hub_name(n)) and found.repo.lower() == repo]:
        return f"It has {', '.join(kin)}"
    return left[0] if left else "`edgespec list` shows what it has"
