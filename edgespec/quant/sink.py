"""Keeps a rounded matrix true to its source on one input: that of a sequence's first token.

Attention rests on that token (Xiao et al., 2024), so its errors reach every later one.
"""

import numpy as np

from edgespec.quant.grid import Floats, Quantized, dequantize
from edgespec.quant.search import LARGEST_SCALE

# Against the other tokens' mean. Their errors average out in attention, while the sink's is the
# same for every query. SmolLM3's values lose about this much more by it.
_SINK_WEIGHT = 16
_FEWEST_BLOCKS = 24  # of a row: the other tokens' error grows by about one part in so many
_SLAB_ROWS = 128


def fit_to_sink(rounded: Quantized, weights: Floats, sink: Floats, importance: Floats) -> Quantized:
    """Moves only the scales, by least squares. `importance` is each input's mean square."""
    scales, blocks = rounded.scales.astype(np.float32), rounded.scales.shape[1]
    if blocks < _FEWEST_BLOCKS:
        return rounded
    sink, importance = sink.reshape(blocks, -1), importance.reshape(blocks, -1)
    for first in range(0, len(scales), _SLAB_ROWS):
        rows = slice(first, first + _SLAB_ROWS)
        values = dequantize(Quantized(rounded.codes[rows], rounded.scales[rows]))
        values = values.reshape(len(values), blocks, -1)
        parts = np.einsum("rbi,bi->rb", values, sink)
        missed = weights[rows] @ sink.ravel() - parts.sum(axis=1)
        # What stretching a block does for the sink, over what it costs the other tokens.
        yields = parts / (np.einsum("rbi,bi->rb", values * values, importance) + 1e-30)
        shares = missed / (1 / _SINK_WEIGHT + (yields * parts).sum(axis=1))
        scales[rows] *= 1 + yields * shares[:, None]
    return Quantized(rounded.codes, scales.clip(-LARGEST_SCALE, LARGEST_SCALE).astype(np.float16))
