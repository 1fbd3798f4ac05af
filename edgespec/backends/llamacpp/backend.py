"""The backend that runs a GGUF file through llama.cpp. Each branch of a tree is a sequence."""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.contract import Logits, Segment, SingleSequence
from edgespec.backends.llamacpp.context import (
    BATCH_ROWS,
    MAX_SEQUENCES,
    LlamaContext,
)
from edgespec.backends.pending import PendingTree
from edgespec.gguf.source import SPARE_CELLS

NAME = "gguf"


class GgufBackend(SingleSequence):
    name = NAME
    prompt_rows = BATCH_ROWS
    trees = True

    def __init__(self, llama: LlamaContext, vocabulary: int, context: int) -> None:
        self.context, self._llama, self._vocabulary = context, llama, vocabulary
        self.row_counts = llama.row_counts
        self._settle(0, 0)

    @property
    def length(self) -> int:
        return self._tree.committed

    @property
    def kv_bytes(self) -> int:
        return self._llama.cache_bytes(self._trunk) if self.length else 0

    def _forward(self, segment: Segment) -> Logits:
        tokens, parents, outputs = segment.tokens, segment.parents, segment.outputs
        tree, first, silent = self._tree, len(self._tree), len(tokens) - outputs
        if not first:
            self._llama.reserve(self.length + len(tokens) + SPARE_CELLS, self._trunk)
        tree.extend(parents, self.context)
        logits = np.empty((outputs, self._llama.head_rows), np.float32)
        try:
            for start in range(0, len(tokens), BATCH_ROWS):
                stop = min(start + BATCH_ROWS, len(tokens))
                self._llama.decode(
                    tokens[start:stop],
                    tree.positions[first + start : first + stop],
                    self._branch_out(first + start, first + stop),
                    logits[max(start - silent, 0) : max(stop - silent, 0)],
                )
        except BaseException:
            self.commit([])
            raise
        return logits

    def commit(self, path: Sequence[int]) -> None:
        if not self._tree.is_chain(path):
            raise ValueError("the path is not a chain of pending nodes")
        self._keep(self._sequence_of[path[-1] if path else -1], self.length + len(path))

    def truncate(self, length: int) -> int:
        self._keep(self._trunk, max(min(length, self.length), 0))
        return self.length

    def close(self) -> None:
        self._llama.close()

    def _branch_out(self, first: int, end: int) -> list[list[int]]:
        """The sequences that each of these nodes belongs to: those of all its descendants."""
        parents, shared = self._tree.parents, list[list[int]]()
        for node in range(first, end):
            sequence = self._sequence_of[parent := parents[node]]
            if self._tips[sequence] != parent:
                if len(self._tips) == MAX_SEQUENCES:
                    raise ValueError(f"a tree may have {MAX_SEQUENCES} branches")
                sequence = (self._trunk + len(self._tips)) % MAX_SEQUENCES
                while parent >= first:
                    shared[parent - first].append(sequence)
                    parent = parents[parent]
                cached = self.length if parent < 0 else self._tree.positions[parent] + 1
                self._llama.copy(self._sequence_of[parent], sequence, cached)
            self._sequence_of[node], self._tips[sequence] = sequence, node
            shared.append([sequence])
        return shared

    def _keep(self, sequence: int, length: int) -> None:
        if len(self._tips) > 1:
            self._llama.keep_only(sequence)
        self._settle(sequence, self._llama.cut(sequence, length))

    def _settle(self, trunk: int, length: int) -> None:
        self._trunk, self._tree = trunk, PendingTree(length)
        self._sequence_of, self._tips = {-1: trunk}, {trunk: -1}  # by node, and by sequence


class LlamaLine:
    """One sequence, for a model that has no other."""

    prompt_rows = BATCH_ROWS

    def __init__(self, llama: LlamaContext) -> None:
        self._llama, self.head_rows, self.close = llama, llama.head_rows, llama.close

    def run(self, tokens: Sequence[int], start: int, logits: Logits) -> None:
        self._llama.reserve(start + len(tokens), 0)
        self._llama.decode(tokens, range(start, start + len(tokens)), [[0]] * len(tokens), logits)

    def rewind(self, length: int) -> int:
        return self._llama.cut(0, length)

    def cache_bytes(self, length: int) -> int:
        return self._llama.cache_bytes(0)
