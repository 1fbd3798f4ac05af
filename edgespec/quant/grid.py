"""Symmetric integer grids with one float16 scale for each block of 32 weights."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK, Precision
from edgespec.errors import EdgespecError

ZERO_POINTS: dict[Precision, int] = {"int4": 8, "int8": 128}
# An int8 level is never -128: kernels that move a sign between operands cannot negate it.
LEVELS: dict[Precision, tuple[int, int]] = {"int4": (-8, 7), "int8": (-127, 127)}


@dataclass(frozen=True)
class Quantized:
    """A matrix as it is stored: weight = (code - zero point) * scale."""

    codes: NDArray[np.uint8]  # [rows, columns], or [rows, columns / 2] with the low nibble first
    scales: NDArray[np.float16]  # [rows, columns / BLOCK]

    @property
    def precision(self) -> Precision:
        return "int8" if self.codes.shape[1] == self.scales.shape[1] * BLOCK else "int4"


def quantize(weights: NDArray[np.float32], precision: Precision) -> Quantized:
    """Round [rows, columns] to the nearest level of each block's grid."""
    rows, columns = weights.shape
    blocks = weights.reshape(rows, columns // BLOCK, BLOCK)
    scales = block_scales(blocks, precision)
    levels = nearest_levels(blocks, scales[..., None], precision)
    return pack(levels.reshape(rows, columns), scales, precision)


def dequantize(quantized: Quantized) -> NDArray[np.float32]:
    levels = unpack(quantized)
    blocks = levels.reshape(*quantized.scales.shape, BLOCK).astype(np.float32)
    blocks *= quantized.scales.astype(np.float32)[..., None]
    return blocks.reshape(levels.shape)


def block_scales(blocks: NDArray[np.float32], precision: Precision) -> NDArray[np.float16]:
    """[..., BLOCK] -> [...]. As in Q4_0, an int4 scale is signed: the extreme is level -8."""
    flat = blocks.reshape(-1, BLOCK)
    extremes = flat[np.arange(len(flat)), np.abs(flat).argmax(axis=1)].reshape(blocks.shape[:-1])
    exact = extremes / -8 if precision == "int4" else np.abs(extremes) / 127
    with np.errstate(over="ignore"):
        scales: NDArray[np.float16] = exact.astype(np.float16)
    if not np.isfinite(scales).all():
        raise EdgespecError(f"a weight of {np.abs(extremes).max():g} does not fit {precision}")
    return scales


def nearest_levels(
    weights: NDArray[np.float32], scales: NDArray[np.float16], precision: Precision
) -> NDArray[np.int8]:
    """Signed levels, for scales that broadcast against the weights."""
    steps = scales.astype(np.float32)
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    levels: NDArray[np.float32] = weights * inverses
    np.rint(levels, out=levels)
    np.clip(levels, *LEVELS[precision], out=levels)
    return levels.astype(np.int8)


def pack(levels: NDArray[np.int8], scales: NDArray[np.float16], precision: Precision) -> Quantized:
    """Store signed levels [rows, columns]."""
    codes = np.ascontiguousarray(levels).view(np.uint8) + np.uint8(ZERO_POINTS[precision])
    if precision == "int4":
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 4).astype(np.uint8)
    return Quantized(codes, scales)


def unpack(quantized: Quantized) -> NDArray[np.int8]:
    """The signed levels [rows, columns]."""
    codes = quantized.codes
    if quantized.precision == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), 2 * codes.shape[1])
    return (codes - np.uint8(ZERO_POINTS[quantized.precision])).view(np.int8)
