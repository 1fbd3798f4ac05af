"""Private copies of the files that ONNX Runtime opens.

It maps weights from their file, so that overwriting the file changes answers, and cutting it short
kills the process. Handing it the bytes instead doubles its peak memory, and fails inside an If.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from edgespec.cache import blaming_the_cache, remove_unused, shelf, short_hash
from edgespec.errors import EdgespecError
from edgespec.files import replacing
from edgespec.integrity import OpenFile, file_digest


def private_copy(files: Mapping[str, OpenFile]) -> Path:
    """A folder with these files as they were opened. It is kept for the next load."""
    name = short_hash(sorted((name, file.sha256) for name, file in files.items()))
    try:
        with blaming_the_cache():
            folder = _filled(shelf("copies") / name, files)
        remove_unused(folder.parent)
    except EdgespecError:  # a cache that is full or cannot be written
        for file in files.values():
            file.check()
        try:
            folder = _filled(_temporary_folder() / name, files)
        except OSError as error:
            raise EdgespecError(
                f"the onnx backend needs room to copy the weights: {error}"
            ) from error
    return folder


def _filled(folder: Path, files: Mapping[str, OpenFile]) -> Path:
    for name, file in files.items():
        if not ((copy := folder / name).is_file() and file_digest(copy) == file.sha256):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as partial, partial.open("wb") as destination:
                file.copy_to(destination)
            file_digest(copy)  # now, while its pages are in memory
    os.utime(folder)
    return folder


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="edgespec-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
