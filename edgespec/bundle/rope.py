"""Rope's scalings that checkpoints and GGUF files both describe."""

import math

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Yarn

Frequencies = NDArray[np.float64]  # [pairs]


def slowed(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Each frequency moved towards frequency / factor, by a share clipped to [0, 1]."""
    moved: Frequencies = frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))
    return moved


def yarn_frequencies(yarn: Yarn, pairs: int) -> Frequencies:
    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(yarn.original_context / (turns * math.tau), yarn.theta)

    first, last = pair_that_makes(yarn.beta_fast), pair_that_makes(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    numbers = np.arange(pairs, dtype=np.float64)
    share = (numbers - first) / (last - first or 1e-3)
    return slowed(yarn.theta ** -(numbers / pairs), yarn.factor, share)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
