"""The log-probabilities of given continuations of one prompt."""

from collections.abc import Sequence

from edgespec.backends.contract import Logits
from edgespec.backends.top import log_softmax
from edgespec.runtime.sequence import CachedSequence

_ROWS = 32  # in a pass: as many as a tree may have on any backend

Tokens = Sequence[int]


def score(sequence: CachedSequence, prompt: Tokens, continuations: Sequence[Tokens]) -> list[float]:
    """Short continuations share passes, as the branches of a tree."""
    first = log_softmax(_read(sequence, prompt))
    scores = [float(first[each[0]]) if each else 0.0 for each in continuations]
    groups: list[list[int]] = []
    room = 0
    for index, tokens in enumerate(continuations):
        if (rows := len(tokens) - 1) > _ROWS:
            scores[index] += _along_chain(sequence, tokens)
            if sequence.rewind(prompt) < len(prompt):
                _read(sequence, prompt)
        elif rows > 0:
            if rows > room:
                groups.append([])
                room = _ROWS
            groups[-1].append(index)
            room -= rows
    for group in groups:
        found = _along_branches(sequence, [continuations[index] for index in group])
        for index, rest in zip(group, found, strict=True):
            scores[index] += rest
    return scores


def _read(sequence: CachedSequence, prompt: Tokens) -> Logits:
    *parts, last = sequence.passes(prompt[sequence.rewind(prompt[:-1]) :])
    for part in parts:
        sequence.append(part, 0)
    logits: Logits = sequence.append(last, 1)[0]
    sequence.end_prompt()
    return logits


def _along_chain(sequence: CachedSequence, tokens: Tokens) -> float:
    parts = [tokens[start : start + _ROWS + 1] for start in range(0, len(tokens) - 1, _ROWS)]
    return sum(_total(sequence.append(part[:-1], len(part) - 1), part[1:]) for part in parts)


def _along_branches(sequence: CachedSequence, branches: Sequence[Tokens]) -> list[float]:
    tokens, parents, starts = list[int](), list[int](), []
    for branch in branches:
        starts.append(start := len(tokens))
        tokens += branch[:-1]
        parents += [-1, *range(start, len(tokens) - 1)]
    logits = sequence.forward(tokens, parents, len(tokens))
    sequence.commit([], [])
    return [_total(logits[at:], branch[1:]) for at, branch in zip(starts, branches, strict=True)]


def _total(logits: Logits, tokens: Tokens) -> float:
    return sum(float(log_softmax(row)[token]) for row, token in zip(logits, tokens, strict=False))
