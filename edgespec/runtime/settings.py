"""The keywords of `generate` and `stream`, checked before any work starts."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgespec.errors import UsageError
from edgespec.options import (
    a_function,
    between,
    check_number,
    check_options,
    json_object,
    of_type,
    option,
    true_or_false,
    whole,
)
from edgespec.progress import Listener
from edgespec.runtime.early_exit import EarlyExitSetting, parse_early_exit

DRAFTERS = ("draft", "suffix", "recycle", "self")
MAX_LOGPROBS = 20
BAN = 100  # the largest bias
_OF_CHATS = ("thinking", "thinking_budget", "template_arguments", "continue_final_message")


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
    presence_penalty: float = option(
        0.0, "Taken from the logit of each token that the answer has.", between(-2, 2)
    )
    frequency_penalty: float = option(
        0.0, "The same, for each time that it has it.", between(-2, 2)
    )
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = option(
        None,
        "Added to logits, by token id. From -100, which bans the token, to 100.",
        of_type(Mapping, "a dictionary of token ids"),
        metavar="JSON",
        parse=json_object("--logit-bias"),
    )
    seed: int | None = option(None, "Makes sampling repeatable.", whole(-(2**63), 2**64 - 1))
    speculate: str = option("auto", f"auto, off, or any of {','.join(DRAFTERS)}.")
    early_exit: str | EarlyExitSetting | None = option(
        None, "Lossy: skipdecode or lora-drop, as in skipdecode:speedup=1.3.", metavar="METHOD"
    )
    near_ties: float | None = option(
        None,
        "Lossy: keep a draft token that is at least this share as likely as the model's choice.",
        between(0.01, 1),
        metavar="SHARE",
    )
    json_schema: Mapping[str, Any] | str | None = option(
        None, "A JSON schema for the answer. The flag also takes its file.", metavar="SCHEMA"
    )
    grammar: str | None = option(
        None,
        "A grammar for the answer, in GBNF or Lark. The flag also takes its file.",
        of_type(str, "text"),
        metavar="GRAMMAR",
    )
    thinking: bool | None = option(
        None,
        "Whether the model thinks before it answers. By default, as its template says.",
        true_or_false,
        names="--thinking/--no-thinking",
    )
    thinking_budget: int | None = option(
        None, "Tokens, after which the thought is closed and the answer begins.", whole(0)
    )
    template_arguments: Mapping[str, Any] | None = option(
        None,
        "Further variables for the chat template.",
        of_type(Mapping, "a dictionary"),
        metavar="JSON",
        parse=json_object("--template-arguments"),
    )
    continue_final_message: bool = option(
        False, "Go on with the last message, which is the assistant's.", true_or_false, absent=True
    )
    tools: Sequence[Mapping[str, Any]] | None = option(
        None, "That the answer may call, in OpenAI's form.", absent=True
    )
    tool_choice: str = option(
        "auto",
        "auto, required, or the name of the tool that must be called.",
        of_type(str, "auto, required or a tool's name"),
        absent=True,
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
    progress: Listener | None = option(
        None, "Called with a stage's name, the tokens done, and the most.", a_function, absent=True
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
        if self.grammar is not None and self.json_schema is not None:
            raise UsageError("give a grammar or a json_schema, not both")
        if self.raw and self.tools:
            raise UsageError("tools need the chat template, so they cannot go with a raw prompt")
        for name in _OF_CHATS if self.raw else ():
            if getattr(self, name) is not getattr(Settings, name):
                raise UsageError(f"{name} needs the chat template, so it cannot go with raw")
        for token, bias in (self.logit_bias or {}).items():
            if not re.fullmatch(r"[0-9]{1,9}", str(token)):
                raise UsageError(f"logit_bias's keys are token ids; {token!r:.40} is none")
            check_number("a logit_bias", bias, -BAN, BAN)
        if self.near_ties and self.speculate == "off":
            raise UsageError("near_ties keeps draft tokens, so it cannot go with speculate=off")
        if parse_early_exit(self.early_exit) and "self" in self.named_drafters:
            raise UsageError("speculate=self drafts for the full model, so it takes no early_exit")

    @property
    def named_drafters(self) -> set[str]:
        return {name.strip() for name in str(self.speculate).split(",")}

    @property
    def biases(self) -> dict[int, float]:
        return {int(token): float(bias) for token, bias in (self.logit_bias or {}).items()}

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.is_set()
