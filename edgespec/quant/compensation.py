"""Rounds one input at a time, and lets the later ones make up for each error.

This is GPTQ (Frantar et al., 2023) in the form that needs one Cholesky factor and no inverse.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.manifest import BLOCK, Precision
from edgespec.quant import grid
from edgespec.quant.search import Floats, Scales

_DAMPING = 0.1  # of each input's own mean square
_SHRINKAGE = 1.5  # about the best on SmolLM2's unseen text, from 6,000 to 24,000 tokens
_SPAN = 8 * BLOCK  # inputs whose errors are passed on in one large product


@dataclass(frozen=True)
class Feedback:
    """The inputs' correlations, in the order in which they are rounded."""

    order: NDArray[np.intp]  # [columns]; blocks stay together
    carry: Floats  # [columns, columns]: row i is what input i takes from the errors before it
    importance: Floats  # [columns]: by input, the part of its square that later ones cannot mimic


def shrink(second_moments: Floats, tokens: int) -> None:
    """Towards their diagonal, in place, by as much as so few tokens leave in doubt.

    Compensation would otherwise trust chance correlations, and lose more than plain rounding.
    """
    squares, doubt = second_moments.diagonal(), (len(second_moments) / tokens) ** 0.5
    added = _SHRINKAGE * doubt * (squares / 2 + np.median(squares))
    second_moments[np.diag_indices(len(squares))] += added


def feedback_of(second_moments: Floats) -> Feedback:
    """The heaviest inputs go first, as they need the most help."""
    squares = np.diag(second_moments).reshape(-1, BLOCK)
    blocks = np.argsort(-squares.sum(axis=1), kind="stable")
    order = (blocks[:, None] * BLOCK + np.argsort(-squares[blocks], axis=1, kind="stable")).ravel()
    backwards = order[::-1]
    moments = second_moments[np.ix_(backwards, backwards)]
    floor = 0.01 * np.median(squares) + 1e-6 * squares.mean() + 1e-30
    moments[np.diag_indices(len(order))] += _DAMPING * np.diag(moments) + floor
    factor = np.linalg.cholesky(moments)[::-1, ::-1]  # upper triangular, in rounding order
    pivots = np.diag(factor)
    return Feedback(
        order, np.ascontiguousarray((factor / pivots).T), pivots[np.argsort(order)] ** 2
    )


def quantize_compensated(
    weights: Floats, feedback: Feedback, scaling: Floats, precision: Precision = "int4"
) -> grid.Quantized:
    """`weights * scaling`, [rows, columns], for inputs that are divided by `scaling`."""
    scales, snap = Scales(weights * scaling, precision), grid.GRIDS[precision].snap
    order, carry, scaling = feedback.order, feedback.carry, scaling[feedback.order]
    # [columns, rows]. A row holds its input's weights until they are rounded, then their errors.
    work = np.ascontiguousarray(weights.T[order])
    levels = np.empty(work.shape, np.int8)
    for span in range(0, len(work), _SPAN):
        wanted = work[span : span + _SPAN] + carry[span : span + _SPAN, :span] @ work[:span]
        for first in range(span, span + len(wanted), BLOCK):
            inputs = slice(first, first + BLOCK)
            block = wanted[first - span :][:BLOCK] + carry[inputs, span:first] @ work[span:first]
            factors = scaling[inputs]
            importance = feedback.importance[order[inputs]] / factors**2
            index = int(order[first]) // BLOCK
            steps = scales.choose(slice(None), index, block * factors[:, None], importance)
            inverses = grid.inverses(steps)
            for i, factor in enumerate(factors, first):
                value = (
                    block[i - first] + np.einsum("i,ir->r", carry[i, first:i], work[first:i])
                ) * factor
                level = snap(value * inverses)
                levels[order[i]] = level
                work[i] -= level * (steps / factor)
    return scales.with_levels(levels.T)
