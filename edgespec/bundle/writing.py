"""Writes a bundle so that it appears whole or not at all."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from edgespec.bundle.gguf_keys import TARGET_NAME
from edgespec.bundle.manifest import MANIFEST_NAME, Bundle, FileRecord, Manifest
from edgespec.bundle.parsing import format_manifest, parse_manifest
from edgespec.bundle.reading import hash_file, open_bundle
from edgespec.bundle.workspace import workspace
from edgespec.errors import EdgespecError


@contextlib.contextmanager
def staged_folder(destination: Path, force: bool, *, marker: str | None = None) -> Iterator[Path]:
    """Yield an empty folder, on the same disk, that becomes `destination` if the block succeeds.

    `force` allows replacing an earlier export: a folder with a manifest or our GGUF target, or
    else with a file that matches `marker`.
    """
    try:
        place = Path(os.path.realpath(destination))
        _check_destination(place, force, marker)
        place.parent.mkdir(parents=True, exist_ok=True)
        with workspace(place.parent) as work:
            staged, retired = work / "new", work / "old"
            staged.mkdir()
            yield staged
            for path in [*staged.rglob("*"), staged]:
                _flush(path)
            _check_destination(place, force, marker)  # it may have been taken since
            try:
                if place.exists():
                    place.rename(retired)
                staged.rename(place)
            finally:
                if retired.exists() and not place.exists():
                    retired.rename(place)
            _flush(place.parent)
    except OSError as error:
        raise EdgespecError(f"cannot write {destination}: {error}") from error


def write_manifest(folder: Path, manifest: Manifest) -> Bundle:
    """List every file of the folder in the manifest, write it, and check the result.

    A file that has not changed since the last call for this folder is not hashed again.
    """
    manifest_path = folder / MANIFEST_NAME
    known: dict[str, FileRecord] = {}
    known_at = 0
    with contextlib.suppress(FileNotFoundError, EdgespecError):
        known = parse_manifest(manifest_path.read_bytes(), MANIFEST_NAME).files
        known_at = manifest_path.stat().st_mtime_ns

    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != manifest_path:
            name, status = path.relative_to(folder).as_posix(), path.stat()
            record = known.get(name)
            changed_at = max(status.st_mtime_ns, status.st_ctime_ns)
            if record is None or record.size != status.st_size or changed_at >= known_at:
                record = FileRecord(status.st_size, hash_file(path))
            files[name] = record
    manifest_path.write_bytes(format_manifest(dataclasses.replace(manifest, files=files)))
    return open_bundle(folder)


def _check_destination(place: Path, force: bool, marker: str | None) -> None:
    if not place.exists():
        return
    if not place.is_dir():
        raise EdgespecError(f"{place} exists and is not a folder")
    if any(place.iterdir()):
        markers = [marker] if marker else [MANIFEST_NAME, TARGET_NAME]
        if not any(path.is_file() for each in markers for path in place.glob(each)):
            raise EdgespecError(
                f"{place} is not empty and is not a bundle, so even --force will not replace it"
            )
        if not force:
            raise EdgespecError(f"{place} already exists; pass --force to replace it")
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise EdgespecError(
            f"{place} is a mount point or holds the current folder, and cannot be replaced; "
            "name a new folder"
        )


def _flush(path: Path) -> None:
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
