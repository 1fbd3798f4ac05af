"""Finds damage in stored files. A file is hashed when it is first seen, or has changed."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import BinaryIO

from edgespec import windows
from edgespec.cache import shelf, short_hash
from edgespec.errors import EdgespecError
from edgespec.files import open_removable

# A seal is a file's own size and SHA-256, written inside it, and taken with the seal left blank.
BLANK_SEAL = "edgespec-seal-" + "0" * (16 + 64)
_SEAL = re.compile(r"edgespec-seal-([0-9a-f]{16})([0-9a-f]{64})")
_PIECE_BYTES = 1 << 20
_HASHED_A_SECOND = 1e9  # bytes, roughly
_MEMO_VERSION = 1


class OpenFile:
    """Reads the file that was opened, whatever later takes its name. Changed content is refused."""

    def __init__(self, path: Path, sha256: str | None = None) -> None:
        self.path, self._sha256, self._lock = path, sha256, threading.Lock()
        try:
            self._file = open_removable(path)
        except OSError as error:
            raise EdgespecError(f"cannot read {path}: {error.strerror}") from error
        self.close = weakref.finalize(self, self._file.close)
        self._state = _state(self._file)
        self.size = self._state[0]
        if sha256 and _digest(self._file) != sha256:
            raise damaged(path)

    @property
    def sha256(self) -> str:
        if self._sha256 is None:
            with self._lock:
                digest = _digest(self._file)
            self.check()
            self._sha256 = digest
        return self._sha256

    def copy_to(self, destination: BinaryIO) -> None:
        with self._lock:
            self._file.seek(0)
            shutil.copyfileobj(self._file, destination, _PIECE_BYTES)
        self.check()

    def read(self) -> bytes:
        with self._lock:
            self._file.seek(0)
            content = self._file.read(self.size)
        self.check()
        return content

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            with self._lock:
                self._file.seek(offset)
                count = self._file.readinto(buffer)
        except OSError as error:
            raise EdgespecError(f"cannot read {self.path}: {error.strerror}") from error
        self.check()
        if count != buffer.nbytes:
            raise EdgespecError(f"{self.path} is truncated")

    def check(self) -> None:
        with self._lock:
            if (state := _state(self._file)) == self._state:
                return
            # Renaming or removing a file moves its change time too, and leaves its content.
            same = _digest(self._file) == self._sha256 if self._sha256 else False
            if not same and (self._sha256 or state[:2] != self._state[:2]):
                raise EdgespecError(f"{self.path} has changed since it was loaded: load it again")
            self._state = state


def damaged(path: Path) -> EdgespecError:
    return EdgespecError(
        f"{path} is damaged: its content is not what export wrote. Copy it or export it again"
    )


def file_digest(path: Path, *, afresh: bool = False) -> str:
    with path.open("rb") as file:
        return _digest(file, afresh=afresh)


def seal_file(path: Path) -> None:
    """Fill in the blank seal that the file holds."""
    with path.open("r+b") as file:
        place, digest = _find(file, BLANK_SEAL), _hash(file)
        size = file.seek(0, os.SEEK_END)
        file.seek(place)
        file.write(f"edgespec-seal-{size:016x}{digest}".encode())


def sealed_size(seal: str) -> int | None:
    return int(parts[1], 16) if (parts := _SEAL.fullmatch(seal)) else None


def check_seal(path: Path, seal: str) -> None:
    """A file with another size too was written anew, by an editor or a quantiser, and passes."""
    if not (parts := _SEAL.fullmatch(seal)):
        raise damaged(path)
    try:
        with path.open("rb") as file:
            same_size = sealed_size(seal) == os.fstat(file.fileno()).st_size
            if (_digest(file, seal) == parts[2]) != same_size:
                raise damaged(path)
    except OSError as error:
        raise EdgespecError(f"cannot read {path}: {error.strerror}") from error


def _digest(file: BinaryIO, seal: str | None = None, *, afresh: bool = False) -> str:
    state, memo = _state(file), None
    stamp = f"{_MEMO_VERSION} {short_hash(state, seal)} "
    with contextlib.suppress(EdgespecError, OSError, RuntimeError, UnicodeError):  # no cache
        memo = shelf("digests") / short_hash(state[3:], seal is None)
        known = memo.read_text("ascii").removeprefix(stamp)
        if not afresh and known[64:] == short_hash(known[:64]):
            return known[:64]
    # A file system's clock moves in ticks, and a second change within one would not show. A file
    # that has just changed is so hashed again next time, or waited for if that is quicker.
    tick = 0.05 if state[2] % 10**9 else 2.0
    age = abs(time.time() - state[2] / 1e9)
    settled = age > tick or state[0] > tick * _HASHED_A_SECOND
    if settled:
        time.sleep(max(tick - age, 0))
    digest = _hash(file, _find(file, seal) if seal else -1)
    if memo and (settled or afresh) and _state(file) == state:
        with contextlib.suppress(OSError):  # it will only be hashed again
            memo.write_text(stamp + digest + short_hash(digest) if settled else "", "ascii")
    return digest


def _hash(file: BinaryIO, seal_place: int = -1) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    if seal_place >= 0:
        digest.update(file.read(seal_place) + BLANK_SEAL.encode())
        file.seek(len(BLANK_SEAL), os.SEEK_CUR)
    while piece := file.read(_PIECE_BYTES):
        digest.update(piece)
    return digest.hexdigest()


def _find(file: BinaryIO, seal: str) -> int:
    start = 0
    file.seek(0)
    while piece := file.read(_PIECE_BYTES + len(seal)):
        if (place := piece.find(seal.encode())) >= 0:
            return start + place
        start = file.seek(start + _PIECE_BYTES)
    return -1


def _state(file: BinaryIO) -> tuple[int, ...]:
    s = os.fstat(file.fileno())
    changed = s.st_ctime_ns
    if sys.platform == "win32":  # where ctime is the file's birth
        changed = windows.change_time_ns(file.fileno()) or s.st_mtime_ns
    return s.st_size, s.st_mtime_ns, changed, s.st_dev, s.st_ino
