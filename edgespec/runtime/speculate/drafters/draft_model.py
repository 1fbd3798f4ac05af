"""Draft tokens from a small model, scored a tree at a time."""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Self, cast

from edgespec.backends.contract import Backend, SharedCache, TrimsHead
from edgespec.backends.top import top_tokens
from edgespec.errors import EdgespecError
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Drafter, Verdict, from_logprobs
from edgespec.runtime.speculate.drafters.pending import ROOT, PendingPieces
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import Source
from edgespec.text.spelling import Pieces

_MAX_ADDED_ROWS = 4096
# Of a long text it reads only the start, where attention rests, and the end. The suffix drafter
# finds what an answer copies from the rest.
OPENING_TOKENS, TAIL_TOKENS = 16, 176
# It drafts better from all the text. Each token of an answer pays for reading this many more.
READ_FOR_A_TOKEN = 4
_SMALL_MODEL_OVERHEAD = 1.25  # its attention and its many short stages weigh more
_UNCALIBRATED_HEAD_SHARE, _AMPLE_ROWS = 0.4, 32768


class DraftModel(Drafter):
    """It reads each of the target's tokens as pieces: here just one, which has the same id."""

    _sequence: CachedSequence  # these three only in a sequence's copy
    _positions: list[int]  # in the target's text, of what it has read
    _in_head: set[int]

    def __init__(
        self, backend: Backend, source: Source, target: Source, ranking: Sequence[int]
    ) -> None:
        """`ranking` has the most used pieces first."""
        facts, is_own = source.facts, source is target.draft
        self.backend, self.can_trim = backend, isinstance(backend, TrimsHead)
        self._vocabulary, self._target_vocabulary = facts.vocabulary, target.facts.vocabulary
        self.ranking = [piece for piece in ranking if piece < facts.vocabulary]
        if (rows := facts.trimmed_rows) > len(self.ranking):
            raise EdgespecError(f"{target.location} is damaged: its trimmed head has unranked rows")
        if self.can_trim and not (is_own and target.tables):
            rows = min(int(_UNCALIBRATED_HEAD_SHARE * len(self.ranking)), _AMPLE_ROWS)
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
        """The target's head may be padded further than the draft's."""
        return (token if token < self._vocabulary else 0,)

    def for_sequence(self, target: CachedSequence) -> Self:
        own = copy.copy(self)
        own._sequence, own._positions = CachedSequence(self.backend), []
        own._head, own._in_head = self._head.copy(), set(self._head)
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        self._pending, self._slots = PendingPieces(self._sequence), dict[Node, int]()
        self._prompt_tokens = len(history)
        self._rewind(history, [each for each in self._positions if each < len(history) - 1])

    def backlog(self, history: Sequence[int]) -> int:
        return 0 if self._slots else len(self._text(history, self._unread(len(history) - 1)))

    def prefill(self, history: Sequence[int]) -> None:
        part = self._sequence.passes(self._unread(len(history) - 1))[0]
        room = self.backend.context - len(self._sequence.tokens)
        for pieces in self._sequence.passes(self._text(history, part)[:room]):
            self._sequence.append(pieces, 0)
        self._positions += part

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        slots, pending = self._slots, self._pending
        if not slots:
            self._above_root = pending.add(
                ROOT, self._text(history, self._unread(len(history) - 1))
            )
        for node in nodes:
            above = slots[node.parent] if node.parent else self._above_root
            slots[node] = pending.add(above, self.pieces(node.token), scored=True)
        self.passes = 0
        self._score()
        return self._features(nodes)

    def observe(self, verdict: Verdict) -> None:
        root = len(verdict.history) - len(verdict.path) - 1
        if slots := self._slots:
            kept = [node for node in verdict.path if node in slots]
            self._pending.commit(slots[kept[-1]])
            self._positions += self._unread(root)
            self._positions += range(root, root + len(kept))
            self._pending, self._slots = PendingPieces(self._sequence), {}
        read = self._positions
        if read and read[-1] >= len(read) and len(verdict.history) <= self._most_unread(root):
            self._rewind(verdict.history, [each for i, each in enumerate(read) if each == i])
        self._note([*verdict.history[-len(verdict.path) :], *chain(*verdict.top[0])])

    def _features(self, nodes: Sequence[Node]) -> list[list[Features]]:
        tops = (self._pending.top.get(self._slots[node]) for node in nodes)
        return [[from_logprobs("draft", *top)] if top else [] for top in tops]

    def _score(self) -> None:
        """Run the pending pieces that are new."""
        if (ran := self._pending.run()) is None:
            return
        slots, logits = ran
        if head := self._head:
            columns, logprobs = top_tokens(logits, CANDIDATES)
            pieces = [[head[column] for column in row] for row in columns]
        else:
            pieces, logprobs = top_tokens(logits[:, : self._target_vocabulary], CANDIDATES)
        self._pending.top.update(zip(slots, zip(pieces, logprobs, strict=True), strict=True))
        self.passes += 1

    def _spelt(self, history: Sequence[int], positions: Iterable[int]) -> list[Pieces]:
        return [self.pieces(history[position]) for position in positions]

    def _text(self, history: Sequence[int], positions: Iterable[int]) -> list[int]:
        return list(chain(*self._spelt(history, positions)))

    def _rewind(self, history: Sequence[int], positions: Sequence[int]) -> None:
        """Keep what it has read at these positions, as far as the text there is the same."""
        cache, spelt = self._sequence.cache, self._spelt(history, positions)
        text, ends = list(chain(*spelt)), [0, *accumulate(map(len, spelt))]
        count = len(spelt)
        while (reached := self._sequence.rewind(text[: ends[count]])) < ends[count]:
            count = bisect_right(ends, reached) - 1  # the tokens that it has whole
        del self._positions[count:]
        # A checkpoint has the rows of its own time.
        if self._sequence.cache is not cache or self.head_rows > self.base_rows + _MAX_ADDED_ROWS:
            self._in_head.difference_update(self._head[self.base_rows :])
            del self._head[self.base_rows :]
            self._extend_head([])
        self._note(history)

    def _most_unread(self, end: int) -> int:
        return OPENING_TOKENS + TAIL_TOKENS + READ_FOR_A_TOKEN * (end + 1 - self._prompt_tokens)

    def _unread(self, end: int) -> Sequence[int]:
        """The positions that it has to read before the one at `end`."""
        start = self._positions[-1] + 1 if self._positions else 0
        if end - start <= self._most_unread(end):
            return range(start, end)
        return [*range(start, OPENING_TOKENS), *range(end - TAIL_TOKENS, end)]

    def _note(self, tokens: Sequence[int]) -> None:
        if self._head and (new := set(chain(*map(self.pieces, set(tokens)))) - self._in_head):
            self._extend_head(sorted(new))

    def _extend_head(self, pieces: list[int]) -> None:
        if self.can_trim:
            cache = cast(SharedCache, self._sequence.cache)
            cache.extend_head(len(self._head) - self.base_rows, pieces)
            self._head += pieces
            self._in_head.update(pieces)
