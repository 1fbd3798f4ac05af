"""Opens a bundle, which may have come from anywhere, and reads its tensors."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.checks import check_bundle, size_inside
from edgespec.bundle.manifest import (
    MANIFEST_NAME,
    Adapters,
    Bundle,
    Manifest,
    Precision,
    StoredModel,
)
from edgespec.bundle.parsing import MAX_MANIFEST_BYTES, parse_manifest
from edgespec.errors import EdgespecError
from edgespec.integrity import OpenFile, check_seal, file_digest

_FLOAT_TYPES: dict[Precision, str] = {"f16": "<f2", "f32": "<f4"}
StoredRows = tuple[NDArray[Any], NDArray[np.float16] | None]  # values, and any scales


@dataclasses.dataclass(frozen=True)
class Tensors:
    """A description, and a way to read the tensors that it names: all that `native` needs."""

    description: StoredModel
    read: Callable[[str, slice], StoredRows]
    adapters: Adapters | None = None


def tensors_of(bundle: Bundle, model: StoredModel) -> Tensors:
    adapters = bundle.manifest.adapters_of(model)

    def read(name: str, rows: slice) -> StoredRows:
        owner = adapters if adapters and name in adapters.tensors else model
        return read_tensor(bundle, owner, name, rows)

    return Tensors(model, read, adapters)


def open_bundle(folder: Path) -> Bundle:
    """Check the manifest, every file's size and every tensor's place. No weight is read."""
    bundle = Bundle(folder, read_manifest(folder))
    check_bundle(bundle)
    if bundle.manifest.seal is not None:
        check_seal(folder / MANIFEST_NAME, bundle.manifest.seal)
    return bundle


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    try:
        if not folder.is_dir():
            raise EdgespecError(f"{folder} is not a folder")
        size_inside(folder, MANIFEST_NAME)
        with path.open("rb") as file:
            return parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), str(path))
    except OSError as error:
        raise EdgespecError(f"cannot read {path}: {error.strerror}") from error


def verified(bundle: Bundle) -> Bundle:
    """Refuse a damaged file, and hold the files open, so that the folder may be replaced."""
    if bundle.held:
        return bundle
    held, used = {}, set(bundle.manifest.used_files)
    for name, record in bundle.manifest.files.items():
        file = OpenFile(bundle.folder / name, record.sha256)
        if name in used:
            held[name] = file
    return dataclasses.replace(bundle, held=held)


def verify_hashes(bundle: Bundle) -> list[str]:
    """The names of the files that are damaged or cannot be read."""
    damaged = []
    for name, record in bundle.manifest.files.items():
        try:
            if file_digest(bundle.folder / name, afresh=True) != record.sha256:
                damaged.append(name)
        except OSError:
            damaged.append(name)
    return damaged


def read_tensor(
    bundle: Bundle, model: StoredModel | Adapters, name: str, rows: slice | None = None
) -> StoredRows:
    """Values and scales as stored. Integer values are uint8, and int4 has half the columns."""
    tensor, file = model.tensors[name], bundle.file(model.weights)
    start, stop, step = (rows or slice(None)).indices(tensor.shape[0])
    if step != 1:
        raise ValueError("rows must be consecutive")

    def read(offset: int, size: int, dtype: str) -> NDArray[Any]:
        row_bytes = size // tensor.shape[0]
        row_shape = [row_bytes // np.dtype(dtype).itemsize] * (len(tensor.shape) - 1)
        array = np.empty((max(stop - start, 0), *row_shape), dtype)
        if array.size:
            file.read_into(array.data, offset + start * row_bytes)
        return array

    values = read(tensor.offset, tensor.value_bytes, _FLOAT_TYPES.get(tensor.precision, "u1"))
    if tensor.scales_offset is None:
        return values, None
    return values, read(tensor.scales_offset, tensor.scale_bytes, "<f2")
