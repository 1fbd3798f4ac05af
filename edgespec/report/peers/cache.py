"""Converted models, kept between runs."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from edgespec.bundle.writing import workspace
from edgespec.cache import entry_name, file_states, short_hash
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.integrity import file_digest
from edgespec.names.origins import record_origin

_RECORD = ".edgespec-v1"  # holds a hash of all the other files


def converted(
    cache: Path, checkpoint: Checkpoint, label: str, recipe: str, convert: Callable[[Path], None]
) -> Path:
    """The folder that `convert` filled for this checkpoint and recipe, now or in an earlier run."""
    files = str(checkpoint.folder.resolve()), file_states(checkpoint.folder)
    folder = cache.absolute() / entry_name(f"{checkpoint.name}-{label}", files, recipe)
    record_origin(folder, [checkpoint.folder])
    with contextlib.suppress(OSError):
        if (folder / _RECORD).read_bytes() == _hash_of_files(folder):
            return folder
    shutil.rmtree(folder, ignore_errors=True)
    cache.mkdir(parents=True, exist_ok=True)
    with workspace(folder.parent) as scratch:
        (partial := scratch / "model").mkdir()
        convert(partial)
        (partial / _RECORD).write_bytes(_hash_of_files(partial))
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run has just made the same thing
                raise
    return folder


def _hash_of_files(folder: Path) -> bytes:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _RECORD)
    return short_hash([(path.name, file_digest(path)) for path in paths]).encode()
