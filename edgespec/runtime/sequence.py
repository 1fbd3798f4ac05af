"""A sequence: the tokens of one conversation, their cache, and the state of its drafters."""

from __future__ import annotations

import copy
from collections.abc import Sequence, Set
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import (
    Backend,
    Logits,
    SavedCache,
    Segment,
    SharedCache,
    SkipsLayers,
)
from edgespec.backends.pending import shared_length
from edgespec.runtime.early_exit import Schedule

KEPT_STATES = 256
MAX_CHECKPOINTS = 64
# Of a prefill pass, the last, to which a recurrent model can go back. Each costs memory.
OPEN_TOKENS = 16
_HEADER_TOKENS = 8  # after a control token, such as a role's name, which an edit leaves as it is


class CachedSequence:
    """A cache that gives pages back cannot be rewound far, so its sequence keeps checkpoints.

    They are taken at control tokens, which end messages, at a prompt's end, and at forks.
    A recurrent state is only known at the end of a pass, so its passes are cut at those places.
    """

    def __init__(
        self, backend: Backend, control_tokens: Set[int] = frozenset(), taps: Sequence[int] = ()
    ) -> None:
        """It keeps the outputs of the `taps` layers, side by side, for its latest tokens."""
        self.states: list[NDArray[np.float32]] = []
        self._taps = taps
        self._tapped: Segment | None = None
        self._is_prefilling = False
        self.backend, self.cache = backend, backend.new_cache()
        self.tokens: list[int] = []
        self.prompt_length = 0  # of its last answer
        self.is_restored = False  # so no drafter has seen its tokens
        self.drafters: dict[str, Any] = {}  # each `Drafter`, by name
        self._control_tokens, self._fork = control_tokens, 0
        self._schedule: Schedule | None = None
        self._checkpoints: list[tuple[int, SharedCache]] = []  # each with its `earliest`

    def fork(self) -> CachedSequence:
        """The same tokens on the same pages, with drafters that start afresh."""
        twin = copy.copy(self)
        twin.cache, twin.drafters = cast(SharedCache, self.cache).fork(), {}
        twin.tokens, twin._checkpoints = self.tokens.copy(), self._checkpoints.copy()
        twin.states = self.states.copy()
        return twin

    def shared_length(self, wanted: Sequence[int]) -> int:
        return shared_length(self.tokens, wanted)

    def reusable_length(self, wanted: Sequence[int]) -> int:
        """What `rewind` would keep."""
        shared = self.shared_length(wanted)
        if self.backend.max_sequences == 1:
            return shared
        caches = [cast(SharedCache, self.cache), *(cache for _, cache in self._checkpoints)]
        return max(cache.reachable(shared) for cache in caches)

    def resume(self, tokens: Sequence[int]) -> None:
        """Of a new sequence, into whose cache these tokens' pages have been loaded."""
        self.tokens = list(tokens[: cast(SavedCache, self.cache).resume(len(tokens))])
        self.is_restored = True

    def rewind(self, wanted: Sequence[int], schedule: Schedule | None = None) -> int:
        """Keep as much of the cache as `wanted` begins with, and return its length.

        The tokens that follow run under the schedule, until the next rewind.
        """
        self._schedule = schedule
        if schedule:
            cast(SkipsLayers, self.backend).prepare_skipping()
            wanted = wanted[: schedule.start]
        self._fork = shared = self.shared_length(wanted)
        if self._checkpoints:
            caches = [cast(SharedCache, self.cache), *(cache for _, cache in self._checkpoints)]
            best = max(caches, key=lambda cache: cache.reachable(shared))
            self.cache = self.cache if best is self.cache else best.fork()
        length = self.cache.truncate(shared)
        del self.states[max(len(self.states) - len(self.tokens) + length, 0) :]
        del self.tokens[length:]
        self._checkpoints = [each for each in self._checkpoints if each[1].length <= length]
        self._checkpoint(length)
        return length

    def segment(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Segment:
        """A whole tree of pending tokens, as a part of a batch."""
        segment = Segment(self.cache, tokens, parents, outputs, taps=self._taps)
        self._tapped, self._is_prefilling = segment if self._taps else None, False
        if self._schedule:
            positions: list[int] = []
            for parent in parents:
                positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
            if max(positions) >= self._schedule.start:
                segment.steps = self._schedule.steps(positions)
        return segment

    def chain(self, tokens: Sequence[int], outputs: int) -> Segment:
        """Tokens that will all be committed."""
        segment = self.segment(tokens, range(-1, len(tokens) - 1), outputs)
        segment.settled, self._is_prefilling = max(len(tokens) - OPEN_TOKENS, 0), True
        segment.prefix = self.tokens
        return segment

    def forward(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        return self.backend.run([self.segment(tokens, parents, outputs)])[0]

    def step_room(self) -> int:
        """How many more positions the next step can cover in one pass."""
        rows = self.backend.step_rows
        return rows - len(self.tokens) % rows if rows else self.backend.context

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run and commit one pass of tokens."""
        logits = self.backend.run([self.chain(tokens, outputs)])[0]
        self.commit(range(len(tokens)), tokens)
        return logits

    def prefill(self, tokens: Sequence[int], schedule: Schedule | None = None) -> None:
        """Leave the cache holding exactly these tokens."""
        for part in self.passes(tokens[self.rewind(tokens, schedule) :]):
            self.append(part, 0)

    def passes(self, tokens: Sequence[int]) -> list[Sequence[int]]:
        """Of even size, since a last short one would wait for memory."""
        parts, rows = [], self.backend.prompt_rows
        if self.backend.aligns_prompts:
            ends = [0, *range(rows - len(self.tokens) % rows, len(tokens), rows), len(tokens)]
            return [tokens[first:last] for first, last in pairwise(ends) if first < last]
        for start, end in pairwise([0, *self._cuts(tokens), len(tokens)]):
            size, count = end - start, -(-(end - start) // rows)
            ends = [start + size * i // max(count, 1) for i in range(count + 1)]
            parts += [tokens[first:last] for first, last in pairwise(ends)]
        return parts

    def _cuts(self, tokens: Sequence[int]) -> list[int]:
        """At the fork, and just after messages that end a whole pass or more since the last cut."""
        cuts, fork = [0], self._fork - len(self.tokens)
        for end in range(1, len(tokens) - OPEN_TOKENS if self.backend.is_recurrent else 0):
            follows = end >= _HEADER_TOKENS and tokens[end - _HEADER_TOKENS] in self._control_tokens
            if end == fork or (follows and end - cuts[-1] >= self.backend.prompt_rows):
                cuts.append(end)
        return cuts[1:]

    def commit(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        start = len(self.tokens)
        self.cache.commit(path)
        self.tokens += tokens
        if self._tapped and (tapped := self._tapped.tapped) is not None:
            self.states += [tapped[:, row].flatten() for row in path]
            del self.states[:-KEPT_STATES]
        is_recurrent = self.backend.is_recurrent
        first = len(self.tokens) - OPEN_TOKENS if is_recurrent else start - _HEADER_TOKENS
        ends_message = not self._control_tokens.isdisjoint(self.tokens[max(first, 0) :])
        if start < self._fork <= len(self.tokens) or (
            ends_message and (self._is_prefilling or not is_recurrent)
        ):
            self._checkpoint(max(start, first))

    @property
    def longest_part(self) -> SharedCache | None:
        """The checkpoint that ends the longest stretch, as a rule the system message."""
        caches = [cache for _, cache in self._checkpoints if cache.length < len(self.tokens)]
        stretches = [b - a for a, b in pairwise([0, *(cache.length for cache in caches)])]
        return caches[stretches.index(max(stretches))] if caches else None

    def end_prompt(self) -> None:
        self.cache.end_prompt()
        self.prompt_length = len(self.tokens)
        self._checkpoint(len(self.tokens) - 1)

    def _checkpoint(self, earliest: int) -> None:
        """One that resumes anywhere from `earliest`, which lies in the last pass, to here."""
        if not (self.backend.checkpoint_bytes and self.tokens):
            return
        kept, cache = self._checkpoints, cast(SharedCache, self.cache).fork()
        if kept and all(cache.reachable(n) == n for n in range(kept[-1][0], cache.length, 16)):
            earliest = kept.pop()[0]  # the new one serves for that too
        kept.append((earliest, cache))
        while len(kept) > MAX_CHECKPOINTS or (
            sum(a.bytes_beyond(b) for (_, a), (_, b) in pairwise(kept))
            > self.backend.checkpoint_bytes
        ):
            # The one whose loss would cost the fewest tokens to run again.
            gaps = [b - a for a, b in pairwise([0, *(each.length for _, each in kept[:-1])])]
            del kept[gaps.index(min(gaps))]
