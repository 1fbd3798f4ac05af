"""95% intervals."""

import math
from collections.abc import Sequence

import numpy as np

from edgespec.report.quality.figures import Estimate

_Z = 1.959964
_RESAMPLES = 2000


def wilson(successes: int, trials: int) -> Estimate:
    share, weight = successes / trials, _Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(centre - half, 0.0), min(centre + half, 1.0))


def bootstrap(totals: Sequence[float], counts: Sequence[int]) -> Estimate:
    """sum(totals) / sum(counts). Whole groups are redrawn, as their members are not independent."""
    sums, sizes = np.asarray(totals, np.float64), np.asarray(counts)
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [2.5, 97.5])
    return Estimate(value, float(low), float(high))
