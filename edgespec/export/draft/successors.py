"""Fills the recycling drafter's table from the target's answers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import exp, log

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.tables import KEY_TOKENS, Tables
from edgespec.export.calibrate.answers import Sample
from edgespec.runtime.speculate.drafters.contract import CANDIDATES
from edgespec.runtime.speculate.tree import Context

_BACK_OFF = 0.7  # sightings' worth of belief in the next shorter key
_KEPT = 12  # successors of a shorter key that carry over


def successor_tables(samples: Sequence[Sample], ranking: NDArray[np.int32]) -> Tables:
    """Each key's distribution is the target's mean, smoothed towards that of a shorter key."""
    sightings: Counter[Context] = Counter()
    mass: defaultdict[Context, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples:
        for end, row in enumerate(zip(sample.top, sample.logprobs, strict=True), sample.start):
            likely = [(token, exp(x)) for token, x in zip(*row, strict=True) if x > -6]
            for length in range(min(KEY_TOKENS, end) + 1):
                key = tuple(sample.tokens[end - length : end])
                sightings[key] += 1
                for token, probability in likely:
                    mass[key][token] += probability

    smoothed: dict[Context, list[tuple[float, int]]] = {}
    for key in sorted(mass, key=len):
        successors = mass.pop(key)
        for probability, token in smoothed.get(key[1:], ()):
            successors[token] += _BACK_OFF * probability
        total = sightings[key] + _BACK_OFF
        smoothed[key] = sorted(((p / total, t) for t, p in successors.items()), reverse=True)[
            :_KEPT
        ]
    smoothed.pop((), None)

    keys = np.full((len(smoothed), KEY_TOKENS), -1, np.int32)
    tokens = np.zeros((len(smoothed), CANDIDATES), np.int32)
    logprobs = np.full((len(smoothed), CANDIDATES), -np.inf, np.float32)
    for index, (key, likeliest) in enumerate(smoothed.items()):
        best = likeliest[:CANDIDATES]
        keys[index, -len(key) :] = key
        tokens[index, : len(best)] = [token for _, token in best]
        logprobs[index, : len(best)] = [min(log(probability), 0) for probability, _ in best]
    return Tables(ranking, keys, tokens, logprobs)
