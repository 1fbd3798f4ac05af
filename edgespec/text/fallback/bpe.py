"""Byte-pair encoding of one word, in n log n steps."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from edgespec.text.fallback.components import Component, Unsupported

_GONE = -1  # a symbol that has merged into its left neighbour, or the end of the word


class _Merges:
    """In sorted arrays: as a dictionary, Gemma 4's half a million would take 100 MB."""

    def __init__(self, listed: Iterable[str | Sequence[str]], ids: Mapping[str, int]) -> None:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in listed)
        rows = ((ids[left] << 32 | ids[right], ids[left + right]) for left, right in pairs)
        table = np.fromiter(rows, np.dtype((np.int64, 2)))
        ranks = np.argsort(table[:, 0], kind="stable")
        self._pairs, self._merged = table[ranks, 0].data, table[ranks, 1].data
        self._ranks = ranks.data

    def get(self, left: int, right: int) -> tuple[int, int] | None:
        """The rank and the merged token. Of a pair that is listed twice, the later counts."""
        at = bisect_right(self._pairs, pair := left << 32 | right) - 1
        return (self._ranks[at], self._merged[at]) if at >= 0 and self._pairs[at] == pair else None


class BytePairs:
    def __init__(self, model: Component) -> None:
        if (kind := model.get("type", "BPE")) != "BPE":
            raise Unsupported(f"the model {kind}")
        for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(setting):
                raise Unsupported(f"BPE with {setting}")
        self.vocabulary: dict[str, int] = model["vocab"]
        ids = self.vocabulary
        if not all(type(id) is int and 0 <= id < 1 << 31 for id in ids.values()):
            raise ValueError("its token ids are not all whole numbers")
        self._merges = _Merges(model["merges"], ids)
        self._unknown = ids.get(model.get("unk_token") or "")
        self._fuses_unknown = model.get("fuse_unk", False)
        self._prefers_whole_words = model.get("ignore_merges", False)
        names = [f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback")]
        self._bytes = {byte: ids[name] for byte, name in enumerate(names) if name in ids}

    def encode(self, word: str) -> list[int]:
        if self._prefers_whole_words and word in self.vocabulary:
            return [self.vocabulary[word]]
        return self._merge(self._letters(word))

    def _letters(self, word: str) -> list[int]:
        symbols: list[int] = []
        for letter in word:
            if letter in self.vocabulary:
                symbols.append(self.vocabulary[letter])
            elif all(byte in self._bytes for byte in letter.encode()):
                symbols += [self._bytes[byte] for byte in letter.encode()]
            elif self._unknown is not None and not (
                self._fuses_unknown and symbols[-1:] == [self._unknown]
            ):
                symbols.append(self._unknown)
        return symbols

    def _merge(self, letters: list[int]) -> list[int]:
        """The lowest rank first, then the leftmost. Stale offers are skipped as they surface."""
        symbols = [_GONE, *letters, _GONE]
        before, after = list(range(-1, len(letters) + 1)), list(range(1, len(letters) + 3))
        offers: list[tuple[int, int, int]] = []  # rank, place, merged token

        def offer(place: int) -> None:
            if merge := self._merges.get(symbols[place], symbols[after[place]]):
                heapq.heappush(offers, (merge[0], place, merge[1]))

        for place in range(1, len(letters)):
            offer(place)
        while offers:
            _, place, merged = heapq.heappop(offers)
            right = after[place]
            merge = self._merges.get(symbols[place], symbols[right])
            if merge and merge[1] == merged:
                symbols[place], symbols[right] = merged, _GONE
                after[place], before[after[right]] = after[right], place
                offer(before[place])
                offer(place)
        return [symbol for symbol in symbols if symbol != _GONE]
