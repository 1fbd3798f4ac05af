"""Draft tokens from a small model with the target's token ids, scored a tree at a time."""

import copy
from collections.abc import Sequence
from typing import cast

from edgespec.backends.contract import Backend, SharedCache, TrimsHead
from edgespec.backends.top import top_tokens
from edgespec.bundle.tables import Tables
from edgespec.errors import EdgespecError
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Drafter, Verdict, from_logprobs
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import Source

_MAX_ADDED_ROWS = 4096
# Of a long text it reads only the start, where attention rests, and the end. The suffix drafter
# finds what an answer copies from the rest.
OPENING_TOKENS, TAIL_TOKENS = 16, 176
# It drafts better from all the text. Each token of an answer pays for reading this many more.
READ_FOR_A_TOKEN = 4
_SMALL_MODEL_OVERHEAD = 1.25  # its attention and its many short stages weigh more
_UNCALIBRATED_HEAD_SHARE, _AMPLE_ROWS = 0.4, 32768


class DraftModel(Drafter):
    _sequence: CachedSequence  # these three only in a sequence's copy
    _positions: list[int]  # of its tokens, in the target's text
    _in_head: set[int]

    def __init__(self, backend: Backend, source: Source, target: Source, tables: Tables) -> None:
        facts, is_own = source.facts, source is target.draft
        self.backend, self.can_trim = backend, isinstance(backend, TrimsHead)
        self._vocabulary, self._target_vocabulary = facts.vocabulary, target.facts.vocabulary
        ranking = tables.ranking.tolist()
        self.ranking = [token for token in ranking if token < facts.vocabulary]  # most used first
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
        """VocabTrim (Goel et al., 2025): score only the most used tokens, or all for 0.

        Each sequence adds the rows of the tokens that come up in it.
        """
        self._head, self.base_rows = self.ranking[:rows], rows
        if self.can_trim:
            cast(TrimsHead, self.backend).trim_head(self._head)

    def for_sequence(self, target: CachedSequence) -> "DraftModel":
        own = copy.copy(self)
        own._sequence, own._positions = CachedSequence(self.backend), []
        own._head, own._in_head = self._head.copy(), set(self._head)
        return own

    def begin(self, history: Sequence[int], known: int) -> None:
        self._slots: dict[Node, int] = {}  # the nodes in its pending tree
        self._backlog: list[int] = []  # the pending chain that leads up to their root
        self._prompt_tokens = len(history)
        self._rewind(history, [each for each in self._positions if each < len(history) - 1])

    def backlog(self, history: Sequence[int]) -> int:
        return 0 if self._slots else len(self._unread(len(history) - 1))

    def prefill(self, history: Sequence[int]) -> None:
        part = self._sequence.passes(self._unread(len(history) - 1))[0]
        self._sequence.append(self._known([history[position] for position in part]), 0)
        self._positions += part

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        slots, tokens = self._slots, []
        if not slots:
            tokens = self._known([history[position] for position in self._unread(len(history) - 1)])
            self._backlog = tokens.copy()
        parents = list(range(-1, len(tokens) - 1))
        for node in nodes:
            parents.append(slots[node.parent] if node.parent else len(self._backlog) - 1)
            slots[node] = len(self._backlog) + len(slots)
        tokens += self._known([node.token for node in nodes])
        logits = self._sequence.forward(tokens, parents, len(nodes))
        if head := self._head:
            columns, logprobs = top_tokens(logits, CANDIDATES)
            drafts = [[head[column] for column in row] for row in columns]
        else:
            drafts, logprobs = top_tokens(logits[:, : self._target_vocabulary], CANDIDATES)
        return [[from_logprobs("draft", *row)] for row in zip(drafts, logprobs, strict=True)]

    def observe(self, verdict: Verdict) -> None:
        root = len(verdict.history) - len(verdict.path) - 1
        if slots := self._slots:
            kept = [node for node in verdict.path if node in slots]
            self._sequence.commit(
                [*range(len(self._backlog)), *(slots[node] for node in kept)],
                self._backlog + self._known([node.token for node in kept]),
            )
            self._positions += self._unread(root)
            self._positions += range(root, root + len(kept))
            self._slots = {}
        read = self._positions
        if read and read[-1] >= len(read) and len(verdict.history) <= self._most_unread(root):
            self._rewind(verdict.history, [each for i, each in enumerate(read) if each == i])
        self._note(verdict.history[-len(verdict.path) :])
        self._note([token for row in verdict.top[0] for token in row])

    def _rewind(self, history: Sequence[int], positions: Sequence[int]) -> None:
        """Keep what it has read at these positions, as far as the text there is the same."""
        cache = self._sequence.cache
        kept = self._sequence.rewind(self._known([history[each] for each in positions]))
        del self._positions[kept:]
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
        if self._head and not self._in_head.issuperset(tokens):
            self._extend_head(
                sorted(t for t in set(tokens) - self._in_head if t < self._vocabulary)
            )

    def _extend_head(self, tokens: list[int]) -> None:
        if self.can_trim:
            cache = cast(SharedCache, self._sequence.cache)
            cache.extend_head(len(self._head) - self.base_rows, tokens)
            self._head += tokens
            self._in_head.update(tokens)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target's head may be padded further than the draft's."""
        return [token if token < self._vocabulary else 0 for token in tokens]
