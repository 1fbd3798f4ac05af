"""The keywords of `generate` and `stream`, checked before any work starts."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from edgespec.errors import UsageError
from edgespec.options import check_integer, check_number
from edgespec.runtime.early_exit import EarlyExitSetting, parse_early_exit

DRAFTERS = ("draft", "suffix", "recycle", "self")
MAX_LOGPROBS = 20


class Keywords(TypedDict, total=False):
    raw: bool
    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    speculate: str
    early_exit: str | EarlyExitSetting | None
    json_schema: Mapping[str, Any] | str | None
    tools: Sequence[Mapping[str, Any]] | None
    logprobs: int | None
    cancel: threading.Event | None


@dataclass(frozen=True)
class Settings:
    raw: bool = False
    max_tokens: int | None = 256  # None is the rest of the context
    stop: str | Sequence[str] | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    speculate: str = "auto"
    early_exit: str | EarlyExitSetting | None = None
    json_schema: Mapping[str, Any] | str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    logprobs: int | None = None
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 0)
        check_integer("top_k", self.top_k, 0)
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if parse_early_exit(self.early_exit) and "self" in self.named_drafters:
            raise UsageError("speculate=self drafts for the full model, so it takes no early_exit")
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
