"""Copies a model from the phone's shared storage into the app's own, checking it on the way."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgespec.bundle.manifest import MANIFEST_NAME, FileRecord
from edgespec.bundle.parsing import MAX_MANIFEST_BYTES, parse_manifest
from edgespec.errors import EdgespecError
from edgespec.gguf.header import MAGIC
from edgespec.gguf.keys import TARGET_NAME
from edgespec.progress import Progress
from edgespec_app.footprint import check_room, of_bundle
from edgespec_app.phone import Phone

_PIECE_BYTES = 4 << 20


def copy_bundle(phone: Phone, folder: Path, progress: Progress) -> None:
    """Fills the empty `folder`. The manifest alone decides whether the rest is worth copying."""
    with _open_picked(phone, MANIFEST_NAME) as file:
        content = file.read(MAX_MANIFEST_BYTES + 1)
    manifest = parse_manifest(content, MANIFEST_NAME)
    total, copied = sum(record.size for record in manifest.files.values()), 0
    check_room(manifest.target.source, of_bundle(manifest).needed, phone.freeMemory())
    check_room(manifest.target.source, total, shutil.disk_usage(folder).free, "storage")
    for name, record in manifest.files.items():
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise EdgespecError(f"{name!r:.200} is not a file name inside the bundle")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with _open_picked(phone, name) as source, (folder / name).open("wb") as copy:
            for piece in _checked_pieces(source, name, record):
                copied += copy.write(piece)
                progress("Copying", copied / total)
    (folder / MANIFEST_NAME).write_bytes(content)


def copy_gguf(phone: Phone, folder: Path, progress: Progress) -> None:
    """Fills the empty `folder`. Such a file has no list of hashes, so loading it is the check."""
    if (descriptor := phone.openPickedFile()) < 0:
        raise EdgespecError("That file cannot be opened. Copy it to the phone, and pick it again.")
    with os.fdopen(descriptor, "rb") as source, (folder / TARGET_NAME).open("wb") as copy:
        if source.read(len(MAGIC)) != MAGIC:
            raise EdgespecError("That is not a GGUF file.")
        total = os.fstat(descriptor).st_size  # 0 for a pipe, as from a cloud drive
        check_room("That model", total, phone.freeMemory())
        check_room("That model", total, shutil.disk_usage(folder).free, "storage")
        copied = copy.write(MAGIC)
        while piece := source.read(_PIECE_BYTES):
            copied += copy.write(piece)
            progress("Copying", copied / total if total else 0)


def _open_picked(phone: Phone, name: str) -> BinaryIO:
    descriptor = phone.openPicked(name)
    if descriptor < 0:
        raise EdgespecError(f"The folder has no {name}. Pick a whole bundle, or use Import GGUF.")
    return os.fdopen(descriptor, "rb")


def _checked_pieces(source: BinaryIO, name: str, record: FileRecord) -> Iterator[bytes]:
    digest, left = hashlib.sha256(), record.size
    while left > 0 and (piece := source.read(min(left, _PIECE_BYTES))):
        digest.update(piece)
        left -= len(piece)
        yield piece
    if source.read(1) or digest.hexdigest() != record.sha256:
        raise EdgespecError(f"{name} is damaged. Copy the bundle to the phone again.")
