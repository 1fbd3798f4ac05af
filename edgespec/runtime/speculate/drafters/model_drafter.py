"""What drafters with weights of their own share: a budget, and a trimmed head."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Self, cast

from edgespec.backends.contract import Backend, Scores, SharedCache, TrimsHead
from edgespec.backends.top import Top, top_tokens
from edgespec.errors import EdgespecError
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Drafter, Verdict
from edgespec.sources import Source
from edgespec.text.spelling import Pieces

MAX_ADDED_ROWS = 4096
_SMALL_MODEL_OVERHEAD = 1.25  # its attention and its many short stages weigh more
_UNCALIBRATED_HEAD_SHARE, AMPLE_ROWS = 0.4, 32768


class ModelDrafter(Drafter):
    """Its own tokens, which are the rows of its head, are called pieces."""

    taps: Sequence[int] = ()  # the target's layers whose outputs it reads
    _sequence: CachedSequence  # these two only in a sequence's copy
    _in_head: set[int]

    def __init__(
        self, backend: Backend, source: Source, target: Source, ranking: Sequence[int]
    ) -> None:
        """`ranking` has the most used pieces first."""
        facts, is_own = source.facts, source is target.draft
        self.backend, self.can_trim = backend, isinstance(backend, TrimsHead)
        self._vocabulary = facts.vocabulary
        self.ranking = [piece for piece in ranking if piece < facts.vocabulary]
        if (rows := facts.trimmed_rows) > len(self.ranking):
            raise EdgespecError(f"{target.location} is damaged: its trimmed head has unranked rows")
        if self.can_trim and not (is_own and target.tables):
            rows = min(int(_UNCALIBRATED_HEAD_SHARE * len(self.ranking)), AMPLE_ROWS)
        share = max(
            facts.pass_bytes(rows) / target.facts.pass_bytes(),
            facts.body_weights / target.facts.body_weights,
        )
        agreement = facts.agreement if is_own else None
        self.budget = DraftBudget(backend, _SMALL_MODEL_OVERHEAD * share, agreement)
        self.trim_head(rows)

    @property
    def head_rows(self) -> int:
        return len(self._head) or self._vocabulary

    def trim_head(self, rows: int) -> None:
        """VocabTrim (Goel et al., 2025): score only the most used pieces, or all for 0.

        Each sequence adds the rows of those that come up in it.
        """
        self._head, self.base_rows = self.ranking[:rows], rows
        if self.can_trim:
            cast(TrimsHead, self.backend).trim_head(self._head)

    def pieces(self, token: int) -> Pieces:
        """Those that stand for one of the target's tokens."""
        raise NotImplementedError

    def for_sequence(self, target: CachedSequence) -> Self:
        own = copy.copy(self)
        own._sequence = CachedSequence(self.backend)
        own._head, own._in_head = self._head.copy(), set(self._head)
        return own

    def observe(self, verdict: Verdict) -> None:
        self._note([*verdict.history[-len(verdict.path) :], *chain(*verdict.top[0])])

    def _likeliest(self, logits: Scores, usable: int | None = None) -> Top:
        columns, logprobs = top_tokens(logits, CANDIDATES, usable)
        head = self._head
        return [[head[column] for column in row] for row in columns] if head else columns, logprobs

    def _renew_head(self, history: Sequence[int], *, is_stale: bool = False) -> None:
        if is_stale or self.head_rows > self.base_rows + MAX_ADDED_ROWS:
            self._in_head.difference_update(self._head[self.base_rows :])
            del self._head[self.base_rows :]
            self._extend_head([])
        self._note(history)

    def _note(self, tokens: Sequence[int]) -> None:
        if self._head and (new := set(chain(*map(self.pieces, set(tokens)))) - self._in_head):
            self._extend_head(sorted(new))

    def _extend_head(self, pieces: list[int]) -> None:
        if self.can_trim:
            cache = cast(SharedCache, self._sequence.cache)
            cache.extend_head(len(self._head) - self.base_rows, pieces)
            self._head += pieces
            self._in_head.update(pieces)
