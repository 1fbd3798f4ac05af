"""What a benchmark needs from anything that it times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """One answer. The first token ends the prompt's time; the rest are the decoding's."""

    tokens: list[int]  # a final stop token included
    prefill_seconds: float
    decode_seconds: float
    target_passes: int | None = None  # after the prompt


@dataclass(frozen=True)
class Method:
    """One engine at one setting."""

    engine: str  # such as "llama.cpp"
    name: str  # such as "plain" or "draft model"
    settings: str  # what a reader needs to repeat the run
    # (prompt ids, most new tokens): a greedy answer from an empty cache, with nothing learnt
    answer: Callable[[Sequence[int], int], Timing]
