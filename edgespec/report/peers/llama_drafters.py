"""llama.cpp's drafting rules, which its C API does not offer. Each object serves one answer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.report.peers.llama_api import Context


class Drafter(Protocol):
    def start(self, prompt: Sequence[int]) -> None:
        """Forget earlier answers and read a prompt."""

    def draft(self, history: list[int], most: int) -> list[int]:
        """What may follow the prompt and the answer so far, which only grow between calls."""


class DraftSimple:
    """`draft-simple`: a draft model's greedy tokens, for as long as it is sure enough."""

    def __init__(self, context: Context, vocabulary: int, n_max: int, p_min: float) -> None:
        self._context = context
        self._vocabulary = vocabulary  # the target's, which a padded head may exceed
        self._n_max = n_max
        self._p_min = p_min
        self._settled = 0  # cached tokens that were not drafted

    def start(self, prompt: Sequence[int]) -> None:
        self._context.truncate(0)
        self._context.run(prompt)
        self._settled = len(prompt)

    def draft(self, history: list[int], most: int) -> list[int]:
        cached, kept = self._context.tokens, self._settled
        while kept < min(len(cached), len(history) - 1) and cached[kept] == history[kept]:
            kept += 1
        self._context.truncate(kept)
        self._settled = kept
        drafted: list[int] = []
        pending = history[kept:]
        while len(drafted) < min(most, self._n_max):
            logits = self._context.run(pending)[0, : self._vocabulary]
            if self._p_min > 0 and _confidence(logits) < self._p_min:
                break
            pending = [int(logits.argmax())]
            drafted += pending
        return drafted


def _confidence(logits: NDArray[np.float32]) -> float:
    """The best token's probability among the ten best."""
    best = np.partition(logits, -10)[-10:]
    return float(1 / np.exp(best - best.max()).sum())


class NgramSimple:
    """`ngram-simple`: up to m tokens that followed the latest earlier copy of the last n."""

    def __init__(self, size_n: int, size_m: int) -> None:
        self._n = size_n
        self._m = size_m
        self._ends: dict[tuple[int, ...], int] = {}  # n-gram -> where its latest copy ends
        self._next_end = 0

    def start(self, prompt: Sequence[int]) -> None:
        self._ends.clear()
        self._next_end = self._n + 1  # llama.cpp never matches at position 0
        self._index(prompt, len(prompt))

    def draft(self, history: list[int], most: int) -> list[int]:
        earlier = len(history) - 1  # the newest token is looked up, but never copied
        self._index(history, earlier)
        end = self._ends.get(tuple(history[-self._n :]))
        if end is None or earlier <= self._n + self._m + 1:
            return []
        copied = history[end : min(end + self._m, earlier)]
        return copied[:most] if len(copied) >= self._n else []

    def _index(self, tokens: Sequence[int], length: int) -> None:
        for end in range(self._next_end, length):
            self._ends[tuple(tokens[end - self._n : end])] = end
        self._next_end = max(self._next_end, length)


class NgramCache:
    """`ngram-cache` with no cache files: the usual successor of the last 4, 3, 2 or 1 tokens."""

    # (n, fewest sightings of the n-gram, least percentage of them that one successor has)
    _RULES = ((4, 1, 50), (3, 1, 50), (2, 2, 50), (1, 2, 66))

    def __init__(self, n_max: int) -> None:
        self._n_max = n_max
        self._successors: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._counted = 0

    def start(self, prompt: Sequence[int]) -> None:
        self._successors.clear()
        self._counted = 0
        self._count(prompt)

    def draft(self, history: list[int], most: int) -> list[int]:
        self._count(history)
        drafted: list[int] = []
        while len(drafted) < min(most, self._n_max):
            token = self._usual_successor(history[-4:] + drafted)
            if token is None:
                break
            drafted.append(token)
        return drafted

    def _count(self, tokens: Sequence[int]) -> None:
        for n, _, _ in self._RULES:
            for end in range(max(self._counted, n), len(tokens)):
                self._successors[tuple(tokens[end - n : end])][tokens[end]] += 1
        self._counted = len(tokens)

    def _usual_successor(self, tail: list[int]) -> int | None:
        for n, sightings, percentage in self._RULES:
            counts = self._successors.get(tuple(tail[-n:])) if len(tail) >= n else None
            if counts:
                token = max(reversed(counts), key=counts.__getitem__)  # the newer of two equals
                total = counts.total()
                if total >= sightings and 100 * counts[token] >= percentage * total:
                    return token
        return None
