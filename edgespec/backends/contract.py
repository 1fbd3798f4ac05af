"""What the runtime needs from an engine: a model, its sequences' caches, and batches of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError

Logits = NDArray[np.float32]
Steps = NDArray[np.uint8]  # [rows, sublayers] of Step


class Step(IntEnum):
    """What a row does at a sublayer. One that does not run it reads and stores nothing of it."""

    RUN = 0
    REFRESH = 1  # runs it, and notes what the adapter would have missed
    SKIP = 2
    ADAPT = 3  # adds the adapter's estimate instead
    CARRY = 4  # adds that, and a share of the miss that it takes over from its parent


class Shortlist(Protocol):
    """A row's likeliest tokens. The rest stays on a device, until the backend's next pass."""

    @property
    def tokens(self) -> NDArray[np.intp]: ...

    @property
    def logprobs(self) -> Logits:
        """Descending."""

    @property
    def vocabulary(self) -> int: ...

    def whole(self) -> Logits:
        """Fetch the row's logits."""


Row = Logits | Shortlist
Scores = Logits | list[Shortlist]  # a row for each output


class Cache(Protocol):
    """One sequence's state: committed tokens, and a tree of pending ones on top of them."""

    @property
    def length(self) -> int:
        """The number of committed tokens."""

    @property
    def kv_bytes(self) -> int:
        """What the next token reads of it."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep this chain of pending nodes, which may be empty, and forget the rest."""

    def truncate(self, length: int) -> int:
        """Forget the pending tree, rewind to at most `length`, and return the length reached."""

    def end_prompt(self) -> None:
        """The committed tokens are a whole prompt, which some caches then compress."""


class SharedCache(Cache, Protocol):
    """That of a backend with several sequences, which share their pages."""

    def fork(self) -> Self: ...

    def reachable(self, length: int) -> int:
        """What `truncate` would return."""

    def bytes_beyond(self, other: Self) -> int:
        """The memory that this holds and `other` does not."""

    def extend_head(self, keep: int, tokens: Sequence[int]) -> None:
        """Keep the first rows that this sequence added to the trimmed head, and add these."""


class SavedCache(Cache, Protocol):
    """One whose pages can be stored. A range of tokens starts where a page does."""

    def save_pages(self, start: int, end: int) -> bytes:
        """Those that it still has, of these tokens."""

    def load_pages(self, start: int, end: int, pages: bytes) -> None:
        """Into an empty cache. Raises ValueError if they are not of its shape."""

    def resume(self, length: int) -> int:
        """Take the loaded pages for committed, as near to `length` as they allow."""


@dataclass(slots=True)
class Segment:
    """The nodes that one sequence adds to its pending tree in a pass.

    Pending nodes are numbered from 0 in the order given, across passes. A parent is an earlier
    pending node, or -1 for the end of the committed tokens. The caller keeps every path within
    the context, but the tree may have more nodes than there are positions left.
    """

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]
    outputs: int  # the last tokens, whose logits are wanted
    steps: Steps | None = None  # only for a backend that `SkipsLayers`
    # Exactly in a prefill: the committed tokens.
    prefix: Sequence[int] | None = field(default=None, kw_only=True)
    # The rest only for `native`.
    stream: NDArray[np.float32] | None = None  # [tokens, hidden]: the embeddings, then the result
    # Layers, whose outputs are wanted. One past the last is the final norm.
    taps: Sequence[int] = ()
    tapped: NDArray[np.float32] | None = None  # becomes [taps, tokens, hidden]
    inputs: NDArray[np.float32] | None = None  # [tokens, 2 * hidden], for a draft head's attention
    settled: int = 0  # the first tokens: a chain that will be committed, and not rewound to
    lender: Cache | None = None  # the target's, for a draft head that has no cache of its own


class Backend(Protocol):
    """One model's weights, ready to run."""

    name: str
    context: int  # the most positions that one sequence may hold
    prompt_rows: int  # the best number of prompt tokens for one pass
    trees: bool  # whether branches share a pass; if not, each costs one of its own
    batch_invariant: bool  # whether a row's logits have the same bits whatever rows follow it
    step_rows: int  # if not 0, a step covers one aligned block of so many positions
    aligns_prompts: bool  # a prefill's passes are best cut at multiples of `prompt_rows`
    row_counts: tuple[int, ...]  # ascending, if a pass is padded to one of a few sizes
    max_sequences: int  # at a time. Above 1, each has a `SharedCache`
    checkpoint_bytes: int  # that a sequence may spend on checkpoints; 0 if it needs none
    is_recurrent: bool  # it rewinds only within its last pass, to tokens that were not settled
    # What 1, 2, ... rows add to a pass by the experts that they wake, if each chose at random.
    expert_costs: Sequence[float]

    @property
    def cache_bytes(self) -> int:
        """What all its sequences hold together."""

    def new_cache(self) -> Cache: ...

    def run(self, batch: Sequence[Segment]) -> list[Logits]:
        """One pass. Returns [outputs, the head's rows] for each segment."""

    def run_to_choose(self, batch: Sequence[Segment]) -> Sequence[Scores]:
        """The same, for a caller that can mostly do with each row's likeliest tokens."""

    def close(self) -> None: ...


@runtime_checkable
class TrimsHead(Protocol):
    def trim_head(self, tokens: Sequence[int]) -> None:
        """From now on give these tokens' logits alone, or all for none."""


@runtime_checkable
class SkipsLayers(Protocol):
    """A backend that can leave sublayers out. It rewinds no later than the first token that did."""

    def prepare_skipping(self) -> None:
        """Load what skipping needs, or raise the reason why it cannot be done."""


class SingleSequence(Backend, Cache, ABC):
    """An engine that has one cache, and so is its own. A new cache ends the one before."""

    batch_invariant, max_sequences, checkpoint_bytes = False, 1, 0
    is_recurrent, step_rows, aligns_prompts = False, 0, False
    expert_costs: Sequence[float] = ()
    _vocabulary: int

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes

    def new_cache(self) -> Cache:
        self.truncate(0)
        return self

    def run(self, batch: Sequence[Segment]) -> list[Logits]:
        (segment,) = batch
        return [self._forward(self._checked(segment))]

    def run_to_choose(self, batch: Sequence[Segment]) -> Sequence[Scores]:
        return self.run(batch)

    def forward(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        outputs: int,
        steps: Steps | None = None,
    ) -> Logits:
        return self.run([Segment(self, tokens, parents, outputs, steps)])[0]

    def end_prompt(self) -> None:
        return

    def _checked(self, segment: Segment) -> Segment:
        count = len(segment.tokens)
        if count != len(segment.parents) or not 0 <= segment.outputs <= count:
            raise ValueError("each token needs a parent, and outputs cannot outnumber tokens")
        if not all(0 <= token < self._vocabulary for token in segment.tokens):
            raise EdgespecError(f"token ids must be from 0 to {self._vocabulary - 1}")
        return segment

    @abstractmethod
    def _forward(self, segment: Segment) -> Logits: ...
