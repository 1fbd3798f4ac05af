"""Folders in the cache where an export keeps its progress until it is done."""

import contextlib
import io
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgespec.cache import blaming_the_cache, remove_unused, shelf
from edgespec.files import write_whole
from edgespec.names.origins import record_origin, record_path

if TYPE_CHECKING:
    from edgespec.export.hf.checkpoint import Checkpoint


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Waits for any other process that is working under this name."""
    from filelock import FileLock  # a frozen program lacks it

    with contextlib.ExitStack() as holding:
        with blaming_the_cache():
            holding.enter_context(FileLock(shelf("locks") / f"{name}.lock"))
        yield


@contextlib.contextmanager
def resumable_folder(name: str, *models: "Checkpoint | None") -> Iterator[Path]:
    """Removed if the block succeeds. Otherwise the next export under this name finds it again."""
    folder = shelf("unfinished") / name
    with exclusive(f"unfinished-{name}"):
        remove_unused(folder.parent)
        if sources := [model.folder for model in models if model]:
            record_origin(folder, sources)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            record_path(folder).unlink()


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    with blaming_the_cache():
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, exist_ok=True)
        write_whole(path, content.getvalue())


def load_arrays(path: Path) -> dict[str, NDArray[Any]] | None:
    """None if the file is absent or damaged, so that its step is done again."""
    try:
        with path.open("rb") as file, np.load(file) as saved:
            return dict(saved)  # reading an array checks its CRC
    except MemoryError:
        raise
    except Exception:  # zipfile and numpy fail in many ways
        return None
