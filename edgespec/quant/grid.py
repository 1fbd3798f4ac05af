"""Grids of integer levels, with one scale for each block of 32 weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK, GGUF_UNITS, Precision
from edgespec.bundle.reading import StoredRows
from edgespec.errors import EdgespecError
from edgespec.quant import units

Floats = NDArray[np.float32]

ZERO_POINTS: dict[Precision, int] = {"int4": 8, "int8": 128}


@dataclass(frozen=True)
class Grid:
    levels: tuple[int, ...]
    # The levels on which a block's extreme may land. Past the grid's end, it is clipped.
    extremes: tuple[float, ...]
    error: float  # its squared error on SmolLM2's matrices, as a share of int4's
    most_factor: int = 0  # if not 0, a block's scale is a whole multiple of its unit's

    def snap(self, values: Floats) -> Floats:
        """Each becomes its nearest level, in place."""
        low, high = self.levels[0], self.levels[-1]
        if len(self.levels) > high - low:
            np.clip(np.rint(values, out=values), low, high, out=values)
        else:
            halves = (2 * values - 2 * low).clip(0, 2 * (high - low)).astype(np.intp)
            self._by_halves.take(halves, out=values, mode="clip")
        return values

    @cached_property
    def _by_halves(self) -> Floats:
        """Uneven levels meet on whole and half numbers, so a table of halves is exact."""
        levels = np.array(self.levels, np.float32)
        middles = np.arange(2 * levels[0], 2 * levels[-1] + 1) / 2 + 0.25
        table: Floats = levels[np.abs(middles[:, None] - levels).argmin(axis=1)]
        return table


def _even(half: int, extremes: tuple[float, ...], error: float, most_factor: int = 0) -> Grid:
    return Grid(tuple(range(-half, half)), extremes, error, most_factor)


_IQ4_EXTREMES = (-127.0, -104, -112, -120, -134, -142, -152, 105, 113, 121, 130)
GRIDS: dict[Precision, Grid] = {
    "iq4_xs": Grid(units.IQ4_LEVELS, _IQ4_EXTREMES, 0.82, 31),
    "iq4_nl": Grid(units.IQ4_LEVELS, _IQ4_EXTREMES, 0.8),
    "int4": _even(8, (-8, -7, -7.35, -7.7, -8.3, -8.6, -9, -9.5, 7, 7.4), 1),
    "q5_0": _even(16, (-16, -14.6, -15, -15.35, -15.7, -16.3, -16.6, -17, -17.5, 15), 0.246),
    "q6_k": _even(32, (-32, -30, -30.5, -31, -31.35, -31.7, -32.3, -32.6, -33, 31), 0.06, 127),
    # Never -128: kernels that move a sign between operands cannot negate it.
    "int8": Grid(tuple(range(-127, 128)), (127,), 0.005),
}


@dataclass(frozen=True)
class Quantized:
    """A matrix of int4 or int8 as it is stored: weight = (code - zero point) * scale.

    Of a `gguf_type`, the codes are all of each unit's bytes but its float16 scale.
    """

    codes: NDArray[np.uint8]  # [rows, bytes]. With int4, the low nibble comes first
    scales: NDArray[np.float16]  # [rows, blocks or units]
    gguf_type: Precision | None = None

    @classmethod
    def of(cls, precision: Precision, stored: StoredRows) -> "Quantized":
        values, scales = stored
        if scales is None:
            return cls(*units.split(values, precision), precision)
        return cls(values, scales)

    @property
    def precision(self) -> Precision:
        is_wide = self.codes.shape[1] == self.scales.shape[1] * BLOCK
        return self.gguf_type or ("int8" if is_wide else "int4")

    @property
    def stored(self) -> StoredRows:
        if self.gguf_type:
            return units.join(self.codes, self.scales, self.gguf_type), None
        return self.codes, self.scales


def quantize(weights: Floats, precision: Precision) -> Quantized:
    """Round [rows, columns] to the nearest level of each block's grid of int4 or int8."""
    rows, columns = weights.shape
    blocks = weights.reshape(rows, columns // BLOCK, BLOCK)
    scales = block_scales(blocks, precision)
    levels = nearest_levels(blocks, scales[..., None], precision)
    return pack(levels.reshape(rows, columns), scales, precision)


def dequantize(quantized: Quantized) -> Floats:
    if quantized.gguf_type:
        return units.values(quantized.stored[0], quantized.gguf_type)
    levels = unpack(quantized)
    blocks = levels.reshape(*quantized.scales.shape, BLOCK).astype(np.float32)
    blocks *= quantized.scales.astype(np.float32)[..., None]
    return blocks.reshape(levels.shape)


def as_floats(precision: Precision, stored: StoredRows) -> Floats:
    """Any rows of a bundle."""
    if precision in GGUF_UNITS:
        return units.values(stored[0], precision)
    if precision in GRIDS:
        return dequantize(Quantized.of(precision, stored))
    return stored[0].astype(np.float32)


def block_scales(blocks: Floats, precision: Precision) -> NDArray[np.float16]:
    """[..., BLOCK] -> [...]. As in Q4_0, an int4 scale is signed: the extreme is level -8."""
    flat = blocks.reshape(-1, BLOCK)
    extremes = flat[np.arange(len(flat)), np.abs(flat).argmax(axis=1)].reshape(blocks.shape[:-1])
    exact = extremes / -8 if precision == "int4" else np.abs(extremes) / 127
    with np.errstate(over="ignore"):
        scales: NDArray[np.float16] = exact.astype(np.float16)
    if not np.isfinite(scales).all():
        raise EdgespecError(f"a weight of {np.abs(extremes).max():g} does not fit {precision}")
    return scales


def inverses(scales: NDArray[np.float16] | Floats) -> Floats:
    steps = scales.astype(np.float32)
    found: Floats = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    return found


def nearest_levels(
    weights: Floats, scales: NDArray[np.float16] | Floats, precision: Precision
) -> NDArray[np.int8]:
    """Signed levels, for scales that broadcast against the weights."""
    return GRIDS[precision].snap(weights * inverses(scales)).astype(np.int8)


def pack(
    levels: NDArray[np.int8],
    scales: NDArray[np.float16],
    precision: Precision,
    factors: NDArray[np.int8] | None = None,
) -> Quantized:
    """Store signed levels [rows, columns]. `factors` are by block, where scales are by unit."""
    if precision in GGUF_UNITS:
        return Quantized(units.codes(levels, factors, precision), scales, precision)
    codes = np.ascontiguousarray(levels).view(np.uint8) + np.uint8(ZERO_POINTS[precision])
    if precision == "int4":
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 4).astype(np.uint8)
    return Quantized(codes, scales)


def unpack(quantized: Quantized) -> NDArray[np.int8]:
    """The signed levels [rows, columns] of int4 or int8."""
    codes = quantized.codes
    if quantized.precision == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), 2 * codes.shape[1])
    return (codes - np.uint8(ZERO_POINTS[quantized.precision])).view(np.int8)
