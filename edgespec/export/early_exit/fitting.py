"""Fits each sublayer's adapter in closed form, to the updates that it makes in the full model."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.export.calibrate.float_model.operators import normalized
from edgespec.export.early_exit.probe import Probe
from edgespec.export.resuming import load_arrays, save_arrays
from edgespec.quant.low_rank import LowRank, fit_low_rank
from edgespec.quant.search import Floats
from edgespec.runtime.early_exit import DEFAULT_PERIOD

_SAVE_EVERY = 4  # sublayers


@dataclass(frozen=True)
class Fitted:
    estimate: LowRank  # of the update, from the normalised input
    carry: Floats  # [hidden]: the share of a refresh's miss that the next tokens repeat

    @property
    def tensors(self) -> dict[str, Floats]:
        fit = self.estimate
        parts = {"norm": fit.norm, "in": fit.inward, "out": fit.outward, "bias": fit.bias}
        return parts | {"carry": self.carry}


def fit_adapters(
    probe: Probe,
    sublayers: Collection[int],
    rank: int,
    work: Path,
    progress: Callable[[float], None],
) -> dict[int, Fitted]:
    """Does whatever the work folder does not hold yet."""
    saved = {sublayer: load_arrays(work / f"adapter.{sublayer}.npz") for sublayer in sublayers}
    state: dict[str, Any] | None = load_arrays(work / "stream.npz")
    if not state or not all(saved[s] for s in sublayers if s < state["done"]):
        state = {"stream": probe.embeddings(), "done": 0}
    stream, answers, end = state["stream"], probe.answers, max(sublayers) + 1
    for sublayer in range(int(state["done"]), end):
        progress(sublayer / end)
        before, stream = stream[answers], probe.run(sublayer, stream, np.ones_like(answers))
        if sublayer in sublayers:
            inputs, updates = normalized(probe.architecture, before), stream[answers] - before
            fit = fit_low_rank(inputs, updates, rank)
            updates -= fit(inputs)
            saved[sublayer] = arrays = {"carry": _carry(updates), **asdict(fit)}
            save_arrays(work / f"adapter.{sublayer}.npz", arrays)
        if (sublayer + 1) % _SAVE_EVERY == 0 or sublayer + 1 == end:
            save_arrays(work / "stream.npz", {"stream": stream, "done": sublayer + 1})
    progress(1)
    return {
        sublayer: Fitted(carry=each.pop("carry"), estimate=LowRank(**each))
        for sublayer, each in saved.items()
        if each
    }


def _carry(misses: Floats) -> Floats:
    """Each channel's autocorrelation within a period. Few rows straddle two answers."""
    lags = range(1, DEFAULT_PERIOD)
    along = sum(np.einsum("ti,ti->i", misses[lag:], misses[:-lag]) for lag in lags) / len(lags)
    carry: Floats = np.clip(along / (np.einsum("ti,ti->i", misses, misses) + 1e-12), 0, 1)
    return carry
