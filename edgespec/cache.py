"""The user's cache folder."""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("EDGESPEC_CACHE"):
        return Path(chosen).expanduser()
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or usual) / "edgespec"


def entry_name(sources: list[str], *settings: object) -> str:
    """A folder name that changes with the settings, and with the files of a source."""
    key = hashlib.sha256(repr((list(map(_identity, sources)), settings)).encode()).hexdigest()
    label = re.sub(r"[^\w.-]+", "-", Path(sources[0]).name, flags=re.ASCII)[:60]
    return f"{label}-{key[:16]}"


def _identity(source: str) -> object:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        folder = Path(source).expanduser().resolve()
        paths = [folder] if folder.is_file() else folder.iterdir()
        files = sorted((path.name, path.stat()) for path in paths if path.is_file())
        return str(folder), [(name, status.st_size, status.st_mtime_ns) for name, status in files]
    return source
