"""The tokens that the weights are fitted to: a part of many samples, and none twice."""

from bisect import bisect_left
from collections.abc import Sequence

from edgespec.backends.pending import shared_length
from edgespec.export.calibrate.answers import BATCH, Sample

_HEADER_TOKENS = 4  # the end of a shared opening, which says whose turn it is


def novel_start(sample: Sample, earlier: Sequence[Sample]) -> int:
    """Where it parts from them: as a rule, after the preamble that a template gives them all."""
    shared = max((shared_length(sample.tokens, other.tokens) for other in earlier), default=0)
    return max(shared - _HEADER_TOKENS, 1)


def excerpts(samples: Sequence[Sample], tokens: int) -> list[list[int]]:
    """About this many tokens, in even shares from the first batches that hold them.

    Later batches are not read, since how far they got depends on the device's speed.
    """
    starts: list[int] = []
    held = 0
    for index, sample in enumerate(samples):
        if held >= tokens and index % BATCH == 0:
            break
        starts.append(novel_start(sample, samples[:index]))
        held += len(sample.tokens) - starts[-1]

    def cut(length: int) -> list[list[int]]:
        return [_excerpt(*each, length) for each in zip(samples, starts, strict=False)]

    return cut(bisect_left(range(tokens), tokens, 1, key=lambda n: sum(map(len, cut(n)))))


def _excerpt(sample: Sample, start: int, length: int) -> list[int]:
    """The prompt's end and the answer's start, after the first token, which attention rests on."""
    start = max(start, min(sample.start - length // 2, len(sample.tokens) - length))
    return sample.tokens[:1] + sample.tokens[start : start + length]
