"""Reads users' text, and writes files so that no kill, full disk or power cut leaves half."""

import contextlib
import errno
import io
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgespec import windows
from edgespec.errors import UsageError

_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0) if sys.platform == "win32" else ()  # seconds


def read_text(file: BinaryIO, name: str, max_bytes: int) -> str:
    """UTF-8, or the UTF-16 and UTF-32 that Windows tools write. Line ends become LF."""
    data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise UsageError(f"{name} is larger than {max_bytes >> 20} MB; use a part of it")
    try:
        return re.sub(r"\r+\n|\r", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = f"this is not {error.encoding.upper()} text; save it as UTF-8"
        raise UsageError(f"{name}, line {line}: {cause}") from None


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path) as partial:
        partial.touch(mode, exist_ok=False)
        partial.write_bytes(content)
        flush(partial)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write under. If the block succeeds, that file takes the path's place."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def rename(source: Path, destination: Path) -> None:
    """Windows refuses while either is open, or holds an open file, as during a virus scan."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
    try:
        source.replace(destination)
    except PermissionError as error:
        if not _PAUSES:
            raise
        cause = "the file or folder is read-only, or a program or a loaded model has it open"
        raise PermissionError(errno.EACCES, cause) from error


def open_removable(path: Path) -> io.BufferedReader:
    """For reading. The file may be moved or removed meanwhile, on Windows too."""
    if sys.platform == "win32":
        return open(path, "rb", opener=windows.open_removable)
    return path.open("rb")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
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
