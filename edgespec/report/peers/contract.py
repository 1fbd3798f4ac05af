"""What a benchmark gives a peer, and what it gets back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from edgespec.errors import EdgespecError, UsageError
from edgespec.export.hf.checkpoint import Checkpoint, open_checkpoint

PRECISIONS = ("int4", "int8", "f16")
ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA")  # variables
UNTOLD = -1  # in place of a token whose id the engine does not give
_STEP_SECONDS = 0.005
_QUIET_STEPS = 3  # other threads' CPU time is counted at scheduler ticks, which may be 10 ms apart
_MOST_STEPS = 200


@dataclass(frozen=True)
class Timing:
    """One answer. The first token ends the prompt's time; the rest are the decoding's."""

    tokens: list[int]  # a final stop token included
    prefill_seconds: float
    decode_seconds: float
    target_passes: int | None = None  # after the prompt
    text: str = field(default="", kw_only=True)  # from an engine whose tokens are all UNTOLD

    def agrees_with(self, other: "Timing") -> bool:
        if self.text or other.text:  # a speculating server may cut its last round's text short
            return self.text.startswith(other.text) or other.text.startswith(self.text)
        return self.tokens == other.tokens


@dataclass(frozen=True)
class Menu:
    """The settings worth trying, each named by what a reader needs to repeat it.

    The first weights and the first attention are the likeliest to work.
    """

    weights: Sequence[str]
    attention: Sequence[str]
    drafts: Sequence[str] = ()
    lookups: Sequence[str] = ()
    only_plain: Sequence[str] = ()  # the weights and attention that cannot speculate


@dataclass(frozen=True)
class Choice:
    """From a Menu."""

    weights: str
    attention: str
    speculation: str = ""  # one of its drafts or lookups

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.weights, self.attention, self.speculation)))


class PeerAbsent(EdgespecError):
    """A peer is not installed, or cannot run this model. The message is the reason."""


@dataclass(frozen=True)
class PeerSetup:
    target: str  # a name that `checkpoint` opens
    draft: str | None
    precision: str  # of the target's weights: one of PRECISIONS
    threads: int
    context: int  # most tokens of a prompt and its answer together
    stop_tokens: Sequence[int]
    cache: Path  # converted models are kept under it
    notify: Callable[[str], None] = lambda message: None
    checkpoint: Callable[[str], Checkpoint] = open_checkpoint

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise UsageError(f"a peer's precision is one of {PRECISIONS}, not {self.precision!r}")

    def warm_up_prompt(self) -> list[int]:
        """Enough rows for a prompt's kernels. Which tokens they are makes no difference."""
        return list(range(3, 3 + min(32, self.context // 2)))

    def answer_room(self, prompt: Sequence[int], max_tokens: int) -> int:
        """The most tokens that an answer may have."""
        if max_tokens < 1:
            raise UsageError(f"an answer needs at least 1 token, not {max_tokens}")
        if not 0 < len(prompt) < self.context:
            raise UsageError(
                f"a prompt of {len(prompt)} tokens cannot be answered "
                f"in a context of {self.context}"
            )
        return min(max_tokens, self.context - len(prompt))


class Peer(Protocol):
    """It converts and loads a model when an answer first needs it, outside that answer's times."""

    name: str
    description: str  # the version, and how it was built
    build: str  # changes whenever the program does
    remarks: list[str]  # what a reader of its figures must know
    menu: Menu

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        """Greedy, from an empty cache, with nothing learnt. Without `stops`, of full length."""

    def pass_seconds(self, rows: int, context_tokens: int) -> float | None:
        """Time one pass with logits for every row. None if the peer offers no single passes."""

    def unload(self) -> None:
        """Free its memory until the next answer."""


def wait_until_idle() -> None:
    """Return once this process has stopped using the CPU, or after about a second.

    OpenMP and ONNX Runtime workers spin for a while after their last job. Forbidding that would
    slow the peer down, so it is waited out instead.
    """
    quiet = 0
    for _ in range(_MOST_STEPS):
        before = time.process_time()
        time.sleep(_STEP_SECONDS)
        quiet = quiet + 1 if time.process_time() - before < _STEP_SECONDS / 10 else 0
        if quiet == _QUIET_STEPS:
            return
