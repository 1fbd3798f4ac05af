"""A draft model with another tokenizer. It reads and writes the same text, in its own pieces.

After Timor et al. (2025), but the outcome is a distribution over the target's tokens, so that it
can grow a tree and be weighed with the other drafters.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import exp, log

from edgespec.backends.contract import Backend
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, Verdict, from_logprobs
from edgespec.runtime.speculate.drafters.draft_model import DraftModel
from edgespec.runtime.speculate.tree import Features, Node
from edgespec.sources import Source
from edgespec.text.spelling import Pieces, Spelling

_RANKED_TOKENS = 32768  # of the target's. A rarer one is drafted whole only once it has come up
_FLAT_RANKS = 10  # Zipf's law holds only past these
_MET_WEIGHT = 0.003  # of a token of this conversation, each time: about that of the 300th
_KEPT = 3  # tokens that share the probability of the pieces that they begin with
_FAINTEST = 0.01
_WORTH_A_PASS = 0.15  # the probability that reading on would correct the tree
_LOOK_AHEAD = 2  # passes


class Openings:
    """The target's tokens by the pieces that they begin with, each with a weight."""

    def __init__(self) -> None:
        self.whole: dict[Pieces, int] = {}
        self.weights: defaultdict[Pieces, dict[int, float]] = defaultdict(dict)

    def add(self, token: int, pieces: Pieces, weight: float) -> None:
        self.whole.setdefault(pieces, token)
        for end in range(1, len(pieces) + 1):
            weights = self.weights[pieces[:end]]
            weights[token] = weights.get(token, 0) + weight
            if len(weights) > _KEPT:
                del weights[min(weights, key=weights.__getitem__)]


class SpellingDraft(DraftModel):
    view = "respelt"

    def __init__(
        self,
        backend: Backend,
        source: Source,
        target: Source,
        ranking: Sequence[int],
        spelling: Spelling,
        target_ranking: Sequence[int],
    ) -> None:
        super().__init__(backend, source, target, ranking)
        self._spelling, self._usable = spelling, source.facts.vocabulary
        self._common, controls = Openings(), target.codec.tokenizer.special_ids
        ranked = [token for token in target_ranking[:_RANKED_TOKENS] if token not in controls]
        for rank, token in enumerate(ranked, _FLAT_RANKS):
            self._common.add(token, spelling.pieces(token), 1 / rank)

    def pieces(self, token: int) -> Pieces:
        return self._spelling.pieces(token)

    def begin(self, history: Sequence[int], known: int) -> None:
        self._framing, self._met = self._spelling.framing(history[:-1]), Openings()
        self._meet(token for i, token in enumerate(history) if i not in self._framing)
        super().begin(history, known)

    def observe(self, verdict: Verdict) -> None:
        self._meet(verdict.history[-len(verdict.path) :])
        super().observe(verdict)

    def _meet(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._met.add(token, self.pieces(token), _MET_WEIGHT)

    def _spelt(self, history: Sequence[int], positions: Iterable[int]) -> list[Pieces]:
        framing = self._framing
        return [framing[i] if i in framing else self.pieces(history[i]) for i in positions]

    def _features(self, nodes: Sequence[Node]) -> list[list[Features]]:
        """Where likely pieces could begin several tokens, the draft reads on to tell which."""
        for looked in range(_LOOK_AHEAD + 1):
            unread: list[tuple[int, int]] = []
            found = [self._distribution(node, unread) for node in nodes]
            if not unread or looked == _LOOK_AHEAD:
                break
            for slot, piece in unread:
                self._pending.add(slot, (piece,), scored=True)
            self._score()
        features = []
        for shares in found:
            tokens = sorted(shares, key=shares.__getitem__, reverse=True)[:CANDIDATES]
            features.append([from_logprobs("draft", tokens, [log(shares[t]) for t in tokens])])
        return features

    def _distribution(self, node: Node, unread: list[tuple[int, int]]) -> dict[int, float]:
        """Adds to `unread` each (slot, piece) after which the draft's view is wanted."""
        pending, common, met = self._pending, self._common, self._met
        shares: defaultdict[int, float] = defaultdict(float)

        def divide(slot: int, opening: Pieces, probability: float) -> float:
            """Among the tokens that are longer than the opening. Returns what is left."""
            left = probability
            for piece, logprob in zip(*pending.top.get(slot, ((), ())), strict=True):
                if (share := probability * exp(logprob)) < _FAINTEST:
                    break
                longer = (*opening, piece)
                weights = dict(common.weights.get(longer, ()))
                for token, weight in met.weights.get(longer, {}).items():
                    weights[token] = weights.get(token, 0) + weight
                whole = common.whole.get(longer, met.whole.get(longer))
                if whole is None and not opening:
                    whole = self._spelling.first_token(piece)
                if not weights and whole is None:
                    continue
                left -= share
                if (
                    weights.keys() - {whole}
                    and (after := pending.after(slot, piece)) in pending.top
                ):
                    share = divide(after, longer, share)
                    weights = weights if whole is None else {}
                elif weights:
                    doubt = 1 - max(weights.values()) / sum(weights.values())
                    if node.reach * share * doubt > _WORTH_A_PASS:
                        unread.append((slot, piece))
                total = sum(weights.values())
                for token, weight in weights.items():
                    shares[token] += share * weight / total
                if not weights and whole is not None:
                    shares[whole] += share
            return max(left, 1e-9)

        divide(self._slots[node], (), 1.0)
        return shares
