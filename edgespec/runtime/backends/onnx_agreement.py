"""Checks a provider's logits against the CPU's, and remembers those that passed."""

import contextlib
import hashlib
from collections.abc import Callable

import numpy as np

from edgespec.cache import cache_folder
from edgespec.errors import EdgespecError
from edgespec.runtime.backends.contract import Backend, Logits

_PROBE_ROWS = 40  # some providers go wrong only from 32 rows up
# Of the logits' spread. Float16 arithmetic costs a few thousandths; a wrong mask, several tenths.
_TOLERANCE = 0.05
_VERSION = 1  # of the probe, and of the file that holds its result


def check_once(identity: object, check: Callable[[], float]) -> float:
    """Returns the check's result, from the cache if the same `identity` has passed before."""
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    path = cache_folder() / "providers" / f"{name}.v{_VERSION}"
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    error = check()
    with contextlib.suppress(OSError):  # it will only be checked again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(repr(error))
    return error


def check_agreement(backend: Backend, reference: Backend, vocabulary: int, name: str) -> float:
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


def _probe(backend: Backend, vocabulary: int) -> Logits:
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
