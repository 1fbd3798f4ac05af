"""Turns the drafters' evidence into chances of acceptance, and learns from the target's choices.

A candidate's score is a sum, over the evidence that names it, of a bias and a slope for that kind.
A softmax over the candidates and "none of these" gives the chances, so drafters that agree
strengthen each other without being counted twice. `tools/fit_priors.py` fits the starting weights.
"""

import json
from collections.abc import Sequence
from importlib import resources
from math import exp

from edgespec.runtime.drafters.contract import Evidence

BASE = "base"  # the kind whose bias every candidate gets
_UNKNOWN_KIND = (1.0, 3.0)
_LEARNING_RATE = 0.06
_MAX_SCORE = 30.0

_PRIORS: dict[str, dict[str, list[float]]] = json.loads(
    resources.files("edgespec.runtime").joinpath("priors.json").read_text()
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
