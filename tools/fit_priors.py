"""Fits the starting weights of edgespec/runtime/speculate/acceptance.py, and rewrites priors.json.

    python tools/fit_priors.py BUNDLE PROMPTS [VIEW...]

The bundle needs a draft. One with other tokens gives the view "respelt", and one with the same
"drafted". Both give "free". With views named, only those are rewritten.

The prompts must be neither those that it was calibrated on, whose
answers its tables know, nor any that will be used to measure speed.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np

import edgespec
from edgespec.prompts import read_prompts
from edgespec.runtime.speculate.acceptance import BASE, Acceptance
from edgespec.runtime.speculate.tree import Features

PRIORS = Path(__file__).parents[1] / "edgespec/runtime/speculate/priors.json"
TEMPERATURES = (0.0, 0.8)
RIDGE = 0.3

Choice = tuple[list[Features], int]  # what the drafters said, and what the target chose


def record_choices(bundle: str, prompts: Path) -> dict[str, list[Choice]]:
    choices: dict[str, list[Choice]] = defaultdict(list)

    def record(self: Acceptance, features: Sequence[Features], _: object, chosen: int) -> None:
        choices[self.name].append((list(features), chosen))

    with edgespec.load(bundle) as model, patch.object(Acceptance, "learn", record):
        for seed, prompt in enumerate(read_prompts(prompts)):
            for temperature in TEMPERATURES:
                model.reset()
                model.generate(prompt.messages, max_tokens=128, temperature=temperature, seed=seed)
    return choices


def fit(choices: list[Choice]) -> dict[str, list[float]]:
    """Newton's method on the likelihood of the target's choices."""
    kinds = [BASE, *sorted({kind for features, _ in choices for kind, _, _ in features})]
    rows, owners, hits = [], [], []
    for owner, (features, chosen) in enumerate(choices):
        candidates = defaultdict(lambda: np.zeros((len(kinds), 2)))
        for kind, tokens, strengths in features:
            for token, strength in zip(tokens, strengths, strict=True):
                candidates[token][[0, kinds.index(kind)]] = (1, 0), (1, strength)
        rows += [features.ravel() for features in candidates.values()]
        owners += [owner] * len(candidates)
        hits += [token == chosen for token in candidates]
    features, weights = np.array(rows), np.zeros(2 * len(kinds))
    for _ in range(40):
        odds = np.exp(features @ weights)
        probabilities = odds / (1 + np.bincount(owners, odds))[owners]
        expected = np.zeros((len(choices), len(weights)))
        np.add.at(expected, owners, weighted := features * probabilities[:, None])
        curvature = features.T @ weighted - expected.T @ expected + RIDGE * np.eye(len(weights))
        weights += 0.5 * np.linalg.solve(
            curvature, features.T @ (hits - probabilities) - RIDGE * weights
        )
    return dict(zip(kinds, weights.reshape(-1, 2).round(2).tolist(), strict=True))


def write_priors(choices: dict[str, list[Choice]], views: Sequence[str]) -> None:
    wanted = [name for name in choices if not views or name.partition(", ")[2] in views]
    priors = json.loads(PRIORS.read_text()) | {name: fit(choices[name]) for name in wanted}
    lines = [f"  {json.dumps(name)}: {json.dumps(priors[name])}" for name in sorted(priors)]
    PRIORS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_priors(record_choices(sys.argv[1], Path(sys.argv[2])), sys.argv[3:])
