"""VocabTrim (Goel et al., 2025): which rows of the draft's head to keep, and how many."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Backend
from edgespec.bundle.manifest import StoredModel
from edgespec.bundle.traffic import pass_bytes
from edgespec.export.calibrate.answers import Sample, read_through
from edgespec.runtime.sequence import CachedSequence

_PRIOR_SIGHTINGS = 3000.0  # token i starts with this many / i, as ids follow the merge order
_DRAFT_PASSES = 2.5  # in a typical round
_ROWS_STEP = 1024
_AMPLE_ROWS = 32768
_FOLDS = 4


def rank_tokens(
    samples: Sequence[Sample], vocabulary: int, always: Collection[int]
) -> NDArray[np.int32]:
    """The most used first, counting the target's whole distribution and not only its choice."""
    use = _PRIOR_SIGHTINGS / (np.arange(vocabulary) + 300.0)
    for sample in samples:
        # The square root favours tokens that are plausible in many answers.
        sightings = np.zeros(vocabulary)
        if sample.top:
            np.add.at(
                sightings, np.concatenate(sample.top), np.exp(np.concatenate(sample.logprobs))
            )
        if sample.is_text:
            np.add.at(sightings, sample.tokens, 1)
        use += np.sqrt(sightings)
    use[[token for token in always if token < vocabulary]] = np.inf
    return np.argsort(-use, kind="stable").astype(np.int32)


def draft_hits(draft: Backend, vocabulary: int, samples: Sequence[Sample]) -> list[list[bool]]:
    """At each of the samples' positions, whether the draft's first choice is the target's."""
    sequence, hits = CachedSequence(draft), []
    for sample in samples:
        tokens = [token if token < vocabulary else 0 for token in sample.tokens[: draft.context]]
        drafts = (
            read_through(sequence, tokens, sample.start, 1)[0] if sample.start < len(tokens) else []
        )
        hits.append([first[0] == top[0] for first, top in zip(drafts, sample.top, strict=False)])
    return hits


def fastest_head_rows(
    samples: Sequence[Sample],
    hits: Sequence[Sequence[bool]],
    always: Collection[int],
    target: StoredModel,
    draft: StoredModel,
    ranked: int,
) -> int:
    """The size with the best memory-bound speed-up, or 0 if that is the whole head's.

    The samples' tokens are of a vocabulary of size `ranked`.
    """
    vocabulary = min(ranked, draft.architecture.vocabulary)
    needed = np.array(_rows_needed(samples, hits, always, ranked))
    positions = max(sum(map(len, hits)), 1)

    def speed(rows: int) -> float:
        agreement = np.count_nonzero(needed <= (rows or np.inf)) / positions
        tokens = (1 - agreement ** (_DRAFT_PASSES + 1)) / max(1 - agreement, 1e-9) or 1
        return float(tokens / (1 + _DRAFT_PASSES * pass_bytes(draft, rows) / pass_bytes(target)))

    # A few dozen answers cannot show what a still smaller head would lose on other subjects.
    smallest = max(_ROWS_STEP, min(vocabulary // 4, _AMPLE_ROWS) // _ROWS_STEP * _ROWS_STEP)
    return max([0, *range(smallest, vocabulary, _ROWS_STEP)], key=speed)


def _rows_needed(
    samples: Sequence[Sample],
    hits: Sequence[Sequence[bool]],
    always: Collection[int],
    vocabulary: int,
) -> list[int]:
    """For each hit, the smallest head that keeps it, under a ranking that never saw its answer."""
    needed = []
    for fold in range(_FOLDS):
        others = [sample for i, sample in enumerate(samples) if i % _FOLDS != fold]
        places = np.argsort(rank_tokens(others, vocabulary, always))
        for sample, sample_hits in zip(samples[fold::_FOLDS], hits[fold::_FOLDS], strict=False):
            seen = set(sample.tokens[: sample.start])
            for i, hit in enumerate(sample_hits):
                if hit:
                    token = sample.top[i][0]
                    needed.append(0 if token in seen else int(places[token]) + 1)
                seen.update(sample.top[i], [sample.tokens[sample.start + i]])
    return needed
