"""Guesses from a small model with the target's token ids, scored a tree at a time."""

from collections.abc import Callable, Sequence

from edgespec.backends.contract import Backend, TrimsHead
from edgespec.backends.top import top_tokens
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Evidence, from_logprobs
from edgespec.runtime.speculate.tree import Node

_MAX_ADDED_ROWS = 4096


class DraftModel:
    def __init__(
        self,
        backend: Backend,
        *,
        vocabulary: int,
        target_vocabulary: int,
        head_tokens: Sequence[int],
        relative_cost: float,
        agreement: float | None,
    ) -> None:
        """`head_tokens` are the trimmed head's rows, or none for the whole head."""
        self.backend, self.sequence = backend, CachedSequence(backend)
        self.relative_cost, self.agreement = relative_cost, agreement
        self._vocabulary, self._target_vocabulary = vocabulary, target_vocabulary
        self._slots: dict[Node, int] = {}  # the nodes in the backend's pending tree
        self._backlog: list[int] = []  # the pending chain that leads up to their root
        self.set_head(head_tokens)

    @property
    def head_rows(self) -> int:
        return len(self._head) or self._vocabulary

    def set_head(self, tokens: Sequence[int]) -> None:
        """VocabTrim (Goel et al., 2025): score only these tokens, and those that are added."""
        self._head, self._in_head, self.base_rows = list(tokens), set(tokens), len(tokens)
        if isinstance(backend := self.backend, TrimsHead):
            backend.trim_head(0, self._head)

    def begin(self, history: Sequence[int]) -> None:
        self._slots = {}
        self.sequence.rewind(self._known(history[:-1]))
        if len(self._head) > self.base_rows + _MAX_ADDED_ROWS:
            self._drop_added_rows()
        self.add_to_head(history)

    def add_to_head(self, tokens: Sequence[int]) -> None:
        if not self._head or self._in_head.issuperset(tokens):
            return
        if isinstance(backend := self.backend, TrimsHead):
            new = sorted(t for t in set(tokens) - self._in_head if t < self._vocabulary)
            backend.trim_head(len(self._head), new)
            self._head += new
            self._in_head.update(new)

    def backlog(self, history: Sequence[int]) -> int:
        return 0 if self._slots else len(history) - 1 - len(self.sequence.tokens)

    def catch_up(self, history: Sequence[int], stop: Callable[[], bool]) -> None:
        self.sequence.extend(self._known(history[len(self.sequence.tokens) : -1]), 0, stop)

    def score(self, history: Sequence[int], nodes: Sequence[Node]) -> list[Evidence]:
        slots, tokens = self._slots, []
        if not slots:
            tokens = self._known(history[len(self.sequence.tokens) : -1])
            self._backlog = tokens.copy()
        parents = list(range(-1, len(tokens) - 1))
        for node in nodes:
            parents.append(slots[node.parent] if node.parent else len(self._backlog) - 1)
            slots[node] = len(self._backlog) + len(slots)
        tokens += self._known([node.token for node in nodes])
        logits = self.backend.forward(tokens, parents, len(nodes))
        if head := self._head:
            columns, logprobs = top_tokens(logits, CANDIDATES)
            guesses = [[head[column] for column in row] for row in columns]
        else:
            guesses, logprobs = top_tokens(logits[:, : self._target_vocabulary], CANDIDATES)
        return [from_logprobs("draft", *row) for row in zip(guesses, logprobs, strict=True)]

    def end_proposal(self) -> None:
        """Its cache is its own."""

    def accept(self, path: Sequence[Node]) -> None:
        if slots := self._slots:
            kept = [node for node in path if node in slots]
            self.sequence.commit(
                [*range(len(self._backlog)), *(slots[node] for node in kept)],
                self._backlog + self._known([node.token for node in kept]),
            )
            self._slots = {}

    def reset(self) -> None:
        self._slots = {}
        self.sequence.rewind([])
        self._drop_added_rows()

    def _drop_added_rows(self) -> None:
        if self._head and isinstance(backend := self.backend, TrimsHead):
            backend.trim_head(self.base_rows, [])
            self._in_head.difference_update(self._head[self.base_rows :])
            del self._head[self.base_rows :]

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target's head may be padded further than the draft's."""
        return [token if token < self._vocabulary else 0 for token in tokens]
