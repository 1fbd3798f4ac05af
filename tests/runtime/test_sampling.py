import numpy as np
import pytest

from edgespec.backends.top import log_softmax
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


class Listed:
    """The likeliest tokens, as a device sends them."""

    def __init__(self, logits, count=3):
        self.tokens, self.vocabulary = np.argsort(-logits)[:count], len(logits)
        self.logits, self.logprobs, self.fetches = logits, log_softmax(logits)[self.tokens], 0

    def whole(self):
        self.fetches += 1
        return self.logits


@pytest.mark.parametrize("temperature", [0.6, 1, 2])
def test_the_tokens_beyond_a_shortlist_keep_their_frequencies(temperature):
    draws, sampler = 4000, Sampler(Settings(seed=1, temperature=temperature), [0], None)
    counts = np.bincount([sampler.choose(Listed(LOGITS + 7)) for _ in range(draws)], minlength=6)
    expected = PROBABILITIES ** (1 / temperature) / (PROBABILITIES ** (1 / temperature)).sum()
    assert (np.abs(counts / draws - expected) <= 4 * np.sqrt(expected / draws)).all()


def test_a_shortlist_gives_the_whole_rows_token_wherever_the_rest_is_cut_off():
    random, fetches = np.random.default_rng(0), []
    for seed in range(600):
        row = Listed((3 * random.standard_normal(300)).astype(np.float32), 24)
        cut = [
            {"top_p": random.random()},
            {"min_p": random.random() ** 6},
            {"top_k": seed % 40 + 1},
        ]
        options = {"temperature": random.uniform(0.3, 1.5)} | cut[seed % 3] | cut[seed // 3 % 3]
        options |= {"repetition_penalty": 1.5} if seed % 10 == 0 else {}
        one, other = (
            Sampler(Settings(seed=seed, **options), row.tokens[:1].tolist(), None) for _ in "ab"
        )
        assert one.choose(row) == other.choose(row.logits)
        fetches.append(row.fetches)
    assert 0.1 < np.mean(fetches) < 0.5


def test_a_row_is_fetched_about_as_often_as_the_rest_wins():
    row = Listed((4 * np.random.default_rng(0).standard_normal(5000)).astype(np.float32), 64)
    sampler = Sampler(Settings(seed=1, temperature=1), [0], None)
    unlisted = sum(sampler.choose(row) not in row.tokens for _ in range(2000))
    assert 0 < unlisted <= row.fetches < 1.2 * unlisted + 3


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
