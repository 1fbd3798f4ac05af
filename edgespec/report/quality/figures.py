"""What an evaluation reports. The JSON file is these classes, field for field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgespec.report.tradeoffs.figures import Tradeoffs

VERSION = 1

ALL, PROMPTS, ANSWERS = "all", "prompts", "answers"
LONG_TEXT, RECALL_ANSWERS = "long text", "recall answers"


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, which a single sample does not have."""

    value: float
    low: float | None = None
    high: float | None = None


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
