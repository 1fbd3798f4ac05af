import numpy as np
import pytest

from edgespec.runtime.sampling import Noise, Sampler
from edgespec.runtime.settings import Settings

PROBABILITIES = np.array([0.05, 0.4, 0.02, 0.25, 0.1, 0.18])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "kept", "power"),
    [
        ({"temperature": 1}, [0, 1, 2, 3, 4, 5], 1),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4, 5], 2),
        ({"temperature": 1, "top_k": 2}, [1, 3], 1),
        ({"temperature": 1, "top_p": 0.7}, [1, 3, 5], 1),
        ({"temperature": 1, "top_p": 0}, [1], 1),
        ({"temperature": 1, "min_p": 0.2}, [1, 3, 4, 5], 1),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [1, 3], 1),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_frequencies(settings, kept, power):
    draws, sampler = 6000, Sampler(Settings(seed=1, **settings), [0], None)
    counts = np.bincount([sampler.choose(LOGITS) for _ in range(draws)], minlength=6)
    expected = np.zeros(6)
    expected[kept] = PROBABILITIES[kept] ** power / (PROBABILITIES[kept] ** power).sum()
    assert (
        np.abs(counts / draws - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)
    ).all()


def test_top_p_equals_sorting_the_vocabulary():
    random = np.random.default_rng(0)
    for seed in range(100):
        logits, top_p = (2 * random.standard_normal(500)).astype(np.float32), random.random()
        order = np.argsort(-logits)
        shares = np.exp(logits[order]) / np.exp(logits).sum()
        nucleus = order[np.cumsum(shares) - shares < top_p]
        expected = nucleus[(logits[nucleus] + Noise(seed).of_many(3, nucleus)).argmax()]
        sampler = Sampler(Settings(temperature=1, top_p=top_p, seed=seed), [0, 0, 0], None)
        assert sampler.choose(logits) == expected


def test_the_penalty_covers_the_prompt_and_the_answer():
    sampler = Sampler(Settings(repetition_penalty=2), [0], None)
    logits = np.float32([3, 2.5, 2, -1])
    assert [sampler.choose(logits) for _ in range(3)] == [1, 2, 0]
    assert logits.tolist() == [3, 2.5, 2, -1]


def test_drafters_see_the_samplers_own_noise():
    tokens = [0, 1, 77, 49151, 262143]
    noise = Noise(5)
    assert noise.of_few(9, tokens) == pytest.approx(noise.of_many(9, np.array(tokens)), abs=1e-5)
    assert noise.of_few(9, tokens) != noise.of_few(10, tokens) != Noise(6).of_few(10, tokens)
