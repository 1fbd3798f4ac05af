"""Compares a model's predictions with the reference's, token by token."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits
from edgespec.errors import EdgespecError
from edgespec.report.quality import figures
from edgespec.report.quality.cases import RECALL, Case
from edgespec.report.quality.figures import bootstrap
from edgespec.report.quality.store import Store

_PASS_ROWS = 32  # 33 MB of logits with a vocabulary of 260,000
Scores = NDArray[np.float64]  # [tokens, 4], with the columns below
_KL, _AGREES, _LOSS, _REFERENCE_LOSS = range(4)
_BLOCK_TOKENS = 128  # the one long text is resampled in blocks
_MAX_LOSS = 700.0  # its exponential is still a finite float


class Reader(Protocol):
    def rewind(self, wanted: Sequence[int]) -> int:
        """Keep no more of the cache than `wanted` begins with, and return its length."""

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run tokens, and return [outputs, vocabulary] for the last of them."""

    def end_prompt(self) -> None: ...


def prompt_logits(reader: Reader, case: Case) -> Iterator[Logits]:
    """A row for each scored token, and one for the answer's first token if the case has one."""
    prompt = case.prompt
    scored = case.scored or range(len(prompt), len(prompt))
    catch_up(reader, prompt[: scored.start - 1])  # the only rewind: ZipCache's loses everything
    yield from _passes(reader, prompt[scored.start - 1 : scored.stop - 1])
    if case.max_tokens:
        yield reader.append(prompt[scored.stop - 1 :], 1)


def answer_logits(reader: Reader, answer: Sequence[int]) -> Iterator[Logits]:
    """A row for each token of the answer but the first. The cache must hold just the prompt."""
    if answer:
        reader.end_prompt()
        yield from _passes(reader, answer[:-1])


def catch_up(reader: Reader, tokens: Sequence[int]) -> None:
    """Leave the cache holding exactly these tokens."""
    for start in range(reader.rewind(tokens), len(tokens), _PASS_ROWS):
        reader.append(tokens[start : start + _PASS_ROWS], 0)


def _passes(reader: Reader, tokens: Sequence[int]) -> Iterator[Logits]:
    for start in range(0, len(tokens), _PASS_ROWS):
        part = tokens[start : start + _PASS_ROWS]
        yield reader.append(part, len(part))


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
