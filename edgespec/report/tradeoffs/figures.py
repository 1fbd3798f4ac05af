"""What the comparison finds. It is part of the JSON of both `bench` and `eval`."""

from dataclasses import dataclass

from edgespec.report.quality.figures import Estimate, TaskScore

PLAIN, LOSSLESS, SMALLER = "full model", "lossless default", "smaller model"


@dataclass(frozen=True)
class Tradeoff:
    """One setting, against plain decoding of the full model."""

    name: str
    method: str  # one of the three above, or a method of early exit
    tokens_per_second: float
    speedup: float
    predicted_speedup: float | None  # by the weights' bytes
    kv_saved: float | None  # of the cache that the answers take
    agreement: Estimate
    kl: Estimate
    tasks: list[TaskScore]  # their reference is the full model


@dataclass(frozen=True)
class Tradeoffs:
    prompts: int
    tokens: int  # whose predictions were compared
    points: list[Tradeoff]
