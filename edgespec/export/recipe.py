"""What to export, and how."""

from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle import graph_names
from edgespec.bundle.kinds import Name
from edgespec.bundle.layout import KV_MODES, MATRIX_PRECISIONS
from edgespec.bundle.manifest import Precision
from edgespec.errors import UsageError
from edgespec.options import check_choice, check_integer

# Raise it whenever the same inputs should give another export: cached ones are then made again.
EXPORTER_VERSION = 3

_CALIBRATION_TOKENS = {"quick": 1536, "best": 6144}
_ADAPTER_TOKENS = 32768
_FIXED_CONTEXT, _MOST_FIXED_ROWS, _MOST_FIXED_GRAPHS = 1024, 256, 8


@dataclass(frozen=True)
class Recipe:
    target: Name
    draft: Name | None = None
    weights: Precision | None = None  # by default int4, but 8 bits for what is already quantised
    kv: str | None = None  # by default int8 where that is harmless, or f16 for f16 weights
    effort: str = "quick"
    trim_vocab: int | None = None  # by default, the size that is predicted to be fastest
    calibration: Path | None = None
    lora_drop: bool = False
    fixed_rows: tuple[int, ...] = ()  # a graph with no free sizes is written for each
    fixed_context: int | None = None
    tables_from_calibration: bool = False  # which lets the text be read back from the bundle

    def __post_init__(self) -> None:
        check_choice("--weights", self.precision, MATRIX_PRECISIONS)
        check_choice("--effort", self.effort, _CALIBRATION_TOKENS)
        if self.kv is not None:
            check_choice("--kv", self.kv, KV_MODES)
        if self.trim_vocab is not None:
            check_integer("--trim-vocab", self.trim_vocab, 0)
        if self.trim_vocab and self.draft is None:
            raise UsageError("--trim-vocab trims the draft's head, so it needs --draft")
        if self.effort == "best" and self.precision != "int4":
            raise UsageError("--effort best improves 4-bit rounding, so it needs --weights int4")
        if self.tables_from_calibration and self.calibration is None:
            raise UsageError("--tables-from-calibration needs --calibration")
        for rows in self.fixed_rows:
            check_integer("--fixed-rows", rows, 1, _MOST_FIXED_ROWS)
        if len(self.fixed_rows) > _MOST_FIXED_GRAPHS:
            raise UsageError(f"--fixed-rows takes up to {_MOST_FIXED_GRAPHS} numbers")
        if self.fixed_context is not None:
            check_integer("--fixed-context", self.fixed_context, 1, 1 << 20)
            if not self.fixed_rows:
                raise UsageError("--fixed-context sizes the fixed graphs, so it needs --fixed-rows")

    def check_for_gguf(self) -> None:
        asked = {"--lora-drop": self.lora_drop, "--fixed-rows": self.fixed_rows}
        asked["--kv zipcache"] = self.kv == "zipcache"
        for flag in (flag for flag, value in asked.items() if value):
            raise UsageError(f"{flag} needs --format onnx: llama.cpp cannot use it")

    def fixed_kinds(self, model_context: int) -> list[str]:
        context = min(self.fixed_context or _FIXED_CONTEXT, model_context)
        capacity = context + graph_names.FIXED_SPARE_SLOTS
        return [graph_names.fixed(rows, capacity) for rows in sorted(set(self.fixed_rows))]

    @property
    def answered_tokens(self) -> int:
        """The fewest that calibration must answer, however slow the device."""
        return max(self.calibration_tokens, _ADAPTER_TOKENS if self.lora_drop else 0)

    @property
    def precision(self) -> Precision:
        return self.weights or "int4"

    @property
    def packs_cache(self) -> bool:
        """Whether the bundle gets ONNX graphs with an 8-bit cache."""
        return self.precision == "int4" or self.kv not in (None, "f16")

    @property
    def calibrates(self) -> bool:
        """Whether anything is rounded that needs measuring."""
        return self.packs_cache or (self.precision == "int8" and self.kv is None)

    @property
    def calibration_tokens(self) -> int:
        """How many the target's weights are fitted to."""
        return _CALIBRATION_TOKENS[self.effort] if self.calibrates else 0
