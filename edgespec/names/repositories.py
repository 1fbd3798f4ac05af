"""Tells what a hub repository holds, and fetches a bundle or GGUF files from it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from pathlib import Path

from edgespec.bundle.hub_names import HubName, hub_name
from edgespec.bundle.kinds import Name
from edgespec.bundle.manifest import MANIFEST_NAME
from edgespec.bundle.reading import read_manifest
from edgespec.cache import cache_folder, entry_name
from edgespec.errors import EdgespecError
from edgespec.gguf import keys
from edgespec.gguf.header import read_header
from edgespec.names import hub, tags
from edgespec.names.downloads import downloads_in, note_use
from edgespec.progress import Progress

_CHECKPOINT_FILES = {"model.safetensors", "model.safetensors.index.json"}


@dataclasses.dataclass(frozen=True)
class _Found:
    name: HubName  # as `list` shows it
    path: Path
    files: list[Path]


def locate_on_hub(name: HubName, progress: Progress) -> Name:
    folder = hub.repository_folder(name)
    snapshots = _snapshots(name, folder)
    cached = next(filter(None, (_whole_in(snapshot, name) for snapshot in snapshots)), None)
    has_fallback = cached or (not name.tag and _has_checkpoint(name, snapshots))
    listing = hub.ask(name, hub.REVISION_SECONDS if has_fallback else hub.LISTING_SECONDS)

    @functools.cache
    def get(model: HubName, file: str) -> Path:
        if snapshots and snapshots[0].name == listing.commit and (snapshots[0] / file).is_file():
            return snapshots[0] / file
        return hub.fetch(model, file, progress).absolute()

    if not listing.error:
        found = _gather(name, listing.files, get)
    elif not (found := cached) and name.tag:
        raise hub.refusal(name, listing.error) from listing.error
    if found:
        note_use(folder, str(found.name), found.files)
        return found.path
    # With its host, it is not mistaken for a local folder of the same name.
    checkpoint = hub.Listed(name if hub_name(str(name)) else f"hf.co/{name}")
    checkpoint.listing = listing
    return checkpoint


def _gather(
    name: HubName, files: Collection[str], get: Callable[[HubName, str], Path]
) -> _Found | None:
    """None for a checkpoint, and for what only export can say is wrong with."""
    if not name.tag and not _CHECKPOINT_FILES.isdisjoint(files):
        return None
    if not name.tag and MANIFEST_NAME in files:
        path = get(name, MANIFEST_NAME).parent
        wanted = [MANIFEST_NAME, *read_manifest(path).files]
        if missing := next((file for file in wanted if file not in files), None):
            raise EdgespecError(f"{name} holds a bundle that lacks {missing!r:.200}")
    elif not name.tag and keys.TARGET_NAME in files:
        header = read_header(target := get(name, keys.TARGET_NAME))
        beside = [header.get(key, str, "") for key in (keys.DRAFT, keys.TRIMMED_DRAFT, keys.TABLES)]
        named = dict.fromkeys([keys.TARGET_NAME, *beside, *header.files])
        path, wanted = target.parent, [file for file in named if file in files]
    elif name.tag or tags.gguf_models(files):
        wanted = tags.choose(files, name.tag, str(HubName(name.repo, name.revision)))
        name = dataclasses.replace(name, tag=tags.tag_of(wanted[0], files))
        path = get(name, wanted[0])
        wanted += tags.head_beside(wanted[0], files)
    else:
        return None
    paths = [get(name, file) for file in wanted]
    if len({p.parents[file.count("/")] for p, file in zip(paths, wanted, strict=True)}) > 1:
        raise EdgespecError(f"{name} changed on the hub during the download: try again")
    return _Found(name, path, paths)


def _whole_in(snapshot: Path, name: HubName) -> _Found | None:
    with contextlib.suppress(EdgespecError, OSError):
        files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}
        return _gather(name, files, lambda _, file: snapshot / file)
    return None


def _snapshots(name: HubName, folder: Path) -> list[Path]:
    """The revision's own, then those that it used to be: any download moves a branch for all."""
    commits = [name.revision] if name.revision else []
    with contextlib.suppress(OSError, ValueError):
        commits = [(folder / "refs" / (name.revision or "main")).read_text("ascii").strip()]
    untagged = str(HubName(name.repo, name.revision))
    for model, files in downloads_in(folder).models.items():
        if model.partition(":")[0] == untagged:
            commits += [file.removeprefix("snapshots/").partition("/")[0] for file in files[::-1]]
    return [folder / "snapshots" / commit for commit in dict.fromkeys(commits) if commit]


def _has_checkpoint(name: HubName, snapshots: list[Path]) -> bool:
    label = entry_name(str(name)).rpartition("-")[0]
    exports = cache_folder().glob(f"bundles/{label}-{'?' * 16}-*")
    return any((snapshot / "config.json").exists() for snapshot in snapshots) or any(exports)
