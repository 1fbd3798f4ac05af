"""The keywords of `generate` and `stream`, checked before any work starts."""

import math
import numbers
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from edgespec.errors import UsageError

DRAFTERS = ("draft", "suffix", "recycle")
MAX_LOGPROBS = 20


class Keywords(TypedDict, total=False):
    raw: bool
    max_tokens: int
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    speculate: str
    early_exit: None
    json_schema: Mapping[str, Any] | str | None
    tools: Sequence[Mapping[str, Any]] | None
    logprobs: int | None
    cancel: threading.Event | None


@dataclass(frozen=True)
class Settings:
    raw: bool = False
    max_tokens: int = 256
    stop: str | Sequence[str] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    speculate: str = "auto"
    early_exit: None = None
    json_schema: Mapping[str, Any] | str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    logprobs: int | None = None
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0)
        check_integer("top_k", self.top_k, 0)
        _check_number("temperature", self.temperature, 0, 1000)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        refuse_early_exit(self.early_exit)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise UsageError("cancel must be a threading.Event")
        if self.speculate not in ("auto", "off") and not self.named_drafters <= set(DRAFTERS):
            raise UsageError(
                f"speculate must be auto, off, or any of {','.join(DRAFTERS)}, "
                f"not {self.speculate!r}"
            )

    @property
    def named_drafters(self) -> set[str]:
        return {name.strip() for name in str(self.speculate).split(",")}

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.is_set()


def refuse_early_exit(early_exit: object) -> None:
    if early_exit is not None:
        raise UsageError("early_exit must be None: this version always runs every layer")


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:  # type: ignore[call-overload]
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise UsageError(f"{name} must be a number from {least} to {most}, not {value!r}")
