"""Our two grids as Q4_0 and Q8_0, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK
from edgespec.quant import grid


def to_blocks(quantized: grid.Quantized) -> NDArray[np.uint8]:
    """[rows, bytes] of Q4_0 or Q8_0, with the very same values."""
    signed = grid.unpack(quantized).reshape(*quantized.scales.shape, BLOCK)
    levels: NDArray[Any] = signed.view(np.uint8)
    if quantized.precision == "int4":
        levels += 8
        levels = levels[..., : BLOCK // 2] | levels[..., BLOCK // 2 :] << 4
    scales = quantized.scales[..., None].view(np.uint8)
    return np.concatenate([scales, levels], axis=2).reshape(len(levels), -1)


def from_blocks(data: NDArray[np.uint8], kind: str) -> grid.Quantized:
    """The reverse of `to_blocks`."""
    blocks = data.reshape(len(data), -1, 2 + (BLOCK // 2 if kind == "Q4_0" else BLOCK))
    scales, levels = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
    if kind == "Q4_0":
        levels = np.concatenate([levels & 15, levels >> 4], axis=2) - np.uint8(8)
    signed = levels.view(np.int8).reshape(len(data), -1)
    return grid.pack(signed, scales, "int4" if kind == "Q4_0" else "int8")
