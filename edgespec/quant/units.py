"""Lays levels out as GGUF's types do: in units of 1 or 8 blocks, each with a float16 scale."""

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK, GGUF_UNITS, Precision

Bytes = NDArray[np.uint8]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_CODES = np.zeros(256, np.uint8)  # by a level's byte
_IQ4_CODES[list(IQ4_LEVELS)] = range(16)


def codes(levels: NDArray[np.int8], factors: NDArray[np.int8] | None, kind: Precision) -> Bytes:
    """[rows, columns] and [rows, blocks] -> [rows, bytes]: the units without their scales."""
    each = np.ascontiguousarray(levels).view(np.uint8).reshape(-1, GGUF_UNITS[kind][0])
    if kind == "q5_0":
        each = each + np.uint8(16)
        parts = [_packed(each >> 4, 1, 1), _packed(each & 15, 4, BLOCK // 2)]
    elif kind == "q6_k":
        assert factors is not None
        each = each + np.uint8(32)
        by_halves = np.repeat(factors.reshape(len(each), -1), 2, axis=1)  # it has one for each 16
        parts = [_packed(each & 15, 4, 64), _packed(each >> 4, 2, 32), by_halves.view(np.uint8)]
    else:
        parts = [_packed(_IQ4_CODES[each], 4, BLOCK // 2)]
        if factors is not None:
            biased = (factors.reshape(len(each), -1) + 32).view(np.uint8)
            parts[:0] = _packed(biased >> 4, 2, 1), _packed(biased & 15, 4, 1)
    return np.hstack(parts).reshape(len(levels), -1)


def join(codes: Bytes, scales: NDArray[np.float16], kind: Precision) -> Bytes:
    parts = [scales[..., None].copy().view(np.uint8), codes.reshape(*scales.shape, -1)]
    return np.concatenate(parts[:: -1 if kind == "q6_k" else 1], axis=2).reshape(len(codes), -1)


def split(data: Bytes, kind: Precision) -> tuple[Bytes, NDArray[np.float16]]:
    """The reverse of `join`."""
    each = data.reshape(len(data), -1, GGUF_UNITS[kind][1])
    scales, rest = np.split(np.roll(each, 2, axis=2) if kind == "q6_k" else each, [2], axis=2)
    return rest.reshape(len(data), -1), scales.copy().view(np.float16)[..., 0]


def values(data: Bytes, kind: Precision) -> NDArray[np.float32]:
    import gguf  # slow to import

    return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[kind.upper()]), np.float32)


def _packed(fields: NDArray[np.integer], bits: int, stride: int) -> Bytes:
    """A byte holds fields that lie `stride` apart, the first in its low bits."""
    groups = fields.reshape(len(fields), -1, 8 // bits, stride)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    packed: Bytes = np.bitwise_or.reduce(groups << shifts, axis=2)
    return packed.reshape(len(fields), -1)
