"""Drafts that the text goes on as it did when the same tokens last came up.

After SuffixDecoding (Oliaro et al., 2024), with a table of n-grams in place of a suffix tree.
"""

from collections import deque
from collections.abc import Sequence

from edgespec.runtime.speculate.drafters.contract import Drafter, Verdict
from edgespec.runtime.speculate.tree import CONTEXT_TOKENS, Context, Features, Node

_KINDS = {length: f"suffix {length}" for length in (1, 2, 3, 5, CONTEXT_TOKENS)}
_REMEMBERED = 4  # followers of each n-gram
_MAX_TOKENS = 16384  # bounds the table at about 12 MB


class SuffixDrafter(Drafter):
    def __init__(self) -> None:
        self._followers: dict[int, tuple[int, ...]] = {}  # by an n-gram's hash, latest first
        self.text: deque[int] = deque(maxlen=_MAX_TOKENS)  # that it has learnt from

    def propose(self, history: Sequence[int], nodes: Sequence[Node]) -> list[list[Features]]:
        return [self._look_up(node.context) for node in nodes]

    def _look_up(self, context: Context) -> list[Features]:
        matches = []
        for length, kind in _KINDS.items():
            followers = self._followers.get(hash(context[-length:]))
            if followers is None:
                break
            matches.append((kind, followers))
        features: list[Features] = []
        for kind, followers in matches[-2:]:
            # One unseen follower is assumed, so that a single sighting is no certainty.
            tokens, total = list(dict.fromkeys(followers)), len(followers) + 1
            features.append((kind, tokens, [followers.count(token) / total for token in tokens]))
        return features

    def begin(self, history: Sequence[int], known: int) -> None:
        table, start = self._followers, known
        if len(table) > _MAX_TOKENS * len(_KINDS):
            table.clear()
            start = len(history) - _MAX_TOKENS // 2
        for end in range(max(start, len(history) - _MAX_TOKENS, 1), len(history)):
            context = tuple(history[max(end - CONTEXT_TOKENS, 0) : end])
            follower = (history[end],)
            self.text += follower
            for length in _KINDS:
                if length <= end:
                    key = hash(context[-length:])
                    table[key] = (follower + table.get(key, ()))[:_REMEMBERED]

    def observe(self, verdict: Verdict) -> None:
        self.begin(verdict.history, len(verdict.history) - len(verdict.path))

    def reset(self) -> None:
        self._followers.clear()
        self.text.clear()
