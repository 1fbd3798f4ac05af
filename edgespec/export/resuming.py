"""Folders in the cache where an export keeps its progress until it is done."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from edgespec.cache import cache_folder

_KEPT_SECONDS = 14 * 24 * 3600


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Waits for any other process that is working under this name."""
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / f"{name}.lock"):
        yield


@contextlib.contextmanager
def resumable_folder(name: str) -> Iterator[Path]:
    """Removed if the block succeeds. Otherwise the next export under this name finds it again."""
    folder = cache_folder() / "unfinished" / name
    with exclusive(f"unfinished-{name}"):
        for other in folder.parent.glob("*"):
            with contextlib.suppress(OSError):  # another export may have just finished
                if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(other)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)
