"""Turns the drafters' features into acceptance probabilities, and learns from the target's choices.

A candidate's score is a sum, over the features that names it, of a bias and a slope for that kind.
A softmax over the candidates and "none of these" gives the probabilities, so drafters that agree
strengthen each other without being counted twice. `tools/fit_priors.py` fits the starting weights.
"""

import json
from collections.abc import Collection, Sequence
from importlib import resources
from math import exp

from edgespec.runtime.sampling import Sampler
from edgespec.runtime.speculate.drafters.contract import Drafter
from edgespec.runtime.speculate.tree import Features, Node

BASE = "base"  # the kind whose bias every candidate gets
VIEWS = ("free", "drafted", "respelt")  # none; in the target's tokens; in others, and so less sure
_UNKNOWN_KIND = (1.0, 3.0)
_LEARNING_RATE = 0.06
_MAX_SCORE = 30.0

_PRIORS: dict[str, dict[str, list[float]]] = json.loads(
    resources.files(__package__).joinpath("priors.json").read_text("utf-8")
)
_PRIOR_STREAK = 3
_FORCED_PROBABILITY = 0.99
_NOISE_STRENGTH = 0.2  # puts a nat of noise on the scale of a distribution's strengths


class _Weights(dict[str, list[float]]):
    def __missing__(self, kind: str) -> list[float]:
        return self.setdefault(kind, list(_UNKNOWN_KIND))


class Acceptance:
    """The weights for one situation: greedy or sampled, and with which view of a draft model's."""

    def __init__(self, *, sampled: bool, view: str) -> None:
        self.name = f"{'sampled' if sampled else 'greedy'}, {view}"
        self.reset()

    def reset(self) -> None:
        self._weights = _Weights({kind: list(w) for kind, w in _PRIORS[self.name].items()})

    def estimate(self, features: Sequence[Features]) -> dict[int, float]:
        weights = self._weights
        base = weights[BASE][0]
        scores: dict[int, float] = {}
        for kind, tokens, strengths in features:
            bias, slope = weights[kind]
            for token, strength in zip(tokens, strengths, strict=True):
                scores[token] = scores.get(token, base) + bias + slope * strength
        odds = [exp(score if score < _MAX_SCORE else _MAX_SCORE) for score in scores.values()]
        total = 1 + sum(odds)
        return {token: odd / total for token, odd in zip(scores, odds, strict=True)}

    def learn(
        self, features: Sequence[Features], probabilities: dict[int, float], chosen: int
    ) -> None:
        """One step of gradient ascent on the likelihood of the target's choice."""
        self._weights[BASE][0] += _LEARNING_RATE * (
            (chosen in probabilities) - sum(probabilities.values())
        )
        for kind, tokens, strengths in features:
            bias = slope = 0.0
            for token, strength in zip(tokens, strengths, strict=True):
                surprise = (token == chosen) - probabilities[token]
                bias += surprise
                slope += surprise * strength
            weights = self._weights[kind]
            weights[0] += _LEARNING_RATE * bias
            weights[1] += _LEARNING_RATE * slope


class Ranker:
    """The free drafters of one answer, seen through its grammar and its sampling noise."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        free: Acceptance,
        drafted: Acceptance,
        sampler: Sampler,
        stop_tokens: Collection[int],
        *,
        alone: bool = False,
    ) -> None:
        """They are `alone` if no model checks their guesses before the target does."""
        self._drafters, self._alone = drafters, alone
        self._streak = 0  # of first guesses that were right, up to the root
        self._free, self._drafted = free, drafted
        self._sampler, self._stop_tokens = sampler, stop_tokens

    def expand(
        self, node: Node, history: Sequence[int], from_draft: list[Features] | None = None
    ) -> None:
        """Rank the node's children. `history` ends in the root."""
        guide, position = self._sampler.guide, len(history)
        node.drafted = from_draft is not None
        if guide and (forced := guide.forced(node.path())):
            node.ranked = (
                [(_FORCED_PROBABILITY, forced[0])] if forced[0] not in self._stop_tokens else []
            )
            return
        if node.ranked is None:
            for drafter in self._drafters:
                node.features += drafter.propose(history, (node,))[0]
        node.free_features = len(node.features)
        node.features += from_draft or ()
        if guide:
            legal = set(guide.filter(node.path(), _candidates(node.features)))
            node.features = [_only(legal, features) for features in node.features]
        weights = self._drafted if node.drafted else self._free
        node.probabilities = weights.estimate(
            self._with_noise(node.features, position + node.depth)
        )
        # An end token needs no row: the answer is over as soon as the target chooses it.
        node.ranked = [(p, t) for t, p in node.probabilities.items() if t not in self._stop_tokens]
        node.ranked.sort(reverse=True)
        if self._alone and node.ranked:
            # A table is as sure of text that it merely once saw as of text that is being copied.
            # Only a streak tells the two apart, by the rule of succession.
            streak, (p, token) = _PRIOR_STREAK + self._streak + node.depth, node.ranked[0]
            node.ranked[0] = min(p, streak / (streak + 1)), token

    def learn(self, node: Node, position: int, chosen: int) -> None:
        self._streak = self._streak + 1 if node.ranked and node.ranked[0][1] == chosen else 0
        if not node.probabilities:
            return
        features = self._with_noise(node.features, position + node.depth)
        (self._drafted if node.drafted else self._free).learn(features, node.probabilities, chosen)
        if node.drafted:  # the free weights would otherwise see only what the draft skipped
            features = self._with_noise(node.features[: node.free_features], position + node.depth)
            self._free.learn(features, self._free.estimate(features), chosen)

    def _with_noise(self, features: list[Features], position: int) -> list[Features]:
        """The noise is known in advance, and favours some candidates."""
        noise = self._sampler.noise
        if noise is None:
            return features
        tokens, scale = _candidates(features), _NOISE_STRENGTH * min(self._sampler.temperature, 1.5)
        return [*features, ("noise", tokens, [scale * x for x in noise.of_few(position, tokens)])]


def _candidates(features: list[Features]) -> list[int]:
    return list({token for _, tokens, _ in features for token in tokens})


def _only(legal: set[int], features: Features) -> Features:
    kind, tokens, strengths = features
    kept = [i for i, token in enumerate(tokens) if token in legal]
    return kind, [tokens[i] for i in kept], [strengths[i] for i in kept]
