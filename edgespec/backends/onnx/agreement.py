"""Checks a provider's logits against the CPU's, and remembers those that passed."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Mapping

import numpy as np

from edgespec.backends.contract import Logits, SingleSequence
from edgespec.cache import shelf
from edgespec.errors import EdgespecError

_PROBE_ROWS = 40  # some providers go wrong only from 32 rows up
# Of the logits' spread. Float16 arithmetic costs a few thousandths; a wrong mask, several tenths.
_TOLERANCE = 0.05
_VERSION = 1  # of the probe

_log = logging.getLogger("edgespec")


def check_once(
    model: str, identity: object, placement: Mapping[str, int], check: Callable[[], float]
) -> None:
    """Runs the check and logs its outcome, unless the same `identity` has passed before."""
    name = hashlib.sha256(repr((identity, placement)).encode()).hexdigest()[:32]
    mark = f"{name}.v{_VERSION}"
    with contextlib.suppress(EdgespecError, OSError):
        if (shelf("providers") / mark).exists():
            return
    _log.warning("%s: %s", model, describe(placement, check()))
    with contextlib.suppress(EdgespecError, OSError):  # it will only be checked again
        (shelf("providers") / mark).touch()


def describe(placement: Mapping[str, int], logit_error: float) -> str:
    total = sum(placement.values())
    shares = ", ".join(f"{nodes} of {total} nodes on {name}" for name, nodes in placement.items())
    return f"{shares}; logits within {logit_error:.2%} of the CPU's"


def check_agreement(
    backend: SingleSequence, reference: SingleSequence, vocabulary: int, name: str
) -> float:
    """Refuse a backend whose logits differ from the reference's on a prompt, a tree or a token.

    Returns the worst row's error, as a share of its spread.
    """
    actual, expected = _probe(backend, vocabulary), _probe(reference, vocabulary)
    error, spread = (actual - expected).std(axis=1), expected.std(axis=1)
    if not (error <= _TOLERANCE * spread).all():
        raise EdgespecError(
            f"{name} gives wrong logits for this model: they differ from the CPU's by "
            f"{error.max():.3g}, where their spread is {spread.mean():.3g}"
        )
    return float((error / np.maximum(spread, 1e-30)).max())


def _probe(backend: SingleSequence, vocabulary: int) -> Logits:
    tokens = [(7919 * index + 13) % vocabulary for index in range(_PROBE_ROWS)]
    prompt = min(_PROBE_ROWS, backend.context - 3)
    logits = [backend.forward(tokens[:1], [-1], 1)]
    backend.commit([])
    if prompt > 0:
        logits.append(backend.forward(tokens[:prompt], range(-1, prompt - 1), prompt))
        backend.commit(range(prompt))
        logits.append(backend.forward(tokens[:5], [-1, -1, 0, 1, 3], 5))
        backend.commit([1, 3])
        logits.append(backend.forward(tokens[:1], [-1], 1))
    backend.truncate(0)
    return np.concatenate(logits)
