"""The user's cache folder. It holds their prompts and models, so only they may read it."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from edgespec.errors import EdgespecError

Shelf = Literal[
    "bundles",
    "copies",
    "digests",
    "downloads",
    "eval",
    "gguf",
    "locks",
    "origins",
    "peers",
    "providers",
    "references",
    "skipping",
    "trials",
    "unfinished",
]
_PRIVATE = 0o700
_KEPT_SECONDS = 14 * 24 * 3600


def cache_folder() -> Path:
    if chosen := os.environ.get("EDGESPEC_CACHE"):
        return Path(chosen).expanduser()
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or usual) / "edgespec"


def shelf(name: Shelf) -> Path:
    """A private folder in the cache."""
    root = cache_folder()
    with blaming_the_cache():
        for folder in (root, root / name):
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
        inside = list(root.iterdir())
        ours = [path for path in inside if path.name in get_args(Shelf) and path.is_dir()]
        # EDGESPEC_CACHE may name a folder that has other uses, whose mode is not ours to change.
        if len(ours) == len(inside):
            with contextlib.suppress(OSError):  # another user's, who lets us write there
                _close_to_others(root)
        for folder in ours:
            _close_to_others(folder)
    return root / name


@contextlib.contextmanager
def blaming_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EdgespecError(
            f"cannot use the cache {cache_folder()}, which EDGESPEC_CACHE moves: {error}"
        ) from error


def remove_unused(folder: Path) -> None:
    """Remove the folders in it that have not been touched for two weeks."""
    for entry in folder.glob("*"):
        with contextlib.suppress(OSError):  # another process may have just done so
            if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(entry)


def entry_name(source: str, *settings: object) -> str:
    """A folder name that changes with the source's name and with the settings."""
    label = re.sub(r"[^\w.-]+", "-", Path(source).name, flags=re.ASCII)[:60]
    return f"{label}-{short_hash(source, *settings)}"


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def file_states(path: Path) -> list[tuple[str, int, int]]:
    """Changes with a file, or with any file of a folder."""
    paths = [path] if path.is_file() else sorted(path.iterdir())
    states = ((each.name, each.stat()) for each in paths if each.is_file())
    return [(name, state.st_size, state.st_mtime_ns) for name, state in states]


def _close_to_others(folder: Path) -> None:
    if sys.platform != "win32" and folder.stat().st_mode & 0o077 and os.access(folder, os.W_OK):
        folder.chmod(_PRIVATE)
