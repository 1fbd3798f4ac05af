"""Compares a model's predictions with the reference's, token by token."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits
from edgespec.errors import EdgespecError
from edgespec.report.quality import figures
from edgespec.report.quality.cases import RECALL, Case
from edgespec.report.quality.figures import bootstrap
from edgespec.report.quality.forcing import Reader, answer_logits, prompt_logits
from edgespec.report.quality.store import Store

Scores = NDArray[np.float64]  # [tokens, 4], with the columns below
_KL, _AGREES, _LOSS, _REFERENCE_LOSS = range(4)

_BLOCK_TOKENS = 128  # the one long text is resampled in blocks
_MAX_LOSS = 700.0  # its exponential is still a finite float


def score_case(reader: Reader, case: Case, answer: Sequence[int], store: Store) -> Scores:
    """A row for each scored token of the prompt, then for each token of the reference's answer."""
    targets = iter([*(case.prompt[i] for i in case.scored), *answer])
    scores = [np.empty((0, 4))]
    with store.reading(case) as file:
        for logits in itertools.chain(prompt_logits(reader, case), answer_logits(reader, answer)):
            check_finite(logits, "the model")
            reference = store.read_logits(file, len(logits))
            scores.append(compare(reference, logits, list(itertools.islice(targets, len(logits)))))
    return np.concatenate(scores)


def check_finite(logits: Logits, owner: str) -> None:
    if not np.isfinite(logits).all():
        raise EdgespecError(f"{owner} gave logits that are NaN or infinite")


def compare(reference: Logits, logits: Logits, targets: Sequence[int]) -> Scores:
    wanted, found, rows = _log_softmax(reference), _log_softmax(logits), np.arange(len(targets))
    kl = (np.exp(wanted) * (wanted - found)).sum(axis=1, dtype=np.float64)
    agrees = reference[rows, logits.argmax(axis=1)] == reference.max(axis=1)
    columns = (np.maximum(kl, 0), agrees, -found[rows, targets], -wanted[rows, targets])
    return np.stack(columns, axis=1)


def by_kind_of_text(
    cases: Sequence[Case], scores: Sequence[Scores]
) -> dict[str, figures.Divergence]:
    kinds = (figures.ALL, figures.PROMPTS, figures.ANSWERS)
    groups: dict[str, list[Scores]] = {
        kind: [] for kind in (*kinds, figures.LONG_TEXT, figures.RECALL_ANSWERS)
    }
    for case, rows in zip(cases, scores, strict=True):
        prompt, answer = np.split(rows, [len(case.scored)])
        if case.measure == RECALL:
            groups[figures.LONG_TEXT] += np.array_split(prompt, len(prompt) // _BLOCK_TOKENS or 1)
            groups[figures.RECALL_ANSWERS].append(answer)
        else:
            for kind, part in zip(kinds, (rows, prompt, answer), strict=True):
                groups[kind].append(part)
    filled = {kind: [part for part in parts if len(part)] for kind, parts in groups.items()}
    return {kind: summarize(parts) for kind, parts in filled.items() if parts}


def summarize(groups: Sequence[Scores]) -> figures.Divergence:
    rows, counts = np.concatenate(groups), [len(group) for group in groups]
    perplexities = np.exp(np.minimum(rows.mean(axis=0), _MAX_LOSS))
    return figures.Divergence(
        tokens=len(rows),
        kl=bootstrap([group[:, _KL].sum() for group in groups], counts),
        kl_p99=float(np.percentile(rows[:, _KL], 99)),
        agreement=bootstrap([group[:, _AGREES].sum() for group in groups], counts),
        perplexity=float(perplexities[_LOSS]),
        reference_perplexity=float(perplexities[_REFERENCE_LOSS]),
    )


def _log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
