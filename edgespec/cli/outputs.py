"""Writes the files that a long command ends with."""

import os
from pathlib import Path

from edgespec.errors import UsageError
from edgespec.files import write_whole


def check_writable(*paths: Path | None) -> None:
    """Called before the work starts, so that a mistyped path does not cost the results."""
    for path in filter(None, paths):
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: permission denied")


def write_report(path: Path, text: str) -> None:
    """A full disk leaves the earlier file as it was."""
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
    else:
        write_whole(path, text.encode())
