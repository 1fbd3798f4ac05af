"""Checks a provider's logits: against the CPU's, and against its own in other company."""

import numpy as np

from edgespec.backends.contract import Logits, Segment, SingleSequence
from edgespec.errors import EdgespecError

_PROBE_ROWS = 40  # some providers go wrong only from 32 rows up
# Of the logits' spread. Float16 arithmetic costs a few thousandths; a wrong mask, several tenths.
_TOLERANCE = 0.05


def probe(backend: SingleSequence, vocabulary: int) -> Logits:
    """Of a token, a prompt, a small tree and another token. It leaves the cache empty."""
    tokens, prompt = _tokens(_PROBE_ROWS, vocabulary), min(_PROBE_ROWS, backend.context - 3)
    backend.truncate(0)
    logits = [backend.forward(tokens[:1], [-1], 1)]
    backend.truncate(0)
    if prompt > 0:
        whole = Segment(backend, tokens[:prompt], range(-1, prompt - 1), prompt, prefix=())
        logits += backend.run([whole])
        backend.commit(range(prompt))
        logits.append(backend.forward(tokens[:5], [-1, -1, 1, 2, 2], 5))
        backend.commit([1, 2])
        logits.append(backend.forward(tokens[:1], [-1], 1))
    backend.truncate(0)
    return np.concatenate(logits)


def check_agreement(actual: Logits, expected: Logits, name: str) -> float:
    """Refuses logits that differ. Returns the worst row's error, as a share of its spread."""
    with np.errstate(invalid="ignore"):
        error, spread = (actual - expected).std(axis=1), expected.std(axis=1)
    if not (error <= _TOLERANCE * spread).all():
        raise EdgespecError(
            f"{name} gives wrong logits for this model: they differ from the CPU's by "
            f"{error.max():.3g}, where their spread is {spread.mean():.3g}"
        )
    return float((error / np.maximum(spread, 1e-30)).max())


def holds_its_bits(backend: SingleSequence, vocabulary: int) -> bool:
    """Whether a block's rows have the same logits with padding after them as with tokens.

    They do not where a provider rounds a whole tensor by its largest value, or sums in any order.
    """
    rows = min(backend.step_rows, backend.context)
    start = rows if 2 * rows <= backend.context else 0
    tokens = _tokens(start + rows, vocabulary)
    backend.truncate(0)
    if start:
        backend.forward(tokens[:start], range(-1, start - 1), 0)
        backend.commit(range(start))
    found = []
    for count in (rows, max(rows - 1, 1), 1):
        found.append(backend.forward(tokens[start : start + count], range(-1, count - 1), count))
        backend.commit([])
    backend.truncate(0)
    return all(np.array_equal(part, found[0][: len(part)]) for part in found[1:])


def _tokens(count: int, vocabulary: int) -> list[int]:
    return [(7919 * index + 13) % vocabulary for index in range(count)]
