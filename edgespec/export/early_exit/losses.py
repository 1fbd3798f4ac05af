"""Measures settings against the full model, on answers that nothing was fitted to."""

from collections.abc import Callable, Sequence

import numpy as np

from edgespec.backends.contract import Backend, Logits
from edgespec.backends.top import log_softmax
from edgespec.bundle.manifest import Loss
from edgespec.export.calibrate.answers import Sample
from edgespec.runtime.early_exit import Depths, EarlyExitSetting, Schedule, method_of
from edgespec.runtime.sequence import CachedSequence


def measure_losses(
    backend: Backend,
    depths: Depths,
    settings: Sequence[EarlyExitSetting],
    samples: Sequence[Sample],
    progress: Callable[[float], None],
) -> tuple[Loss, ...]:
    sequence, totals = CachedSequence(backend), np.zeros((len(settings), 3))
    for done, sample in enumerate(samples, 1):
        wanted = log_softmax(answer_logits(sequence, sample.tokens, sample.start, None))
        probabilities, positions = np.exp(wanted), range(sample.start, len(sample.tokens))
        for total, setting in zip(totals, settings, strict=True):
            schedule = depths.schedule(setting, sample.start)
            found = log_softmax(answer_logits(sequence, sample.tokens, sample.start, schedule))
            speedup = depths.speedup(schedule.steps(positions)) if schedule else 1
            total[0] += len(positions) / speedup
            total[1] += np.einsum("tv,tv->", probabilities, wanted - found)
            total[2] += np.count_nonzero(found.argmax(axis=1) == wanted.argmax(axis=1))
        progress(done / len(samples))
    means = (totals / sum(len(sample.tokens) - sample.start for sample in samples)).tolist()
    losses = (
        Loss(method_of(setting), *(round(x, 4) for x in (1 / cost, max(kl, 0), agreement)))
        for setting, (cost, kl, agreement) in zip(settings, means, strict=True)
        if np.isfinite(kl) and cost < 1
    )
    return tuple(dict.fromkeys(losses))


def answer_logits(
    sequence: CachedSequence, tokens: Sequence[int], start: int, schedule: Schedule | None
) -> Logits:
    """A row for each token from `start` on: the prediction of the one after it."""
    sequence.prefill(tokens[:start], schedule)
    sequence.end_prompt()
    rows = sequence.backend.prompt_rows
    parts = (tokens[first : first + rows] for first in range(start, len(tokens), rows))
    return np.concatenate([sequence.append(part, len(part)) for part in parts])
