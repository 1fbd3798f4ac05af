"""Turns the drafters' evidence into chances of acceptance, and learns from the target's choices.

A candidate's score is a sum, over the evidence that names it, of a bias and a slope for that kind.
A softmax over the candidates and "none of these" gives the chances, so drafters that agree
strengthen each other without being counted twice. `tools/fit_priors.py` fits the starting weights.
"""

import json
from collections.abc import Collection, Sequence
from importlib import resources
from math import exp

from edgespec.runtime.sampling import Sampler
from edgespec.runtime.speculate.drafters.contract import Drafter, Evidence
from edgespec.runtime.speculate.tree import Node

BASE = "base"  # the kind whose bias every candidate gets
_UNKNOWN_KIND = (1.0, 3.0)
_LEARNING_RATE = 0.06
_MAX_SCORE = 30.0

_PRIORS: dict[str, dict[str, list[float]]] = json.loads(
    resources.files(__package__).joinpath("priors.json").read_text()
)


class _Weights(dict[str, list[float]]):
    def __missing__(self, kind: str) -> list[float]:
        return self.setdefault(kind, list(_UNKNOWN_KIND))


class Chances:
    """The weights for one situation: greedy or sampled, with or without the draft model's view."""

    def __init__(self, *, sampled: bool, drafted: bool) -> None:
        self.name = f"{'sampled' if sampled else 'greedy'}, {'drafted' if drafted else 'free'}"
        self.reset()

    def reset(self) -> None:
        self._weights = _Weights({kind: list(w) for kind, w in _PRIORS[self.name].items()})

    def estimate(self, evidence: Sequence[Evidence]) -> dict[int, float]:
        weights = self._weights
        base = weights[BASE][0]
        scores: dict[int, float] = {}
        for kind, tokens, strengths in evidence:
            bias, slope = weights[kind]
            for token, strength in zip(tokens, strengths, strict=True):
                scores[token] = scores.get(token, base) + bias + slope * strength
        odds = [exp(score if score < _MAX_SCORE else _MAX_SCORE) for score in scores.values()]
        total = 1 + sum(odds)
        return {token: odd / total for token, odd in zip(scores, odds, strict=True)}

    def learn(self, evidence: Sequence[Evidence], chances: dict[int, float], chosen: int) -> None:
        """One step of gradient ascent on the likelihood of the target's choice."""
        self._weights[BASE][0] += _LEARNING_RATE * ((chosen in chances) - sum(chances.values()))
        for kind, tokens, strengths in evidence:
            bias = slope = 0.0
            for token, strength in zip(tokens, strengths, strict=True):
                surprise = (token == chosen) - chances[token]
                bias += surprise
                slope += surprise * strength
            weights = self._weights[kind]
            weights[0] += _LEARNING_RATE * bias
            weights[1] += _LEARNING_RATE * slope


_FORCED_CHANCE = 0.99
_NOISE_STRENGTH = 0.2  # puts a nat of noise on the scale of a distribution's strengths


class Guesser:
    """The free drafters of one answer, seen through its grammar and its sampling noise."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        free: Chances,
        drafted: Chances,
        sampler: Sampler,
        stop_tokens: Collection[int],
    ) -> None:
        self.drafters = drafters
        self._free, self._drafted = free, drafted
        self._sampler, self._stop_tokens = sampler, stop_tokens

    def expand(self, node: Node, position: int, from_draft: Evidence | None = None) -> None:
        """Rank the node's children. `position` is the one that follows the root."""
        grammar = self._sampler.grammar
        node.drafted = from_draft is not None
        if grammar and (forced := grammar.forced(node.path())):
            node.ranked = (
                [(_FORCED_CHANCE, forced[0])] if forced[0] not in self._stop_tokens else []
            )
            return
        if node.ranked is None:
            for drafter in self.drafters:
                node.evidence += drafter.guess(node.context)
        if from_draft:
            node.evidence.append(from_draft)
        if grammar:
            legal = set(grammar.filter(node.path(), _candidates(node.evidence)))
            node.evidence = [_only(legal, evidence) for evidence in node.evidence]
        weights = self._drafted if node.drafted else self._free
        node.chances = weights.estimate(self._with_noise(node.evidence, position + node.depth))
        # An end token needs no row: the answer is over as soon as the target chooses it.
        node.ranked = [(p, t) for t, p in node.chances.items() if t not in self._stop_tokens]
        node.ranked.sort(reverse=True)

    def learn(self, node: Node, position: int, chosen: int) -> None:
        if not node.chances:
            return
        evidence = self._with_noise(node.evidence, position + node.depth)
        (self._drafted if node.drafted else self._free).learn(evidence, node.chances, chosen)
        if node.drafted:  # the free weights would otherwise see only what the draft skipped
            evidence = self._with_noise(node.evidence[:-1], position + node.depth)
            self._free.learn(evidence, self._free.estimate(evidence), chosen)

    def _with_noise(self, evidence: list[Evidence], position: int) -> list[Evidence]:
        """The noise is known in advance, and favours some candidates."""
        noise = self._sampler.noise
        if noise is None:
            return evidence
        tokens, scale = _candidates(evidence), _NOISE_STRENGTH * min(self._sampler.temperature, 1.5)
        return [*evidence, ("noise", tokens, [scale * x for x in noise.of_few(position, tokens)])]


def _candidates(evidence: list[Evidence]) -> list[int]:
    return list({token for _, tokens, _ in evidence for token in tokens})


def _only(legal: set[int], evidence: Evidence) -> Evidence:
    kind, tokens, strengths = evidence
    kept = [i for i, token in enumerate(tokens) if token in legal]
    return kind, [tokens[i] for i in kept], [strengths[i] for i in kept]
