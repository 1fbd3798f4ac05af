"""A checkpoint's stored tensors, seen in the shape and order of ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.quant.grid import Quantized
from edgespec.quant.search import Floats

Order = NDArray[np.intp]


class StoredRows(Protocol):
    """A matrix's rows, or a vector's values."""

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        """Its type's name and bits a weight, unless rounding it is no worse than for floats."""

    def read(self, first_row: int, rows: int) -> Floats: ...

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        """None unless it is on one of our own grids."""

    def read_blocks(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        """Of MXFP4 alone: its blocks, as GGUF lays them out."""


class FloatRows:
    """For what is on no grid."""

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        return None

    def read_exactly(self, first_row: int, rows: int) -> Quantized | None:
        return None

    def read_blocks(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        raise NotImplementedError("only MXFP4 has such blocks")


@dataclass(frozen=True)
class Mapped(FloatRows):
    stored: StoredRows
    change: Callable[[Floats], Floats]

    def read(self, first_row: int, rows: int) -> Floats:
        return self.change(self.stored.read(first_row, rows))


@dataclass(frozen=True)
class Picked(FloatRows):
    """Row i is the stored row `place(i)`. Neighbours must lie near each other."""

    stored: StoredRows
    place: Callable[[Order], Order]

    @property
    def quantized_as(self) -> tuple[str, float] | None:
        return self.stored.quantized_as

    def read(self, first_row: int, rows: int) -> Floats:
        first, count, places = self._span(first_row, rows)
        return self.stored.read(first, count)[places]

    def read_blocks(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        first, count, places = self._span(first_row, rows)
        return self.stored.read_blocks(first, count)[places]

    def _span(self, first_row: int, rows: int) -> tuple[int, int, Order]:
        places = self.place(np.arange(first_row, first_row + rows))
        first, last = (int(places.min()), int(places.max())) if rows else (0, -1)
        return first, last + 1 - first, places - first


@dataclass(frozen=True)
class Stacked(FloatRows):
    """One expert's rows after another's."""

    experts: Sequence[StoredRows]
    rows_each: int

    def read(self, first_row: int, rows: int) -> Floats:
        pieces, end = list[Floats](), first_row + rows
        while first_row < end or not pieces:
            expert, start = divmod(first_row, self.rows_each)
            count = min(self.rows_each - start, end - first_row)
            pieces.append(self.experts[expert].read(start, count))
            first_row += count
        return np.concatenate(pieces)


@dataclass(frozen=True)
class Transposed(FloatRows):
    """Of some stored rows, which become its columns."""

    stored: StoredRows
    first_row: int
    rows: int

    def read(self, first_row: int, rows: int) -> Floats:
        whole = self.stored.read(self.first_row, self.rows)
        return np.ascontiguousarray(whole[:, first_row : first_row + rows].T)
