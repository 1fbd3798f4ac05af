"""What an evaluation reports. The JSON file is these classes, field for field."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

_Z = 1.959964
_RESAMPLES = 2000


VERSION = 1

ALL, PROMPTS, ANSWERS = "all", "prompts", "answers"
LONG_TEXT, RECALL_ANSWERS = "long text", "recall answers"


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, which a single sample does not have."""

    value: float
    low: float | None = None
    high: float | None = None


def wilson(successes: int, trials: int) -> Estimate:
    share, weight = successes / trials, _Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(centre - half, 0.0), min(centre + half, 1.0))


def bootstrap(totals: Sequence[float], counts: Sequence[int]) -> Estimate:
    """sum(totals) / sum(counts). Whole groups are redrawn, as their members are not independent."""
    sums, sizes = np.asarray(totals, np.float64), np.asarray(counts)
    value = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return Estimate(value)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [2.5, 97.5])
    return Estimate(value, float(low), float(high))


@dataclass(frozen=True)
class Divergence:
    tokens: int
    kl: Estimate  # mean, in nats
    kl_p99: float
    agreement: Estimate
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True)
class Contender:
    """The model, or a peer's quantisation of it."""

    name: str
    file_bytes: int | None = None
    weight_bytes_per_token: int | None = None
    kv_bytes_per_token: float | None = None
    divergence: dict[str, Divergence] = field(default_factory=dict)  # by kind of text
    absent: str | None = None  # why a peer was not measured
    weight_bytes: int | None = None  # the file without its tokenizer
    divergence_on_native: dict[str, Divergence] = field(default_factory=dict)  # of a peer's file


@dataclass(frozen=True)
class TaskScore:
    measure: str
    category: str
    prompts: int
    model: Estimate
    reference: Estimate
    model_cut_short: int  # answers that reached the token limit
    reference_cut_short: int


@dataclass(frozen=True)
class Workload:
    backend: str
    kv: str | None  # None is the bundle's own precision
    prompts: int
    max_tokens: int
    recall_tokens: int  # 0 if the task was skipped


@dataclass(frozen=True)
class Report:
    workload: Workload
    model: Contender
    reference: Contender
    peers: list[Contender]
    tasks: list[TaskScore]
    version: int = VERSION
    early_exit: Tradeoffs | None = None


PLAIN, LOSSLESS, SMALLER = "full model", "lossless default", "smaller model"
NEAR_TIES = "near-ties"


@dataclass(frozen=True)
class Tradeoff:
    """One setting, against plain decoding of the full model."""

    name: str
    method: str  # one of the four above, or a method of early exit
    tokens_per_second: float
    speedup: float
    predicted_speedup: float | None  # by the weights' bytes
    kv_saved: float | None  # of the cache that the answers take
    agreement: Estimate  # with near-ties, over their own answers
    kl: Estimate | None  # near-ties change choices, and no probabilities
    tasks: list[TaskScore]  # their reference is the full model


@dataclass(frozen=True)
class Tradeoffs:
    prompts: int
    tokens: int  # whose predictions were compared
    points: list[Tradeoff]
