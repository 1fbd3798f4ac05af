"""What the decoding round needs from an engine."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Steps = NDArray[np.uint8]  # [rows, sublayers] of Step


class Step(IntEnum):
    """What a row does at a sublayer. One that does not run it reads and stores nothing of it."""

    RUN = 0
    REFRESH = 1  # runs it, and notes what the adapter would have missed
    SKIP = 2
    ADAPT = 3  # adds the adapter's estimate instead
    CARRY = 4  # adds that, and a share of the miss that it takes over from its parent


class Backend(Protocol):
    """One model and its KV cache: committed tokens, and a tree of pending ones on top of them."""

    name: str
    context: int  # the most positions that one sequence may hold
    prompt_rows: int  # the best number of prompt tokens for one pass
    trees: bool  # whether branches share a pass; if not, each costs one of its own
    batch_invariant: bool  # whether a row's logits have the same bits in any pass
    row_counts: tuple[int, ...]  # ascending, if a pass is padded to one of a few sizes

    @property
    def length(self) -> int:
        """The number of committed tokens."""

    @property
    def kv_bytes(self) -> int:
        """The cache that the committed tokens occupy."""

    def forward(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        """Add tokens to the pending tree, and return [outputs, vocabulary] for the last of them.

        Pending nodes are numbered from 0 in the order given, across calls. A parent is an earlier
        pending node, or -1 for the end of the committed tokens. The caller keeps every path within
        `context`, but the tree may have more nodes than there are positions left.
        """

    def commit(self, path: Sequence[int]) -> None:
        """Keep this chain of pending nodes, which may be empty, and forget the rest."""

    def truncate(self, length: int) -> int:
        """Forget the pending tree, rewind to at most `length`, and return the length reached."""

    def end_prompt(self) -> None:
        """The committed tokens are a whole prompt, which some caches then compress."""

    def close(self) -> None: ...


@runtime_checkable
class TrimsHead(Protocol):
    """A backend whose output head can be changed while it runs."""

    def trim_head(self, keep: int, tokens: Sequence[int]) -> None:
        """Keep the trimmed head's first rows and add these tokens'. No rows is the whole head."""


@runtime_checkable
class SkipsLayers(Protocol):
    """A backend that can leave sublayers out. It rewinds no later than the first token that did."""

    def prepare_skipping(self) -> None:
        """Load what skipping needs, or raise the reason why it cannot be done."""

    def forward(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        outputs: int,
        steps: Steps | None = None,
    ) -> Logits: ...
