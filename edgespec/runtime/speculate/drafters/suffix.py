"""Guesses that the text goes on as it did when the same tokens last came up.

After SuffixDecoding (Oliaro et al., 2024), with a table of n-grams in place of a suffix tree.
"""

from collections.abc import Sequence

from edgespec.backends.top import Top
from edgespec.runtime.speculate.drafters.contract import CONTEXT_TOKENS, Context, Evidence

_KINDS = {length: f"suffix {length}" for length in (1, 2, 3, 5, CONTEXT_TOKENS)}
_REMEMBERED = 4  # followers of each n-gram
_MAX_TOKENS = 16384  # bounds the table at about 12 MB


class SuffixDrafter:
    def __init__(self) -> None:
        self._followers: dict[int, tuple[int, ...]] = {}  # by an n-gram's hash, latest first

    def guess(self, context: Context) -> list[Evidence]:
        matches = []
        for length, kind in _KINDS.items():
            followers = self._followers.get(hash(context[-length:]))
            if followers is None:
                break
            matches.append((kind, followers))
        evidence: list[Evidence] = []
        for kind, followers in matches[-2:]:
            # One unseen follower is assumed, so that a single sighting is no certainty.
            tokens, total = list(dict.fromkeys(followers)), len(followers) + 1
            evidence.append((kind, tokens, [followers.count(token) / total for token in tokens]))
        return evidence

    def read(self, history: Sequence[int], start: int) -> None:
        table = self._followers
        if len(table) > _MAX_TOKENS * len(_KINDS):
            table.clear()
            start = len(history) - _MAX_TOKENS // 2
        for end in range(max(start, len(history) - _MAX_TOKENS, 1), len(history)):
            context = tuple(history[max(end - CONTEXT_TOKENS, 0) : end])
            follower = (history[end],)
            for length in _KINDS:
                if length <= end:
                    key = hash(context[-length:])
                    table[key] = (follower + table.get(key, ()))[:_REMEMBERED]

    def observe(self, contexts: Sequence[Context], top: Top) -> None:
        pass

    def reset(self) -> None:
        self._followers.clear()
