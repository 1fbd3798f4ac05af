"""What `generate` and `stream` return."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int  # of the prompt, reused from the last call
    generated_tokens: int
    prefill_seconds: float  # until the first token
    decode_seconds: float  # for the rest; time that a stream's reader takes is left out
    target_passes: int  # after the prompt
    draft_passes: int
    drafted: int  # draft tokens that the target checked
    accepted: int
    drafted_by_depth: tuple[int, ...]  # passes that held a draft token 1, 2, ... tokens ahead
    accepted_by_depth: tuple[int, ...]  # passes in which it was accepted
    kv_bytes: int

    @property
    def tokens_per_second(self) -> float:
        """Decoding speed. The first token belongs to the prompt's pass."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own log-probabilities, before temperature, penalties and grammars."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # with the end token, if the model wrote one
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class Chunk:
    text: str
    tokens: list[int]
    guessed: list[bool]  # for each token, whether a drafter had it
    logprobs: list[TokenLogprob] | None = None
    result: Result | None = None  # on the last chunk
