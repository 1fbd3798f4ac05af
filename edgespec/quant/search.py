"""Chooses each block's 4-bit scale by the error that it causes, weighted by input importance."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK
from edgespec.quant import grid

Floats = NDArray[np.float32]

# The level on which a block's extreme may land. Past -8 it is clipped; 7 uses the shorter side.
_EXTREME_LEVELS = (-8.0, -7.0, -7.35, -7.7, -8.3, -8.6, -9.0, -9.5, 7.0, 7.4)
_SCALING_POWERS = (0.0, 0.1, 0.2, 0.3, 0.4)
_SAMPLED_ROWS = 256
_SLAB_ROWS = 2048  # a block of these stays in the L2 cache
_MOST_THREADS = 4  # more would only queue for the interpreter's lock
_LARGEST_SCALE = float(np.finfo(np.float16).max)


def best_scales(block: Floats, importance: Floats) -> NDArray[np.float16]:
    """[BLOCK, rows] and [BLOCK] -> [rows]. Each trial rounds, then refits by least squares."""
    highest, lowest = block.max(axis=0), block.min(axis=0)
    extremes = np.where(highest > -lowest, highest, lowest)
    unit = block / np.where(np.abs(extremes) > 1e-20, extremes, np.float32(1))
    weights = (importance / max(float(importance.max()), 1e-30) + 1e-6).astype(np.float32)[:, None]
    levels, weighted = np.empty_like(unit), np.empty_like(unit)
    best_fit, best = np.zeros_like(extremes), np.zeros_like(extremes)
    for extreme_level in _EXTREME_LEVELS:
        np.rint(np.multiply(unit, extreme_level, out=levels), out=levels)
        np.clip(levels, *grid.LEVELS["int4"], out=levels)
        np.multiply(levels, weights, out=weighted)
        along = np.einsum("ir,ir->r", weighted, unit)
        scale = along / (np.einsum("ir,ir->r", weighted, levels) + 1e-20)
        fit = scale * along  # the weighted error is a constant less this
        best = np.where(fit > best_fit, scale, best)
        best_fit = np.maximum(fit, best_fit)
    scales: Floats = np.clip(best * extremes, -_LARGEST_SCALE, _LARGEST_SCALE)
    return scales.astype(np.float16)


def quantize_weighted(weights: Floats, importance: Floats, threads: int = 1) -> grid.Quantized:
    """[rows, columns] to int4. `importance` is each input's mean square."""
    rows, columns = weights.shape
    scales = np.empty((rows, columns // BLOCK), np.float16)
    levels = np.empty((rows, columns), np.int8)

    def round_blocks(index: int) -> None:
        inputs = slice(index * BLOCK, (index + 1) * BLOCK)
        for first in range(0, rows, _SLAB_ROWS):
            slab = slice(first, first + _SLAB_ROWS)
            block = weights[slab, inputs].copy().T.copy()
            scales[slab, index] = found = best_scales(block, importance[inputs])
            levels[slab, inputs] = grid.nearest_levels(block, found, "int4").T

    with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
        list(pool.map(round_blocks, range(columns // BLOCK)))
    return grid.pack(levels, scales, "int4")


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
