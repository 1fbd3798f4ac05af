"""Chooses each block's scale by the error that it causes, weighted by input importance."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK, GGUF_UNITS, Precision
from edgespec.quant import grid

Floats = grid.Floats

_SCALING_POWERS = (0.0, 0.1, 0.2, 0.3, 0.4)
_SAMPLED_ROWS = 256
_SLAB_ROWS = 2048  # a block of these stays in the L2 cache
_MOST_THREADS = 4  # more would only queue for the interpreter's lock
LARGEST_SCALE = float(np.finfo(np.float16).max)
_LEAST_SCALE = float(np.finfo(np.float16).smallest_subnormal)


def best_scales(
    block: Floats, importance: Floats, precision: Precision = "int4"
) -> NDArray[np.float16]:
    """[BLOCK, rows] and [BLOCK] -> [rows]. Each trial rounds, then refits by least squares."""
    highest, lowest = block.max(axis=0), block.min(axis=0)
    extremes = np.where(highest > -lowest, highest, lowest)
    unit = block / np.where(np.abs(extremes) > 1e-20, extremes, np.float32(1))
    weights = (importance / max(float(importance.max()), 1e-30) + 1e-6).astype(np.float32)[:, None]
    levels, weighted = np.empty_like(unit), np.empty_like(unit)
    best_fit, best = np.zeros_like(extremes), np.zeros_like(extremes)
    for extreme_level in grid.GRIDS[precision].extremes:
        grid.GRIDS[precision].snap(np.multiply(unit, extreme_level, out=levels))
        np.multiply(levels, weights, out=weighted)
        along = np.einsum("ir,ir->r", weighted, unit)
        scale = along / (np.einsum("ir,ir->r", weighted, levels) + 1e-20)
        fit = scale * along  # the weighted error is a constant less this
        best = np.where(fit > best_fit, scale, best)
        best_fit = np.maximum(fit, best_fit)
    scales: Floats = np.clip(best * extremes, -LARGEST_SCALE, LARGEST_SCALE)
    return scales.astype(np.float16)


class Scales:
    """Those of one matrix, chosen a block of inputs at a time, in any order."""

    def __init__(self, weights: Floats, precision: Precision) -> None:
        self._precision, self._grid = precision, grid.GRIDS[precision]
        rows, columns = weights.shape
        self._scales = np.empty((rows, columns // BLOCK), np.float16)
        self._factors = None
        if most := self._grid.most_factor:
            units = weights.reshape(rows, -1, GGUF_UNITS[precision][0])
            largest = np.maximum(units.max(axis=2), -units.min(axis=2))
            steps = largest / (most * self._grid.levels[-1])
            # Many are subnormal, and rounding one down would clip its unit's largest weights.
            steps = np.ceil(steps / _LEAST_SCALE) * _LEAST_SCALE
            self._scales = steps.clip(max=LARGEST_SCALE).astype(np.float16)
            self._factors = np.empty((rows, columns // BLOCK), np.int8)

    def choose(self, rows: slice, index: int, block: Floats, importance: Floats) -> Floats:
        """For these rows' block of that index, as `best_scales` takes it."""
        found = best_scales(block, importance, self._precision)
        if self._factors is None:
            self._scales[rows, index] = found
            return found.astype(np.float32)
        unit = self._scales[rows, index * BLOCK // GGUF_UNITS[self._precision][0]]
        most = self._grid.most_factor
        lower = np.floor(found * grid.inverses(unit)).clip(-most - 1, most - 1)

        def error(steps: Floats) -> Floats:
            missed = self._grid.snap(block * grid.inverses(steps)) * steps - block
            total: Floats = np.einsum("i,ir,ir->r", importance, missed, missed)
            return total

        factors: Floats = lower + (error((lower + 1) * unit) < error(lower * unit))
        self._factors[rows, index] = factors
        return factors * unit

    def with_levels(self, levels: NDArray[np.int8]) -> grid.Quantized:
        return grid.pack(levels, self._scales, self._precision, self._factors)


def quantize_weighted(
    weights: Floats, importance: Floats, threads: int = 1, precision: Precision = "int4"
) -> grid.Quantized:
    """[rows, columns]. `importance` is each input's mean square."""
    rows, columns = weights.shape
    scales, levels = Scales(weights, precision), np.empty((rows, columns), np.int8)

    def round_blocks(index: int) -> None:
        inputs = slice(index * BLOCK, (index + 1) * BLOCK)
        for first in range(0, rows, _SLAB_ROWS):
            slab = slice(first, first + _SLAB_ROWS)
            block = weights[slab, inputs].copy().T.copy()
            steps = scales.choose(slab, index, block, importance[inputs])
            levels[slab, inputs] = grid.nearest_levels(block, steps, precision).T

    with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
        list(pool.map(round_blocks, range(columns // BLOCK)))
    return scales.with_levels(levels)


def channel_scales(weights: Floats, importance: Floats) -> Floats:
    """Factors for the columns that give important inputs a finer share of their block's grid.

    After AWQ (Lin et al., 2024), with the error predicted from the blocks' steps.
    """
    importance = importance / max(float(np.median(importance)), 1e-30) + 1e-3
    sample = np.abs(weights[:: max(1, len(weights) // _SAMPLED_ROWS)]).T.copy()
    sizes = np.square(sample).mean(axis=1)
    sizes = sizes / max(float(np.median(sizes)), 1e-30) + 1e-3

    def expected_error(scales: Floats) -> float:
        steps = (sample * scales[:, None]).reshape(-1, BLOCK, sample.shape[1]).max(axis=1)
        by_block = (importance / scales**2).reshape(-1, BLOCK).sum(axis=1)
        return float(np.square(steps).sum(axis=1) @ by_block)

    trials = (
        np.clip(importance**a / sizes**b, 1 / 16, 16).astype(np.float32)
        for a in _SCALING_POWERS
        for b in _SCALING_POWERS
    )
    best: Floats = min(trials, key=expected_error)
    return best
