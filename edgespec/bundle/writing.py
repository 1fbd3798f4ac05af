"""Writes a bundle so that it appears whole or not at all."""

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from edgespec.bundle.manifest import MANIFEST_NAME, Bundle, FileRecord, Manifest
from edgespec.bundle.ownership import foreign_files
from edgespec.bundle.parsing import format_manifest
from edgespec.bundle.reading import open_bundle
from edgespec.errors import EdgespecError
from edgespec.files import flush, rename
from edgespec.integrity import BLANK_SEAL, file_digest, seal_file

PREFIX = ".edgespec-staging-"
_LOCK = "lock"
_GRACE_SECONDS = 600  # for a folder whose maker has not taken its lock yet


@contextlib.contextmanager
def staged_folder(destination: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder, on the same disk, that becomes `destination` if the block succeeds.

    `force` allows replacing a folder that holds an earlier export and nothing else.
    """
    try:
        place = Path(os.path.realpath(destination))
        _check_destination(place, force)
        place.parent.mkdir(parents=True, exist_ok=True)
        with workspace(place.parent) as work:
            staged, retired = work / "new", work / "old"
            staged.mkdir()
            yield staged
            for path in [*staged.rglob("*"), staged]:
                flush(path)
            _check_destination(place, force)  # it may have been taken since
            try:
                if place.exists():
                    rename(place, retired)
                rename(staged, place)
            finally:
                if retired.exists() and not place.exists():
                    rename(retired, place)
            flush(place.parent)
    except OSError as error:
        raise EdgespecError(f"cannot write {destination}: {error}") from error


def write_manifest(folder: Path, manifest: Manifest) -> Bundle:
    """List every file of the folder in the manifest, write it, and check the result."""
    manifest_path = folder / MANIFEST_NAME
    files = {
        path.relative_to(folder).as_posix(): FileRecord(path.stat().st_size, file_digest(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != manifest_path
    }
    manifest = dataclasses.replace(manifest, files=files, seal=BLANK_SEAL)
    manifest_path.write_bytes(format_manifest(manifest))
    seal_file(manifest_path)
    return open_bundle(folder)


def _check_destination(place: Path, force: bool) -> None:
    if not place.exists():
        return
    if not place.is_dir():
        raise EdgespecError(f"{place} exists and is not a folder")
    if foreign := list(islice(foreign_files(place), 4)):
        shown = ", ".join([*foreign[:3], *["and more"] * (len(foreign) > 3)])
        raise EdgespecError(
            f"{place} holds files that are not as an export wrote them ({shown}), so even --force "
            "will not replace it: move them away, or name a new folder"
        )
    if any(place.iterdir()) and not force:
        raise EdgespecError(f"{place} already exists; pass --force to replace it")
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise EdgespecError(
            f"{place} is a mount point or holds the current folder, and cannot be replaced; "
            "name a new folder"
        )


# A lock, unlike a process id, ends with its process and means the same in every container.
if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, removed on leaving. Those of dead processes are removed first."""
    for other in parent.glob(f"{PREFIX}*"):
        if _is_abandoned(other):
            shutil.rmtree(other, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with (folder / _LOCK).open("wb", buffering=0) as lock:
            with contextlib.suppress(OSError):  # where locks do not work, nobody cleans up either
                _lock(lock.fileno())
            lock.write(str(os.getpid()).encode())
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    lock = folder / _LOCK
    try:
        if not lock.is_file() or not lock.stat().st_size:
            return time.time() - folder.stat().st_mtime > _GRACE_SECONDS
        with lock.open("r+b") as file:
            _lock(file.fileno())
    except OSError:
        return False
    return True
