"""What to export, and how."""

from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle import graph_names
from edgespec.bundle.kinds import Name
from edgespec.bundle.layout import KV_MODES, MATRIX_PRECISIONS
from edgespec.bundle.manifest import Precision
from edgespec.errors import UsageError
from edgespec.options import (
    REQUIRED,
    a_path,
    as_flag,
    between,
    check_integer,
    check_options,
    one_of,
    option,
    whole,
)

# Raise it whenever the same inputs should give another export: cached ones are then made again.
EXPORTER_VERSION = 7

_CALIBRATION_TOKENS = {"none": 0, "quick": 1536, "best": 20480}
EFFORTS = tuple(_CALIBRATION_TOKENS)
_ADAPTER_TOKENS = 32768
_HELD_OUT_TOKENS = 6144  # two more batches of answers, on which distillation is judged
_MOST_FITTING_MINUTES = 7 * 24 * 60
_FIXED_CONTEXT, _MOST_FIXED_ROWS, _MOST_FIXED_GRAPHS = 1024, 256, 8


def _counts(text: str | None) -> tuple[int, ...]:
    counts = [count.strip() for count in text.split(",")] if text else []
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise UsageError(f"--fixed-rows takes whole numbers, as in 1,4,16, not {text!r}")
    return tuple(map(int, counts))


@dataclass(frozen=True)
class Recipe:
    target: Name = option(
        REQUIRED,
        "A checkpoint folder, a GGUF file, owner/repo[@revision][:TAG] or ollama:NAME.",
        metavar="MODEL",
    )
    draft: Name | None = option(None, "A small model, or auto to have one chosen.", metavar="MODEL")
    weights: Precision | None = option(
        None,
        "int4, int8 or f16. By default int4, but no second rounding below 8 bits.",
        one_of(MATRIX_PRECISIONS),
    )
    kv: str | None = option(
        None,
        "auto, f16, int8, int4 or zipcache. By default int8, or f16 for f16.",
        one_of(KV_MODES),
    )
    effort: str = option(
        "quick",
        "Of calibration: none, quick or best. More takes longer, and loses less.",
        one_of(EFFORTS),
    )
    trim_vocab: int | None = option(
        None, "Rows in the draft's head; 0 is all. By default, the fastest.", whole(0), metavar="N"
    )
    calibration: Path | None = option(
        None, "Prompts or text like those that you will use.", metavar="FILE"
    )
    lora_drop: bool = option(False, "Fit the adapters that early exit uses.")
    fixed_rows: tuple[int, ...] = option(
        (), "For NPUs: add a graph of fixed shapes for each.", metavar="N,...", parse=_counts
    )
    fixed_context: int | None = option(
        None, "The context of those graphs. By default, 1024.", whole(1, 1 << 20), metavar="N"
    )
    tables_from_calibration: bool = option(
        False, "Fit the drafting tables to that text too. It can then be read from the bundle."
    )
    fit_draft: float | None = option(
        None,
        "The time for teaching the draft its target. Needs torch.",
        between(0.01, _MOST_FITTING_MINUTES),
        metavar="MINUTES",
    )
    lora: Name | None = option(
        None, "A LoRA adapter that PEFT saved, to merge.", a_path, metavar="FOLDER"
    )
    bits: float | None = option(
        None,
        "The best weights that fit this many bits each, on average.",
        between(1, 32),
        metavar="B",
    )
    size: float | None = option(
        None, "The same, for the size of the target's weights.", between(0.001, 10**7), metavar="MB"
    )
    fit_scales: float | None = option(
        None,
        "The time for distilling the weights' scales. Needs torch. "
        "By default none, or with --effort best a minute for each 100 million weights.",
        between(0, _MOST_FITTING_MINUTES),
        metavar="MINUTES",
    )
    fit_adapters: float | None = option(
        None,
        "The time for distilling early exit's adapters. Needs torch.",
        between(0.01, _MOST_FITTING_MINUTES),
        metavar="MINUTES",
    )

    def __post_init__(self) -> None:
        check_options(self, as_flag)
        if self.trim_vocab and self.draft is None:
            raise UsageError("--trim-vocab trims the draft's head, so it needs --draft")
        if self.fit_draft and self.draft is None:
            raise UsageError("--fit-draft teaches a draft, so it needs --draft")
        if self.effort == "best" and self.precision != "int4":
            raise UsageError("--effort best improves 4-bit rounding, so it needs --weights int4")
        if self.fit_adapters and not self.lora_drop:
            raise UsageError("--fit-adapters trains the adapters, so it needs --lora-drop")
        if self.fit_scales and self.precision != "int4":
            raise UsageError("--fit-scales improves 4-bit rounding, so it needs --weights int4")
        if self.bits and self.size:
            raise UsageError("give --bits or --size, not both")
        if self.has_budget and self.precision != "int4":
            raise UsageError(
                f"--bits and --size choose the bits, so they cannot go with {self.weights}"
            )
        fitted = {"--calibration": self.calibration, "--lora-drop": self.lora_drop}
        budgets = {"--bits": self.bits, "--size": self.size, "--fit-scales": self.fit_scales}
        drafting = {"--trim-vocab": self.trim_vocab, "--fit-draft": self.fit_draft}
        for flag, value in (fitted | drafting | budgets).items():
            if value and self.effort == "none":
                raise UsageError(f"{flag} needs calibration, so it cannot go with --effort none")
        if self.tables_from_calibration and self.calibration is None:
            raise UsageError("--tables-from-calibration needs --calibration")
        for rows in self.fixed_rows:
            check_integer("--fixed-rows", rows, 1, _MOST_FIXED_ROWS)
        if len(self.fixed_rows) > _MOST_FIXED_GRAPHS:
            raise UsageError(f"--fixed-rows takes up to {_MOST_FIXED_GRAPHS} numbers")
        if self.fixed_context is not None and not self.fixed_rows:
            raise UsageError("--fixed-context sizes the fixed graphs, so it needs --fixed-rows")

    def check_for_gguf(self) -> None:
        asked = {"--lora-drop": self.lora_drop, "--fixed-rows": self.fixed_rows}
        asked["--kv zipcache"] = self.kv == "zipcache"
        for flag in (flag for flag, value in asked.items() if value):
            raise UsageError(f"{flag} needs --format onnx: llama.cpp cannot use it")

    def check_for_genai(self) -> None:
        asked = {"--draft": self.draft, "--lora-drop": self.lora_drop, "--kv": self.kv}
        for flag, value in (asked | {"--fixed-rows": self.fixed_rows}).items():
            if value:
                raise UsageError(f"{flag} needs --format onnx: a genai folder cannot hold it")

    def fixed_kinds(self, model_context: int) -> list[str]:
        context = min(self.fixed_context or _FIXED_CONTEXT, model_context)
        capacity = context + graph_names.FIXED_SPARE_SLOTS
        return [graph_names.fixed(rows, capacity) for rows in sorted(set(self.fixed_rows))]

    @property
    def answered_tokens(self) -> int:
        """The fewest that calibration must answer, however slow the device."""
        tokens = self.calibration_tokens + (_HELD_OUT_TOKENS if self.effort == "best" else 0)
        return max(tokens, _ADAPTER_TOKENS if self.lora_drop else 0)

    @property
    def has_budget(self) -> bool:
        return bool(self.bits or self.size)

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
