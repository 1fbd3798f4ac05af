"""What a pass costs on this device, by rows and context, as measured on the live passes."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 32
_WINDOW = 128  # passes. Old ones drop out, so a device that heats up is followed.
_REFIT_EVERY = 8
_REFIT_SECONDS = 0.25  # of passes between fits, once there are enough: a fit takes a millisecond
_BENDS = (1, 2, 4, 8, 12, 16)  # rows at which the cost may start to climb differently
_CONTEXT_UNIT = 1000

# Until passes say otherwise, rows are taken to be cheap, so that they get tried.
_PRIOR = np.array([1.0, 0.015, 0.0, 0.005, 0.02, 0.02, 0.02, 0.1, 0.01])
_PRIOR_SPREAD = np.array([10.0, 0.1, 0.03, 0.03, 0.03, 0.03, 0.03, 0.2, 0.02])
_NOISE = 0.06  # a pass's usual spread, relative; further out, a reading counts less and less
_LEAST_ROW_SHARE = 0.004


class PassCosts:
    """A robust regression: piecewise linear in the rows, and linear in the context."""

    def __init__(self, row_counts: Sequence[int] = ()) -> None:
        """With `row_counts`, a pass is padded to the next of them, or split past the last."""
        self._row_counts = row_counts
        self._readings: deque[tuple[int, int, float]] = deque(maxlen=_WINDOW)
        self._count = 0
        self._unfitted_seconds = 0.0
        self._fit = _PRIOR
        self._table: list[float] = []
        self._table_context = 0

    @property
    def measured(self) -> bool:
        return self._count > 0

    def padded(self, rows: int) -> int:
        counts = self._row_counts
        if counts and rows > counts[-1]:
            return counts[-1] + self.padded(rows - counts[-1])
        return next((count for count in counts if count >= rows), rows)

    def record(self, rows: int, context: int, seconds: float) -> None:
        self._readings.append((self.padded(rows), context, max(seconds, 1e-9)))
        self._count += 1
        self._unfitted_seconds += seconds
        due = self._count < _WINDOW // 4 or self._unfitted_seconds > _REFIT_SECONDS
        if self._count <= _REFIT_EVERY or (due and self._count % _REFIT_EVERY == 0):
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
        unit = np.sort(seconds / (terms @ _PRIOR))[len(seconds) // 4]
        fit = _PRIOR if self._count <= _REFIT_EVERY else self._fit / unit
        relative = terms * (unit / seconds / _NOISE)[:, None]
        for _ in range(3):
            errors = np.abs(relative @ fit - 1 / _NOISE)
            trusted = relative.T / np.maximum(errors, 1)
            fit = np.linalg.solve(
                trusted @ relative + np.diag(_PRIOR_SPREAD**-2),
                trusted.sum(axis=1) / _NOISE + _PRIOR / _PRIOR_SPREAD**2,
            )
        self._fit, self._table = fit * unit, []


def _terms(rows: NDArray[np.number], contexts: NDArray[np.number]) -> NDArray[np.float64]:
    terms = np.ones((len(rows), len(_PRIOR)))
    terms[:, 1:-2] = np.maximum(rows[:, None] - np.array(_BENDS), 0)
    terms[:, -2] = contexts / _CONTEXT_UNIT
    terms[:, -1] = terms[:, -2] * (rows - 1)
    return terms
