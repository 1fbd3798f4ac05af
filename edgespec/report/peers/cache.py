"""Converted models, kept between runs."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from edgespec.export.checkpoint import Checkpoint


def converted(
    cache: Path, checkpoint: Checkpoint, label: str, recipe: str, convert: Callable[[Path], None]
) -> Path:
    """The folder that `convert` filled for this checkpoint and recipe, now or in an earlier run."""
    key = hashlib.sha256(f"{_fingerprint(checkpoint.folder)} {recipe}".encode()).hexdigest()
    folder = cache.absolute() / f"{Path(checkpoint.name).name}-{label}-{key[:12]}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch) / "model"
        partial.mkdir()
        convert(partial)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run has just made the same thing
                raise
    return folder


def _fingerprint(folder: Path) -> str:
    """Changes when the weights or settings do, without reading gigabytes."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    return repr([(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
