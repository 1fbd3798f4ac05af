"""The backends' rounded caches in numpy, and the choice of each layer's bits."""

from collections.abc import Sequence

import numpy as np

from edgespec.bundle.layout import EIGHT_BIT_SHARE
from edgespec.quant.search import Floats

_LEVELS = np.array([6, 18, 30, 43, 58, 74, 95, 126], np.float32) / 46  # in deviations
_SMALLEST_ROTATION = 16
_HEADROOM = 1.5  # fixed scales must allow for higher peaks than the calibration text has


def through_four_bits(heads: Floats) -> Floats:
    """[..., head_dim], as attention will read it back."""
    x = _rotated(heads)
    deviations = np.sqrt(np.square(x).mean(axis=-1, keepdims=True)) + 1e-20
    codes = np.searchsorted((_LEVELS[1:] + _LEVELS[:-1]) / 2, np.abs(x) / deviations)
    levels = np.copysign(_LEVELS[codes], x)
    along = (x * levels).sum(axis=-1, keepdims=True) + 1e-20
    return _rotated(levels * (np.square(x).sum(axis=-1, keepdims=True) / along))


def through_eight_bits(heads: Floats) -> Floats:
    """As on `native`, with a scale for each token and head."""
    x = _rotated(heads)
    steps = np.abs(x).max(axis=-1, keepdims=True) / 127 + 1e-20
    return _rotated(np.rint(x / steps) * steps)


def fixed_steps(peaks: Floats) -> Floats:
    """Of ONNX Runtime's 8-bit cache, which has one scale a channel."""
    steps: Floats = np.asarray((peaks * _HEADROOM + 1e-6) / 127, np.float32)
    return steps


def through_fixed(heads: Floats, peaks: Floats) -> Floats:
    rounded: Floats = np.rint(heads / fixed_steps(peaks)) * fixed_steps(peaks)
    return rounded


def allocate_bits(harms: Sequence[tuple[float, float]]) -> tuple[tuple[int, int], ...]:
    """8 bits for the keys or values that 4 bits harm most, as far as the budget goes."""
    flat = np.ravel(harms)
    bits = np.full(len(flat), 4)
    bits[np.argsort(-flat, kind="stable")[: int(EIGHT_BIT_SHARE * len(flat))]] = 8
    return tuple((key, value) for key, value in bits.reshape(-1, 2).tolist())


def _rotated(heads: Floats) -> Floats:
    size = heads.shape[-1] & -heads.shape[-1]
    if size < _SMALLEST_ROTATION:
        return heads
    indices = np.arange(size)
    hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices) / size**0.5
    rotated: Floats = heads.reshape(-1, size) @ hadamard.astype(np.float32)
    return rotated.reshape(heads.shape)
