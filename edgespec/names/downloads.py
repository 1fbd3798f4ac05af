"""What edgespec itself put in the hub's cache, which it shares with other programs.

There, a repository's `snapshots/COMMIT/FILE` is a link to `blobs/HASH`, or on a file system with no
links, the file itself. `refs/BRANCH` holds a commit.
"""

import contextlib
import dataclasses
import inspect
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from edgespec.cache import cache_folder, entry_name, shelf
from edgespec.errors import EdgespecError
from edgespec.names.records import read_record, write_record


@dataclasses.dataclass(frozen=True)
class Downloads:
    """Of one repository. Paths are relative to its folder."""

    folder: str
    models: dict[str, list[str]]  # the snapshots' files that each name has used, the latest last
    made: dict[str, int]  # the links and blobs that we made, each with its time of change

    def files(self, name: str) -> list[Path]:
        paths = (Path(self.folder, file) for file in self.models.get(name, ()))
        return [path for path in paths if ".." not in path.parts and path.is_file()]

    def is_ours(self, path: Path) -> bool:
        """Not if another program has since put its own download in the same place."""
        with contextlib.suppress(OSError, ValueError):
            key = path.relative_to(self.folder).as_posix()
            return self.made.get(key) == path.lstat().st_mtime_ns
        return False


def downloads_in(folder: Path) -> Downloads:
    found = _read(cache_folder() / "downloads" / _record_name(folder))
    return found or Downloads(str(folder), {}, {})


def all_downloads() -> list[Downloads]:
    return list(filter(None, map(_read, sorted(cache_folder().glob("downloads/*.json")))))


def content_of(file: Path) -> Path:
    """The repository's own blob, which may in turn be a link into a store that all share."""
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


@contextlib.contextmanager
def recording(folder: Path, name: str, file: str) -> Iterator[Callable[[Path], None]]:
    """Yields a function to call with the downloaded file. What was there before is not ours."""
    snapshots = (snapshot / file for snapshot in folder.glob("snapshots/*"))
    before = {*folder.glob("blobs/*"), *filter(os.path.exists, snapshots)}

    def record(path: Path) -> None:
        path = path.absolute()
        note_use(folder, name, [path], {path, content_of(path)} - before)

    yield record


def note_use(folder: Path, name: str, files: list[Path], made: Iterable[Path] = ()) -> None:
    with contextlib.suppress(EdgespecError, OSError, ValueError):
        used = [file.relative_to(folder).as_posix() for file in files]
        times = {path.relative_to(folder).as_posix(): path.lstat().st_mtime_ns for path in made}
        if times or not set(used) <= set(downloads_in(folder).models.get(name, ())):
            with _changing(folder) as record:
                record.models[name] = list(dict.fromkeys([*record.models.get(name, ()), *used]))
                record.made.update(times)


def remove_downloads(folder: Path, name: str) -> int:
    """Remove what we downloaded and nothing else uses. Returns the bytes freed."""
    with _changing(folder) as record:
        files = set(record.files(name))
        record.models.pop(name, None)
        files -= {file for other in record.models for file in record.files(other)}
        links = {file for file in files if record.is_ours(file)}
        kept = {content_of(file) for file in set(folder.glob("snapshots/**/*")) - links}
        blobs = set(filter(record.is_ours, set(map(content_of, files)) - kept))
        sizes = {blob.resolve(): blob.stat().st_size for blob in blobs}
        for link in links - blobs:
            link.unlink()
        _delete_blobs(blobs, folder.parent)
        if links:
            _prune(folder, links)
        for key in [key for key in record.made if not record.is_ours(folder / key)]:
            del record.made[key]
    return sum(size for path, size in sizes.items() if not path.exists())


def _delete_blobs(blobs: set[Path], cache: Path) -> None:
    """Only the library knows whether another repository shares a blob's bytes."""
    from huggingface_hub import DeleteCacheStrategy

    shares = "cache_dir" in inspect.signature(DeleteCacheStrategy).parameters
    plan: Callable[..., DeleteCacheStrategy] = DeleteCacheStrategy
    none: frozenset[Path] = frozenset()
    plan(
        0, frozenset(blobs), none, none, none, **({"cache_dir": cache} if shares else {})
    ).execute()


def _prune(folder: Path, removed: set[Path]) -> None:
    """The hub's own tools call a repository corrupt if a branch has lost its snapshot."""
    above = {path for file in removed for path in file.parents if folder in path.parents}
    for path in sorted(above - {folder / "snapshots"}, reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()
    for ref in filter(Path.is_file, list(folder.glob("refs/**/*"))):
        if not (folder / "snapshots" / ref.read_text("ascii", "replace").strip()).exists():
            ref.unlink()
    if not any(folder.glob("snapshots/*")) and not any(folder.glob("blobs/*")):
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator[Downloads]:
    from filelock import FileLock

    name = _record_name(folder)
    with FileLock(shelf("locks") / f"downloads-{name}.lock"):
        yield (record := downloads_in(folder))
        if record.models or record.made:
            write_record("downloads", name, record)
        else:
            (cache_folder() / "downloads" / name).unlink(missing_ok=True)


def _record_name(folder: Path) -> str:
    return f"{entry_name(str(folder))}.json"


def _read(path: Path) -> Downloads | None:
    match read_record(path):
        case {"folder": str(folder), "models": dict(models), "made": dict(made)} if all(
            isinstance(files, list) and all(isinstance(file, str) for file in files)
            for files in models.values()
        ):
            return Downloads(folder, models, made)
    return None
