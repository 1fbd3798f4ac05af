"""A GGUF file's tensors as they are stored, under the names and in the row order of a bundle."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.layout import Shape, is_optional
from edgespec.bundle.manifest import StoredModel, Tensor
from edgespec.bundle.reading import StoredRows, Tensors
from edgespec.errors import EdgespecError
from edgespec.gguf import layout, names
from edgespec.gguf.header import NATIVE_TYPES, GgufHeader, GgufTensor
from edgespec.integrity import OpenFile

FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# A draft takes these from its target, and an assistant's clusters are not used.
_UNUSED = re.compile(r"rope_|masked_embd_|blk\.\d+\.nextn\.(embed_tokens|shared_head_head)\.")


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a stored tensor, which are one of ours."""

    name: str
    tensor: GgufTensor
    shape: Shape
    file: OpenFile
    first_row: int = 0
    places: NDArray[np.intp] | None = None  # of the bundle's rows, where the file has another order
    factor: float = 1.0  # of a vector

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
        values = values.astype(np.float32, copy=False)
        return self.checked(values if self.factor == 1 else values * np.float32(self.factor))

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


def architecture_of(header: GgufHeader) -> Architecture:
    architecture = layout.read_architecture(header, _rope_divisors(header))
    if (tokens := len(header.get("tokenizer.ggml.tokens", list))) != architecture.vocabulary:
        raise header.damage(f"it has {tokens} tokens, but {architecture.vocabulary} embeddings")
    return architecture


def find_rows(header: GgufHeader, a: Architecture, shapes: Mapping[str, Shape]) -> dict[str, Rows]:
    """Refuses a file that has anything more, or less, than these tensors."""
    files = {path: OpenFile(path) for path in header.parts}
    kind, found = header.get("general.architecture", str), {}
    by_source: dict[str, list[str]] = {}
    for name in shapes:
        own = names.gguf_name(kind, name, a)
        if source := next(
            (n for n in (own, names.fused_name(name, a)) if n in header.tensors), None
        ):
            by_source.setdefault(source, []).append(name)
        elif not is_optional(name):
            raise header.damage(f"it lacks {own}")
    for source, ours in by_source.items():
        own_shapes = [names.stored_shape(name, shapes[name], a) for name in ours]
        tensor, first_row = _flattened(header, source, own_shapes, shapes[ours[0]][1:]), 0
        for name, own_shape in zip(ours, own_shapes, strict=True):
            shape, factor = shapes[name], names.stored_factor(name, a, layout.logit_scale(header))
            order = names.row_order(kind, name, shape[0], a)
            places, step = None if order is None else np.argsort(order), shape[0]
            if len(own_shape) == 3 and len(ours) > 1:  # each expert has its rows of both in turn
                rows, step = np.arange(shape[0]), own_shape[1]
                places = rows + rows // step * step
            found[name] = Rows(source, tensor, shape, files[tensor.path], first_row, places, factor)
            first_row += step
    for source in header.tensors.keys() - by_source.keys():
        if not _is_unused(source, a):
            raise EdgespecError(
                f"{header.path} has the tensor {source!a:.80}, which edgespec lacks"
            )
    return {name: found[name] for name in shapes if name in found}


def _is_unused(source: str, a: Architecture) -> bool:
    if block := re.match(r"blk\.(\d{1,6})\.(attn_[kv][._])?", source):
        index = int(block[1])
        if index >= len(a.layers) + bool(a.mtp) and a.gated_attention:  # only the first drafts
            return True
        if block[2] and index in a.attention.keys() - a.cached.keys():
            return True
    return bool(_UNUSED.match(source))


def native_tensors(
    header: GgufHeader, name: str, architecture: Architecture, shapes: Mapping[str, Shape]
) -> Tensors:
    """With a 16-bit cache, since nothing has measured which layers fewer bits would harm."""
    found = find_rows(header, architecture, shapes)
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


def _rope_divisors(header: GgufHeader) -> NDArray[np.float32] | None:
    for name in (name for name in layout.ROPE_DIVISORS if name in header.tensors):
        if len(shape := header.tensors[name].shape) != 1:
            raise header.damage(f"{name} is no vector")
        tensor = _flattened(header, name, [shape], ())
        return Rows(name, tensor, shape, OpenFile(tensor.path)).read_floats(slice(None))
    return None


def _flattened(header: GgufHeader, name: str, parts: list[Shape], row: Shape) -> GgufTensor:
    """As rows of that shape. It must hold just these parts, one's rows after another's."""
    tensor, axis = header.tensors[name], len(parts[0]) // 3
    wanted = (*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])
    if 0 in tensor.shape or (not row and tensor.kind not in FLOATS):
        raise header.damage(f"{name} is empty, or is a quantised vector")
    if [n for n in tensor.shape if n > 1] != [n for n in wanted if n > 1] or (
        row and tensor.shape[-1:] != row
    ):
        raise header.damage(f"{name} has shape {list(tensor.shape)}, not {list(wanted)}")
    return dataclasses.replace(tensor, shape=(math.prod(wanted) // math.prod(row), *row))
