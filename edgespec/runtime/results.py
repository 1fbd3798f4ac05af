"""What `generate` and `stream` return."""

from dataclasses import dataclass, field
from typing import Literal

from edgespec.text.tool_calls import Call

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int  # The prompt's length
    cached_tokens: int  # Of those, reused from an earlier call
    generated_tokens: int  # The answer's length
    prefill_seconds: float  # Until the first token
    decode_seconds: float  # For the rest. Time that a stream's reader takes is left out
    target_passes: int  # After the prefill
    draft_passes: int  # Of the draft model, after its prefill
    drafted: int  # Draft tokens that the target checked
    accepted: int  # Of those, found right
    drafted_by_depth: tuple[int, ...]  # Passes that held a draft token 1, 2, ... tokens ahead
    accepted_by_depth: tuple[int, ...]  # Passes in which it was accepted
    kv_bytes: int  # The target's cache in use, with its scales and precise entries
    near_ties: int = 0  # Draft tokens that were kept in place of the model's own choice

    @property
    def tokens_per_second(self) -> float:
        """Decoding speed. The first token belongs to the prefill."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class TokenLogprob:
    token: int  # The one that was chosen
    logprob: float  # The model's own, before temperature, penalties and grammars
    top: list[tuple[int, float]]  # The likeliest tokens, with theirs


@dataclass(frozen=True)
class Result:
    text: str  # All that was generated, with any thought and calls
    tokens: list[int]  # With the end token, if the model wrote one
    finish_reason: FinishReason  # `stop`, `length` or `cancelled`
    stats: Stats  # Where the time and the memory went
    logprobs: list[TokenLogprob] | None = None  # For each token, if they were asked for
    reasoning: str = ""  # The thought, without its tags
    answer: str = ""  # The text without the thought and the calls
    tool_calls: list[Call] = field(default_factory=list)  # In OpenAI's form
    stop_string: str | None = None  # The one of `stop` that ended it


@dataclass(frozen=True)
class Chunk:
    text: str  # What has become safe to show
    tokens: list[int]  # From one pass of the target
    guessed: list[bool]  # For each token, whether it was drafted
    logprobs: list[TokenLogprob] | None = None  # For each token, if they were asked for
    result: Result | None = None  # On the last chunk
    reasoning: str = ""  # What has become known of the thought
    answer: str = ""  # And of the answer
    tool_calls: list[Call] = field(default_factory=list)  # Those that have become whole
