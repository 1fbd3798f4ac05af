"""The keywords of `generate` and `stream`, checked before any work starts."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgespec.errors import UsageError
from edgespec.options import between, check_options, option, whole
from edgespec.runtime.early_exit import EarlyExitSetting, parse_early_exit

DRAFTERS = ("draft", "suffix", "recycle", "self")
MAX_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    raw: bool = option(False, "Continue the text, with no chat template.")
    max_tokens: int | None = option(
        256, "The most tokens in an answer. With none, it runs to its end.", whole(0), initial=None
    )
    stop: str | Sequence[str] | None = option(
        None, "End the answer before this text. There may be several.", type=list[str] | None
    )
    temperature: float = option(0.0, "0 is greedy.", between(0, 1000))
    top_k: int = option(0, "Sample from this many likeliest tokens. 0 is all.", whole(0))
    top_p: float = option(1.0, "Sample from the likeliest tokens up to this share.", between(0, 1))
    min_p: float = option(0.0, "Drop tokens below this share of the likeliest.", between(0, 1))
    repetition_penalty: float = option(
        1.0, "On the tokens of prompt and answer. 1 is none.", between(0.001, 1000)
    )
    seed: int | None = option(None, "Makes sampling repeatable.", whole(-(2**63), 2**64 - 1))
    speculate: str = option("auto", f"auto, off, or any of {','.join(DRAFTERS)}.")
    early_exit: str | EarlyExitSetting | None = option(
        None, "Lossy: skipdecode or lora-drop, as in skipdecode:speedup=1.3.", metavar="METHOD"
    )
    json_schema: Mapping[str, Any] | str | None = option(
        None, "A JSON schema for the answer. The flag also takes its file.", metavar="SCHEMA"
    )
    tools: Sequence[Mapping[str, Any]] | None = option(
        None, "Passed to the chat template.", absent=True
    )
    logprobs: int | None = option(
        None,
        "Return each token's log-probability, and this many alternatives.",
        whole(0, MAX_LOGPROBS),
        absent=True,
    )
    cancel: threading.Event | None = option(
        None, "A threading.Event that ends the work, in mid-prompt too.", absent=True
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise UsageError("cancel must be a threading.Event")
        if self.speculate not in ("auto", "off") and not self.named_drafters <= set(DRAFTERS):
            raise UsageError(
                f"speculate must be auto, off, or any of {','.join(DRAFTERS)}, "
                f"not {self.speculate!r:.80}"
            )
        if parse_early_exit(self.early_exit) and "self" in self.named_drafters:
            raise UsageError("speculate=self drafts for the full model, so it takes no early_exit")

    @property
    def named_drafters(self) -> set[str]:
        return {name.strip() for name in str(self.speculate).split(",")}

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.is_set()
