"""What to export, and how."""

from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.cache_modes import KV_MODES
from edgespec.bundle.layout import MATRIX_PRECISIONS
from edgespec.bundle.manifest import Precision
from edgespec.errors import UsageError
from edgespec.runtime.settings import check_choice, check_integer

_CALIBRATION_TOKENS = {"quick": 1536, "best": 6144}


@dataclass(frozen=True)
class Recipe:
    target: str
    draft: str | None = None
    weights: Precision = "int4"
    kv: str | None = None  # by default int8, or f16 for f16 weights
    effort: str = "quick"
    trim_vocab: int | None = None  # by default, the size that is predicted to be fastest
    calibration: Path | None = None

    def __post_init__(self) -> None:
        check_choice("--weights", self.weights, MATRIX_PRECISIONS)
        check_choice("--effort", self.effort, _CALIBRATION_TOKENS)
        if self.kv is not None:
            check_choice("--kv", self.kv, KV_MODES)
        if self.trim_vocab is not None:
            check_integer("--trim-vocab", self.trim_vocab, 0)
        if self.trim_vocab and self.draft is None:
            raise UsageError("--trim-vocab trims the draft's head, so it needs --draft")
        if self.effort == "best" and self.weights != "int4":
            raise UsageError("--effort best improves 4-bit rounding, so it needs --weights int4")

    @property
    def calibrates_weights(self) -> bool:
        return self.weights == "int4" or self.kv not in (None, "f16")

    @property
    def calibration_tokens(self) -> int:
        """How many the target's weights are fitted to."""
        return _CALIBRATION_TOKENS[self.effort] if self.calibrates_weights else 0
