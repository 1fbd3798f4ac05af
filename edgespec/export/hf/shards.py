"""Reads rows from safetensors files. Plain reads keep the weights out of the resident set."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.export.hf.listing import INDEX_NAME, SINGLE_NAME, two_models_refusal
from edgespec.export.hf.settings import read_json
from edgespec.export.hf.views import FloatRows

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_STORED_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


@dataclass(frozen=True)
class ShardTensor(FloatRows):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def rows_of(self, shape: tuple[int, ...], width: int | None) -> "ShardTensor":
        """Checked, and then as rows of this width, or as a vector."""
        self.check(shape)
        size = math.prod(shape)
        return replace(self, shape=(size // width, width) if width else (size,))

    def check(self, shape: tuple[int, ...], byte_type: str | None = None) -> None:
        """It must hold floats, or else bytes of this type."""
        if self.dtype not in (known := [byte_type] if byte_type else list(_STORED_TYPES)):
            raise EdgespecError(
                f"{self.path}: {self.name} is stored as {self.dtype}; "
                f"edgespec reads {', '.join(known)}"
            )
        if self.shape != shape:
            raise EdgespecError(
                f"{self.path}: {self.name} has shape {list(self.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if self.nbytes != math.prod(shape) * np.dtype(_STORED_TYPES.get(self.dtype, "u1")).itemsize:
            raise EdgespecError(f"{self.path} is damaged: {self.name} has the wrong length")

    def read_integers(self, count: int) -> NDArray[np.int64]:
        dtype = {"I64": "<i8", "I32": "<i4"}.get(self.dtype)
        if not dtype or (self.shape, self.nbytes) != ((count,), count * np.dtype(dtype).itemsize):
            raise EdgespecError(f"{self.path}: {self.name} must hold {count} whole numbers")
        return self.read_stored(0, count, dtype).astype(np.int64)

    def read(self, first_row: int, rows: int) -> NDArray[np.float32]:
        stored = self.read_stored(first_row, rows, _STORED_TYPES[self.dtype])
        values: NDArray[np.float32]
        if self.dtype == "BF16":  # the upper half of a float32
            values = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        else:
            values = stored.astype(np.float32, copy=False)
        return self.finite(values)

    def finite(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(values).all():
            raise EdgespecError(f"{self.path}: {self.name} holds NaN or infinite weights")
        return values

    def read_stored(self, first_row: int, rows: int, dtype: str) -> NDArray[Any]:
        stored = np.empty((rows, *self.shape[1:]), dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first_row * (self.nbytes // self.shape[0]))
                if rows and file.readinto(stored.data) != stored.nbytes:
                    raise EdgespecError(f"{self.path} is truncated")
        except OSError as error:
            raise EdgespecError(f"cannot read {self.path}: {error.strerror}") from error
        return stored


def shard_names(index: Path) -> list[str]:
    """The files that an index lists, which must lie in its folder or below."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise EdgespecError(f"{index} has no weight_map")
    for name in weight_map.values():
        if (
            not isinstance(name, str)
            or "\0" in name
            or Path(name).anchor
            or ".." in Path(name).parts
        ):
            raise EdgespecError(f"{index} names a shard outside its folder: {name!r:.80}")
    return sorted(set(weight_map.values()))


def find_tensors(folder: Path) -> dict[str, ShardTensor]:
    if (folder / SINGLE_NAME).exists():
        listed = shard_names(folder / INDEX_NAME) if (folder / INDEX_NAME).exists() else []
        if shards := [name for name in listed if name != SINGLE_NAME and (folder / name).exists()]:
            raise two_models_refusal(folder, shards[0], True)
        return read_header(folder / SINGLE_NAME)
    tensors: dict[str, ShardTensor] = {}
    weight_map = read_json(folder / INDEX_NAME).get("weight_map", {})
    for shard in shard_names(folder / INDEX_NAME):
        for name, tensor in read_header(folder / shard).items():
            if weight_map.get(name, shard) == shard:
                tensors[name] = tensor
    return tensors


def read_header(path: Path) -> dict[str, ShardTensor]:
    if not path.is_file():
        raise EdgespecError(f"{path} is missing")
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise EdgespecError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            length = int.from_bytes(prefix, "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise EdgespecError(f"{path} is truncated or is not a safetensors file")
            header = json.loads(file.read(length))
        tensors = {
            name: _entry(name, path, entry, 8 + length)
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except OSError as error:
        raise EdgespecError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise EdgespecError(f"{path} has a damaged safetensors header") from error
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if needed > size:
        raise EdgespecError(f"{path} is truncated: it has {size} bytes of {needed}")
    return tensors


def _entry(name: str, path: Path, entry: Any, data_offset: int) -> ShardTensor:
    begin, end = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if any(type(number) is not int or number < 0 for number in (begin, end, *shape)):
        raise ValueError(name)
    return ShardTensor(name, path, str(entry["dtype"]), shape, data_offset + begin, end - begin)
