"""Draft tokens from a small model, scored a tree at a time."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Self

from edgespec.backends.contract import Backend
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.drafters.contract import Verdict, from_logprobs
from edgespec.runtime.speculate.drafters.model_drafter import ModelDrafter
from edgespec.runtime.speculate.drafters.pending import ROOT, PendingPieces
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import Source
from edgespec.text.spelling import Pieces

# Of a long text it reads only the start, where attention rests, and the end. The suffix drafter
# finds what an answer copies from the rest.
OPENING_TOKENS, TAIL_TOKENS = 16, 176
# It drafts better from all the text. Each token of an answer pays for reading this many more.
READ_FOR_A_TOKEN = 4


class DraftModel(ModelDrafter):
    """It reads each of the target's tokens as pieces: here just one, which has the same id."""

    _positions: list[int]  # in the target's text, of what it has read. Only in a sequence's copy

    def __init__(
        self, backend: Backend, source: Source, target: Source, ranking: Sequence[int]
    ) -> None:
        super().__init__(backend, source, target, ranking)
        self._usable = target.facts.vocabulary  # of its head's rows, which may be padded further

    def pieces(self, token: int) -> Pieces:
        """The target's head may be padded further than the draft's."""
        return (token if token < self._vocabulary else 0,)

    def for_sequence(self, target: CachedSequence) -> Self:
        own = super().for_sequence(target)
        own._positions = []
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
        super().observe(verdict)

    def _features(self, nodes: Sequence[Node]) -> list[list[Features]]:
        tops = (self._pending.top.get(self._slots[node]) for node in nodes)
        return [[from_logprobs("draft", *top)] if top else [] for top in tops]

    def _score(self) -> None:
        """Run the pending pieces that are new."""
        if (ran := self._pending.run()) is None:
            return
        slots, logits = ran
        pieces, logprobs = self._likeliest(logits, self._usable)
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
        self._renew_head(history, is_stale=self._sequence.cache is not cache)

    def _most_unread(self, end: int) -> int:
        return OPENING_TOKENS + TAIL_TOKENS + READ_FOR_A_TOKEN * (end + 1 - self._prompt_tokens)

    def _unread(self, end: int) -> Sequence[int]:
        """The positions that it has to read before the one at `end`."""
        start = self._positions[-1] + 1 if self._positions else 0
        if end - start <= self._most_unread(end):
            return range(start, end)
        return [*range(start, OPENING_TOKENS), *range(end - TAIL_TOKENS, end)]
