"""Writes a model's weight file a slab of rows at a time, so that memory does not grow with it."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.layout import (
    ALIGNMENT,
    MATRIX_PRECISIONS,
    TRIMMED_HEAD,
    Shape,
    head_name,
    is_delicate,
    tables,
    tensor_shapes,
)
from edgespec.bundle.manifest import GGUF_UNITS, Precision, StoredModel, Tensor
from edgespec.bundle.reading import StoredRows, Tensors
from edgespec.device import default_threads
from edgespec.errors import EdgespecError, UsageError
from edgespec.quant import grid

Progress = Callable[[int, int], None]  # bytes written, bytes in all
# (tensor name, which of its rows, those rows, their grid). Slabs come in order.
Quantizer = Callable[[str, slice, NDArray[np.float32], Precision], grid.Quantized]

SLAB_WEIGHTS = 1 << 22
_MOST_THREADS, _SLABS_AHEAD = 4, 32


class WeightSource(Protocol):
    """What writing a model needs of a checkpoint."""

    @property
    def name(self) -> str: ...

    @property
    def architecture(self) -> Architecture: ...

    @property
    def tensor_names(self) -> Sequence[str]: ...

    def read(self, name: str, rows: slice | None = None) -> NDArray[np.float32]: ...


class BlockSource(Protocol):
    def read_blocks(self, name: str, rows: slice) -> NDArray[np.uint8]:
        """Of a matrix that is stored as MXFP4."""


def rounding_bytes() -> int:
    """The memory of a process that writes weights, its tokenizer aside."""
    return (130 + 70 * min(default_threads(), _MOST_THREADS)) * 10**6


def round_to_nearest(
    name: str, rows: slice, weights: NDArray[np.float32], precision: Precision
) -> grid.Quantized:
    try:
        return grid.quantize(weights, precision)
    except EdgespecError as error:
        raise EdgespecError(f"{name}: {error}") from error


def place_tensors(
    source: WeightSource,
    precision: Precision,
    precisions: Mapping[str, Precision],
    trimmed_rows: int | None,
) -> dict[str, Tensor]:
    """Give each tensor its precision and its place in the file."""
    present = set(source.tensor_names)
    shapes = {name: s for name, s in tensor_shapes(source.architecture).items() if name in present}
    chosen = {name: precision for name, shape in shapes.items() if len(shape) == 2}
    if trimmed_rows is not None:
        shapes[TRIMMED_HEAD] = (trimmed_rows, source.architecture.hidden)
        chosen[TRIMMED_HEAD] = precisions.get(head_name(source.tensor_names), precision)
    if unknown := precisions.keys() - chosen.keys():
        raise UsageError(f"{source.name} has no matrix named {min(unknown)}")
    chosen |= {**precisions, **dict.fromkeys(filter(is_delicate, chosen), "f16")}
    if unfit := set(chosen.values()).difference(MATRIX_PRECISIONS, GGUF_UNITS):
        raise UsageError(f"weights can be {', '.join(MATRIX_PRECISIONS)}, not {min(unfit)}")
    return place_in_order(shapes, chosen)


def widened_when_calibrated(tensor_names: Container[str]) -> dict[str, Precision]:
    """The tables that are only looked up, whose bits cost no time."""
    return {name: "int8" for name in tables(tensor_names) if name != head_name(tensor_names)}


def widened_when_plain(tensor_names: Container[str]) -> dict[str, Precision]:
    """The matrices that rounding to 4 bits harms most, if nothing is calibrated."""
    return dict.fromkeys((*tables(tensor_names), head_name(tensor_names)), "int8")


def place_in_order(
    shapes: Mapping[str, Shape], precisions: Mapping[str, Precision]
) -> dict[str, Tensor]:
    """Those with no precision are f32."""
    tensors, end = {}, 0
    for name, shape in shapes.items():
        tensors[name] = _place(precisions.get(name, "f32"), shape, end)
        end = _end(tensors[name])
    return tensors


def write_weights(
    path: Path,
    tensors: Mapping[str, Tensor],
    read: Callable[[str, slice], StoredRows],
    progress: Progress = lambda done, total: None,
    *,
    in_order: bool = True,
) -> None:
    """Unless slabs must be read `in_order`, several threads read them."""
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    slabs = [(name, rows) for name, tensor in tensors.items() for rows in slabs_of(tensor.shape)]
    threads = 1 if in_order else min(default_threads(), _MOST_THREADS)
    with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:
        mapping = map if in_order else pool.map
        for first in range(0, len(slabs), _SLABS_AHEAD):
            batch = slabs[first : first + _SLABS_AHEAD]
            arrays = mapping(read, *zip(*batch, strict=True))
            for (name, rows), stored in zip(batch, arrays, strict=True):
                done += _write_slab(file, name, tensors[name], rows, stored)
                progress(done, total)


def slabs_of(shape: Shape) -> list[slice]:
    count = shape[0]
    step = max(SLAB_WEIGHTS // shape[-1], 1) if len(shape) == 2 else count
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _write_slab(file: BinaryIO, name: str, tensor: Tensor, rows: slice, stored: StoredRows) -> int:
    places = (tensor.offset, tensor.value_bytes), (tensor.scales_offset, tensor.scale_bytes)
    written = 0
    for (offset, size), array in zip(places, stored, strict=True):
        if offset is None or array is None:
            continue
        row_bytes = size // tensor.shape[0]
        if array.nbytes != row_bytes * (rows.stop - rows.start):
            raise ValueError(f"a slab of {name} has the wrong size")
        file.seek(offset + row_bytes * rows.start)
        written += file.write(np.ascontiguousarray(array).data)
    return written


def encoding(
    tensors: Mapping[str, Tensor],
    read: Callable[[str, slice], NDArray[np.float32]],
    quantize: Quantizer,
) -> Callable[[str, slice], StoredRows]:
    """Reads float rows as these tensors store them."""

    def encoded(name: str, rows: slice) -> StoredRows:
        weights, precision = read(name, rows), tensors[name].precision
        if precision in grid.GRIDS:
            return quantize(name, rows, weights, precision).stored
        if precision == "f32":
            return weights, None
        largest = max(weights.max(), -weights.min())
        if not largest <= np.finfo(np.float16).max:
            raise EdgespecError(f"{name}: a weight of {largest:g} does not fit f16")
        return weights.astype(np.float16), None

    return encoded


def rounded_as_read(
    source: str,
    architecture: Architecture,
    shapes: Mapping[str, Shape],
    precisions: Mapping[str, Precision],
    read: Callable[[str, slice], NDArray[np.float32]],
) -> Tensors:
    """For what is run without being stored."""
    placed, kv_bits = place_in_order(shapes, precisions), ((16, 16),) * len(architecture.layers)
    model = StoredModel(source, architecture, "", placed, {}, kv_bits)
    return Tensors(model, encoding(placed, read, round_to_nearest))


def _place(precision: Precision, shape: Shape, offset: int) -> Tensor:
    tensor = Tensor(precision, shape, offset)
    if precision in grid.ZERO_POINTS:
        return dataclasses.replace(tensor, scales_offset=_end(tensor))
    return tensor


def _end(tensor: Tensor) -> int:
    end = tensor.offset + tensor.value_bytes
    if tensor.scales_offset is not None:
        end = tensor.scales_offset + tensor.scale_bytes
    return end + -end % ALIGNMENT
