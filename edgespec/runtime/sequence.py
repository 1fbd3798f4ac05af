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
from edgespec.runtime.early_exit import Schedule

KEPT_STATES = 256
_MAX_CHECKPOINTS = 64
_HEADER_TOKENS = 8  # after a control token, such as a role's name, which an edit leaves as it is


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    start, most = 0, min(len(one), len(other))
    while start < most and one[start : start + 256] == other[start : start + 256]:  # far quicker
        start += 256
    return next((i for i in range(start, most) if one[i] != other[i]), most)


class CachedSequence:
    """A cache that gives pages back cannot be rewound far, so its sequence keeps checkpoints.

    They are taken at control tokens, which end messages, at a prompt's end, and at forks.
    """

    def __init__(
        self, backend: Backend, control_tokens: Set[int] = frozenset(), taps: Sequence[int] = ()
    ) -> None:
        """It keeps the outputs of the `taps` layers, side by side, for its latest tokens."""
        self.states: list[NDArray[np.float32]] = []
        self._taps = taps
        self._tapped: Segment | None = None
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
        self._tapped = segment if self._taps else None
        if self._schedule:
            positions: list[int] = []
            for parent in parents:
                positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
            if max(positions) >= self._schedule.start:
                segment.steps = self._schedule.steps(positions)
        return segment

    def forward(self, tokens: Sequence[int], parents: Sequence[int], outputs: int) -> Logits:
        return self.backend.run([self.segment(tokens, parents, outputs)])[0]

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Run and commit one pass of tokens."""
        logits = self.forward(tokens, range(-1, len(tokens) - 1), outputs)
        self.commit(range(len(tokens)), tokens)
        return logits

    def prefill(self, tokens: Sequence[int], schedule: Schedule | None = None) -> None:
        """Leave the cache holding exactly these tokens."""
        for part in self.passes(tokens[self.rewind(tokens, schedule) :]):
            self.append(part, 0)

    def passes(self, tokens: Sequence[int]) -> list[Sequence[int]]:
        """Of even size, since a last short one would wait for memory."""
        size, count = len(tokens), -(-len(tokens) // self.backend.prompt_rows)
        return [tokens[size * i // count : size * (i + 1) // count] for i in range(count)]

    def commit(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        start = len(self.tokens)
        self.cache.commit(path)
        self.tokens += tokens
        if self._tapped and (tapped := self._tapped.tapped) is not None:
            self.states += [tapped[:, row].flatten() for row in path]
            del self.states[:-KEPT_STATES]
        recent = self.tokens[max(start - _HEADER_TOKENS, 0) :]
        if start < self._fork <= len(self.tokens) or not self._control_tokens.isdisjoint(recent):
            self._checkpoint(start)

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
        while len(kept) > _MAX_CHECKPOINTS or (
            sum(a.bytes_beyond(b) for (_, a), (_, b) in pairwise(kept))
            > self.backend.checkpoint_bytes
        ):
            # The one whose loss would cost the fewest tokens to run again.
            gaps = [b - a for a, b in pairwise([0, *(each.length for _, each in kept[:-1])])]
            del kept[gaps.index(min(gaps))]
