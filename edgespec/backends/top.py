"""The likeliest tokens of each row of logits."""

import numpy as np

from edgespec.backends.contract import Logits, Row, Scores
from edgespec.backends.native.extension import why_not_native

Top = tuple[list[list[int]], list[list[float]]]  # [rows][k]: columns, and log-probabilities


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Logits = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def _top_in_numpy(logits: Logits, k: int, /) -> Top:
    columns = np.sort(np.argpartition(logits, -k, axis=1)[:, -k:], axis=1)
    logprobs = np.take_along_axis(log_softmax(logits), columns, axis=1)
    order = np.argsort(-logprobs, axis=1, kind="stable")
    return (
        np.take_along_axis(columns, order, axis=1).tolist(),
        np.take_along_axis(logprobs, order, axis=1).tolist(),
    )


if why_not_native() is None:
    from edgespec._native import top as _top
else:
    _top = _top_in_numpy


def top_tokens(scores: Scores, k: int, columns: int | None = None) -> Top:
    """Among the first `columns`."""
    if isinstance(scores, np.ndarray):
        logits = scores[:, :columns]
        return _top(logits, min(k, logits.shape[1]))
    kept = [row.tokens < columns if columns else slice(None) for row in scores]
    return (
        [row.tokens[each][:k].tolist() for row, each in zip(scores, kept, strict=True)],
        [row.logprobs[each][:k].tolist() for row, each in zip(scores, kept, strict=True)],
    )


def whole(row: Row) -> Logits:
    return row if isinstance(row, np.ndarray) else row.whole()
