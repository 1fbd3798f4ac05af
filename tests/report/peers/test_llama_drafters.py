import numpy as np
import pytest

from edgespec.report.peers.llama_drafters import DraftSimple, NgramCache, NgramSimple


class CountingModel:
    """Predicts the last token plus one: surely below 20, and barely from there on."""

    def __init__(self):
        self.tokens, self.passes = [], []

    def run(self, tokens):
        self.tokens += tokens
        self.passes.append(list(tokens))
        logits = np.zeros((1, 100), np.float32)
        logits[0, tokens[-1] + 1] = 9 if tokens[-1] < 20 else 1
        return logits

    def truncate(self, length):
        del self.tokens[length:]


def guess(drafter, history, most=99):
    drafter.start(history[:-1])
    return drafter.draft(history, most)


def test_a_draft_stops_at_its_limits():
    assert guess(DraftSimple(CountingModel(), 100, 3, 0.0), [0, 1]) == [2, 3, 4]
    assert guess(DraftSimple(CountingModel(), 100, 3, 0.0), [0, 1], most=2) == [2, 3]


@pytest.mark.parametrize(("p_min", "expected"), [(0.25, [19, 20]), (0.2, [19, 20, 21, 22])])
def test_confidence_is_measured_among_the_ten_best(p_min, expected):
    # e / (e + 9) is 0.23. Among all 100 tokens it would be 0.03.
    assert guess(DraftSimple(CountingModel(), 100, 4, p_min), [0, 18]) == expected


@pytest.mark.parametrize(
    ("history", "first_pass"),
    [([0, 1, 9], [9]), ([0, 1, 2, 9], [9]), ([0, 1, 2, 3, 4, 5], [4, 5])],
    ids=["none accepted", "one accepted", "all accepted"],
)
def test_a_draft_runs_only_the_tokens_that_its_cache_lacks(history, first_pass):
    model = CountingModel()
    drafter = DraftSimple(model, 100, 3, 0.0)
    guess(drafter, [0, 1])
    model.passes.clear()
    guesses = drafter.draft(history, 99)
    assert model.passes[0] == first_pass
    assert model.tokens == history + guesses[:-1]


def test_ngram_simple_copies_from_the_latest_match():
    history = [0, 1, 2, 3, 4, 5, 1, 2, 6, 7, 8, 9, 1, 2]
    assert guess(NgramSimple(2, 3), history) == [6, 7, 8]
    assert guess(NgramSimple(2, 3), history, most=1) == [6]
    assert guess(NgramSimple(3, 3), history) == []


def test_ngram_cache_trusts_short_ngrams_only_when_seen_twice():
    assert guess(NgramCache(3), [1, 2, 3, 4, 5, 6, 7, 1, 2, 3]) == [4, 5, 6]
    assert guess(NgramCache(3), [1, 2, 3, 4, 5, 6, 7, 1, 2]) == []
    assert guess(NgramCache(1), [1, 2, 3, 8, 1, 2, 3, 9, 1, 2]) == [3]
    assert guess(NgramCache(1), [1, 2, 8, 1, 3, 9, 1]) == []  # half is too few after one token


@pytest.mark.parametrize("drafter", [NgramSimple(2, 3), NgramCache(3)], ids=["simple", "cache"])
def test_lookups_learn_from_an_answer_and_forget_it_before_the_next(drafter):
    drafter.start([0])
    assert drafter.draft([0, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3], 99) == [4, 5, 6]
    assert guess(drafter, [10, 11, 12, 13, 14, 15, 16, 17, 1, 2, 3]) == []
