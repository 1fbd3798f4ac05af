"""A GGUF file's tensors as they are stored, under the names and in the row order of a bundle."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.layout import Shape, is_optional, tensor_shapes
from edgespec.bundle.manifest import Architecture, StoredModel, Tensor
from edgespec.bundle.reading import StoredRows, Tensors
from edgespec.errors import EdgespecError
from edgespec.gguf import layout
from edgespec.gguf.header import NATIVE_TYPES, GgufHeader, GgufTensor
from edgespec.integrity import OpenFile

FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_FUSED = {"q": "attn_qkv", "k": "attn_qkv", "v": "attn_qkv", "gate": "ffn_up"}


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a stored tensor, which are one of ours."""

    name: str
    tensor: GgufTensor
    shape: Shape
    file: OpenFile
    first_row: int = 0
    places: NDArray[np.intp] | None = None  # of the bundle's rows, where the file has another order

    @property
    def row_bytes(self) -> int:
        return self.tensor.nbytes // self.tensor.shape[0]

    def read_bytes(self, rows: slice) -> NDArray[np.uint8]:
        start, stop, _ = rows.indices(self.shape[0])
        places = None if self.places is None or stop <= start else self.places[rows]
        if places is not None:
            start, stop = int(places.min()), int(places.max()) + 1
        data = np.empty((max(stop - start, 0), self.row_bytes), np.uint8)
        if data.size:
            offset = self.tensor.offset + (self.first_row + start) * self.row_bytes
            self.file.read_into(data.data, offset)
        return data if places is None else data[places - start]

    def read_floats(self, rows: slice) -> NDArray[np.float32]:
        """Of a tensor that is stored as floats."""
        values = self.read_bytes(rows).view(FLOATS[self.tensor.kind]).reshape(-1, *self.shape[1:])
        if self.tensor.kind == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return self.checked(values.astype(np.float32, copy=False))

    def checked(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(values).all():
            raise EdgespecError(
                f"{self.tensor.path} is damaged: {self.name} holds NaN or infinite weights"
            )
        return values


@dataclass(frozen=True, kw_only=True)
class _Matrix(Tensor):
    """In one of GGUF's types, for which a bundle has no precision."""

    kind: str
    size: int

    @property
    def format(self) -> str:
        return self.kind

    @property
    def nbytes(self) -> int:
        return self.size


def find_rows(header: GgufHeader) -> tuple[Architecture, dict[str, Rows]]:
    """Refuses a file that has anything more, or less, than a model that edgespec knows."""
    files = {path: OpenFile(path) for path in header.parts}
    architecture = layout.read_architecture(header, _rope_divisors(header, files))
    if (tokens := len(header.get("tokenizer.ggml.tokens", list))) != architecture.vocabulary:
        raise header.damage(f"it has {tokens} tokens, but {architecture.vocabulary} embeddings")
    kind, found = header.get("general.architecture", str), {}
    taken: dict[str, Shape] = {}  # of each stored tensor, so far
    for name, shape in tensor_shapes(architecture).items():
        source = layout.gguf_name(name)
        fused = _FUSED.get(name.rpartition(".")[2].removesuffix("_bias"))
        if source not in header.tensors and fused:
            block, layer, _, suffix = source.split(".")
            source = f"{block}.{layer}.{fused}.{suffix}"
        if source not in header.tensors:
            if is_optional(name):
                continue
            raise header.damage(f"it lacks {layout.gguf_name(name)}")
        tensor, first_row = _usable(header, source), taken.get(source, (0,))[0]
        taken[source] = (first_row + shape[0], *shape[1:])
        if taken[source][0] > tensor.shape[0]:
            raise _wrong_shape(header, source, taken[source])
        order = layout.row_order(kind, name, shape[0], architecture)
        places = None if order is None else np.argsort(order)
        found[name] = Rows(source, tensor, shape, files[tensor.path], first_row, places)
    for source, tensor in header.tensors.items():
        if source not in taken and not source.startswith("rope_"):
            raise EdgespecError(
                f"{header.path} has the tensor {source!a:.80}, which edgespec lacks"
            )
        if taken.get(source, tensor.shape) != tensor.shape:
            raise _wrong_shape(header, source, taken[source])
    return architecture, found


def native_tensors(header: GgufHeader, name: str) -> Tensors:
    """With a 16-bit cache, since nothing has measured which layers fewer bits would harm."""
    architecture, found = find_rows(header)
    if rare := {rows.tensor.kind for rows in found.values()}.difference(NATIVE_TYPES):
        raise EdgespecError(
            f"{header.path} has weights of {' and '.join(sorted(rare))}, "
            "for which edgespec has no kernels"
        )
    tensors = {name: _described(rows) for name, rows in found.items()}
    kv_bits = ((16, 16),) * len(architecture.layers)

    def read(name: str, rows: slice) -> StoredRows:
        stored = found[name]
        return stored.read_bytes(rows) if len(stored.shape) == 2 else stored.read_floats(rows), None

    return Tensors(StoredModel(name, architecture, header.path.name, tensors, {}, kv_bits), read)


def _described(rows: Rows) -> Tensor:
    plain = Tensor("f32", rows.shape, rows.tensor.offset)
    if len(rows.shape) == 1:
        return plain
    size = rows.row_bytes * rows.shape[0]
    return _Matrix(**dataclasses.asdict(plain), kind=rows.tensor.kind, size=size)


def _rope_divisors(
    header: GgufHeader, files: Mapping[Path, OpenFile]
) -> NDArray[np.float32] | None:
    for name in (name for name in layout.ROPE_DIVISORS if name in header.tensors):
        if len((tensor := _usable(header, name)).shape) != 1:
            raise header.damage(f"{name} is no vector")
        return Rows(name, tensor, tensor.shape, files[tensor.path]).read_floats(slice(None))
    return None


def _usable(header: GgufHeader, name: str) -> GgufTensor:
    tensor = header.tensors[name]
    if 0 in tensor.shape or (len(tensor.shape) == 1 and tensor.kind not in FLOATS):
        raise header.damage(f"{name} is empty, or is a quantised vector")
    return tensor


def _wrong_shape(header: GgufHeader, name: str, wanted: Shape) -> EdgespecError:
    return header.damage(f"{name} has shape {list(header.tensors[name].shape)}, not {list(wanted)}")
