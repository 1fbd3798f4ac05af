"""A backend over an engine that holds a single line of tokens. Each branch costs a pass."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from edgespec.backends.contract import Logits, Segment, SingleSequence
from edgespec.backends.pending import PendingTree, shared_length


class Line(Protocol):
    prompt_rows: int
    head_rows: int

    def run(self, tokens: Sequence[int], start: int, logits: Logits) -> None:
        """Append tokens to the `start` that it holds. Fills `logits` for the last of them."""

    def rewind(self, length: int) -> int:
        """Returns the length reached."""

    def cache_bytes(self, length: int) -> int: ...

    def close(self) -> object: ...


class Chained(SingleSequence):
    trees = False

    def __init__(
        self, line: Line, name: str, vocabulary: int, context: int, row_counts: tuple[int, ...] = ()
    ) -> None:
        self.name, self.context, self.row_counts = name, context, row_counts
        self.prompt_rows, self._line, self._vocabulary = line.prompt_rows, line, vocabulary
        self._committed: list[int] = []
        self._pending: list[int] = []
        self._tree = PendingTree(0)
        self._held: list[int] = []  # by the engine

    @property
    def length(self) -> int:
        return len(self._committed)

    @property
    def kv_bytes(self) -> int:
        return self._line.cache_bytes(self.length)

    def _forward(self, segment: Segment) -> Logits:
        logits, done = np.empty((segment.outputs, self._line.head_rows), np.float32), 0
        for tokens, start, outputs in self._passes(segment):
            self._line.run(tokens, start, logits[done : (done := done + outputs)])
        return logits

    def _passes(self, segment: Segment) -> Iterator[tuple[list[int], int, int]]:
        """The tokens to append, where they start, and how many of the last are outputs."""
        tokens, parents = segment.tokens, segment.parents
        first, silent = len(self._pending), len(tokens) - segment.outputs
        self._tree.extend(parents, self.context)
        self._pending += tokens
        starts = [row for row, parent in enumerate(parents) if not row or parent != first + row - 1]
        for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
            outputs = max(stop - max(start, silent), 0)
            yield from self._reach(self._line_to(first + stop - 1), outputs)

    def _pass_end(self, start: int) -> int:
        return start + self.prompt_rows

    def commit(self, path: Sequence[int]) -> None:
        if not self._tree.is_chain(path):
            raise ValueError("the path is not a chain of pending nodes")
        self._committed += [self._pending[node] for node in path]
        self._keep(self.length)

    def truncate(self, length: int) -> int:
        return self._keep(length)

    def _keep(self, length: int) -> int:
        del self._committed[max(length, 0) :]
        self._pending, self._tree = [], PendingTree(self.length)
        if not self._committed:  # a cold start must not find old tokens in the engine
            del self._held[self._line.rewind(0) :]
        return self.length

    def close(self) -> None:
        self._line.close()

    def _line_to(self, node: int) -> list[int]:
        path = []
        while node >= 0:
            path.append(self._pending[node])
            node = self._tree.parents[node]
        return self._committed + path[::-1]

    def _reach(self, line: list[int], outputs: int) -> Iterator[tuple[list[int], int, int]]:
        held, silent = self._held, len(line) - outputs
        shared = min(shared_length(held, line), silent)
        if shared < len(held):
            del held[self._line.rewind(shared) :]
        while (start := len(held)) < len(line):
            stop = min(self._pass_end(start), len(line))
            yield line[start:stop], start, max(stop - max(start, silent), 0)
            held += line[start:stop]
