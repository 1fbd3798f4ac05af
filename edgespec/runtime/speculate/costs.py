"""What a pass costs on this device, by rows and context, as measured on the live passes."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Backend

MAX_ROWS = 32
_WINDOW = 128  # passes. Old ones drop out, so a device that heats up is followed.
_TRIAL_EVERY, _TRIAL_MARKUP = 16, 0.5  # passes
# Passes. A trial of dear rows can waste a whole one, so it waits until they have long gone unused.
_UNEVEN_TRIAL_EVERY, _UNUSED_BEFORE_TRIAL = 32, 96
_REFIT_EVERY = 8
_REFIT_SECONDS = 0.25  # of passes between fits, once there are enough: a fit takes a millisecond
_BENDS = (1, 2, 4, 8, 12, 16)  # rows at which the cost may start to climb differently
_ROWS = slice(1, -2)  # the terms of the bends
_CONTEXT_UNIT = 1000

# Until passes say otherwise, rows are taken to be cheap, so that they get tried.
_PRIOR = np.array([1.0, 0.015, 0.0, 0.005, 0.02, 0.02, 0.02, 0.1, 0.01])
_PRIOR_SPREAD = np.array([10.0, 0.1, 0.03, 0.03, 0.03, 0.03, 0.03, 0.2, 0.02])
# Other engines' rows cost more, and unevenly: four may take little longer than two.
_UNEVEN_ROW, _UNEVEN_SPREAD = 0.15, 0.2
_UNEVEN_CONTEXT_SPREAD = (0.6, 0.3)  # llama.cpp's attention is dear, and each row pays it anew
_UNEVEN_MARKUP = 1.4  # the draft tokens that barely pay are mostly the overrated ones
# Neighbouring tokens choose more of the same experts than chance would.
_EXPERTS_WOKEN, _EXPERTS_SPREAD = 0.8, 0.3
_KEPT = 0.2  # of each fit, as the next one's starting point
_NOISE = 0.06  # a pass's usual spread, relative; further out, a reading counts less and less
_LEAST_ROW_SHARE = 0.004

_MEMORY = 0.9
_ALLOWED_LOSS = 1.0  # in plain passes
_MOST_CREDIT = 6.0
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 32, 512  # rounds


class PassTime(NamedTuple):
    rows: int  # of all its sequences
    seconds: float


class PassCosts:
    """A robust regression: piecewise linear in the rows, and linear in the context."""

    def __init__(
        self,
        row_counts: Sequence[int] = (),
        *,
        uneven: bool = False,
        expert_costs: Sequence[float] = (),
    ) -> None:
        """With `row_counts`, a pass is padded to the next of them, or split past the last.

        `expert_costs` are as a backend gives them.
        """
        self._row_counts, self.uneven = row_counts, uneven
        self._prior, covariance = _PRIOR.copy(), np.diag(_PRIOR_SPREAD**2)
        if uneven:  # each stretch between two bends has a slope of its own
            bending = np.eye(len(_BENDS)) - np.eye(len(_BENDS), k=-1)
            covariance[_ROWS, _ROWS] += _UNEVEN_SPREAD**2 * bending @ bending.T
            covariance[-2:, -2:] = np.diag(np.square(_UNEVEN_CONTEXT_SPREAD))
            self._prior[1] = _UNEVEN_ROW
        if expert_costs:  # one more curve, of which the passes tell how much comes true
            edges = np.array([*_BENDS, MAX_ROWS])
            slopes = np.diff(np.array(expert_costs)[edges - 1]) / np.diff(edges)
            waking = np.diff(slopes, prepend=0)
            self._prior[_ROWS] += _EXPERTS_WOKEN * waking
            covariance[_ROWS, _ROWS] += _EXPERTS_SPREAD**2 * np.outer(waking, waking)
        self._firmness = np.linalg.inv(covariance)
        self._readings: deque[tuple[int, int, float]] = deque(maxlen=_WINDOW)
        self._count = self._last_wide = 0
        self._unfitted_seconds = 0.0
        self._fit = self._prior
        self._table: list[float] = []
        self._table_context = 0

    @property
    def measured(self) -> bool:
        return self._count > 0

    @property
    def markup(self) -> float:
        """On the next pass's rows. Now and then it is low, so that their cost gets measured."""
        if not self.uneven:
            return 1 if (self._count + 1) % _TRIAL_EVERY else _TRIAL_MARKUP
        unused = self._count - self._last_wide >= _UNUSED_BEFORE_TRIAL
        due = unused and not (self._count + 1) % _UNEVEN_TRIAL_EVERY
        return _TRIAL_MARKUP if due else _UNEVEN_MARKUP

    def padded(self, rows: int) -> int:
        counts = self._row_counts
        if counts and rows > counts[-1]:
            return counts[-1] + self.padded(rows - counts[-1])
        return next((count for count in counts if count >= rows), rows)

    def record(self, rows: int, context: int, seconds: float) -> None:
        self._readings.append((self.padded(rows), context, max(seconds, 1e-9)))
        self._count += 1
        if rows > 1:
            self._last_wide = self._count
        self._unfitted_seconds += seconds
        count, young = self._count, self._count < _WINDOW // 4
        due = self._unfitted_seconds > _REFIT_SECONDS
        if due or count <= _REFIT_EVERY or (young and count % _REFIT_EVERY == 0):
            self._unfitted_seconds = 0.0
            self._refit()

    def by_rows(self, context: int) -> list[float]:
        """Seconds for 1 to MAX_ROWS rows. The list is replaced, never changed."""
        if not self._table or abs(context - self._table_context) > 64:
            rows = np.array([self.padded(rows) for rows in range(1, MAX_ROWS + 1)])
            seconds = _terms(rows, np.full(MAX_ROWS, context)) @ self._fit
            first = max(seconds[0], 0.1 * min(reading[2] for reading in self._readings))
            steps = np.maximum(np.diff(seconds), _LEAST_ROW_SHARE * first)
            self._table = np.cumsum([first, *steps]).tolist()
            self._table_context = context
        return self._table

    def _refit(self) -> None:
        rows, contexts, seconds = np.array(self._readings).T
        terms = _terms(rows, contexts)
        # The lower quartile, since disturbances only ever add time.
        unit = np.sort(seconds / (terms @ self._prior))[len(seconds) // 4]
        fit = self._prior if self._count <= _REFIT_EVERY else self._fit / unit
        relative = terms * (unit / seconds / _NOISE)[:, None]
        for _ in range(3):
            errors = np.abs(relative @ fit - 1 / _NOISE)
            trusted = relative.T / np.maximum(errors, 1)
            fit = np.linalg.solve(
                trusted @ relative + self._firmness,
                trusted.sum(axis=1) / _NOISE + self._firmness @ self._prior,
            )
        if self.uneven and self._count > _REFIT_EVERY and fit[0] > 0:
            # A dear size is soon no longer used. Forgetting it would mean paying to learn it again.
            slopes = np.cumsum(self._prior[_ROWS] + _KEPT * (fit / fit[0] - self._prior)[_ROWS])
            self._prior[_ROWS] = np.diff(slopes.clip(0, 1), prepend=0)
        self._fit, self._table = fit * unit, []


def costs_of(backend: Backend) -> PassCosts:
    return PassCosts(
        backend.row_counts, uneven=backend.name != "native", expert_costs=backend.expert_costs
    )


def _terms(rows: NDArray[np.number], contexts: NDArray[np.number]) -> NDArray[np.float64]:
    terms = np.ones((len(rows), len(_PRIOR)))
    terms[:, _ROWS] = np.maximum(rows[:, None] - np.array(_BENDS), 0)
    terms[:, -2] = contexts / _CONTEXT_UNIT
    terms[:, -1] = terms[:, -2] * (rows - 1)
    return terms


class Throughput:
    """How fast speculation goes, all overheads counted. Where it loses time, it backs off."""

    def __init__(self, prefill_seconds: float) -> None:
        self.elapsed = prefill_seconds
        self.saved = 0.0  # seconds, against plain decoding
        self._tokens, self._passes = 1.5, 1.0  # recent; time is counted in plain passes
        self._credit = 0.0
        self._backing_off, self._next_back_off = 0, _FIRST_BACK_OFF

    def tokens_a_second(self, plain_seconds: float) -> float:
        return max(self._tokens / self._passes, 1) / plain_seconds

    def should_speculate(self) -> bool:
        self._backing_off = max(self._backing_off - 1, 0)
        return not self._backing_off

    def record(self, expected: float, gained: int, seconds: float, plain_seconds: float) -> None:
        self.elapsed += seconds
        self.saved += gained * plain_seconds - seconds
        # The calibrated expectation is far less noisy than one round's luck.
        tokens, passes = 0.75 * expected + 0.25 * gained, seconds / plain_seconds
        self._tokens = _MEMORY * self._tokens + tokens
        self._passes = _MEMORY * self._passes + passes
        self._credit = min(self._credit + tokens - passes, _MOST_CREDIT)
        if self._credit == _MOST_CREDIT:
            self._next_back_off = _FIRST_BACK_OFF
        elif self._credit < -_ALLOWED_LOSS:
            self._credit, self._backing_off = 0.0, self._next_back_off
            self._next_back_off = min(2 * self._next_back_off, _LONGEST_BACK_OFF)
