"""Hidden working folders that are cleaned up even after their process was killed."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".edgespec-staging-"
_LOCK = "lock"
_GRACE_SECONDS = 600  # for a folder whose maker has not taken its lock yet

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
