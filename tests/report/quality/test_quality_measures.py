"""Each measure against values worked out by hand."""

import math
from decimal import Decimal

import numpy as np
import pytest

from edgespec.prompts import builtin_prompts
from edgespec.report.quality import cases, grading
from edgespec.report.quality.divergence import compare, summarize
from edgespec.report.quality.figures import bootstrap, wilson
from edgespec.report.quality.store import Reply
from edgespec.report.quality.tasks import score_tasks


def test_divergence_of_known_distributions():
    reference = np.log(np.float32([[0.5, 0.25, 0.25], [0.8, 0.1, 0.1]]))
    model = np.log(np.float32([[0.25, 0.5, 0.25], [0.8, 0.1, 0.1]])) + 7
    found = summarize([compare(reference, model, [0, 1])])
    kl = 0.5 * math.log(2) + 0.25 * math.log(0.5)
    assert found.kl.value == pytest.approx(kl / 2, rel=1e-4)
    assert found.kl_p99 == pytest.approx(0.99 * kl, rel=1e-4)
    assert found.agreement.value == 0.5
    assert found.perplexity == pytest.approx(math.sqrt(4 * 10), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(math.sqrt(2 * 10), rel=1e-4)


def test_kl_is_weighted_by_the_reference():
    scores = compare(np.log(np.float32([[0.9, 0.1]])), np.zeros((1, 2), np.float32), [0])
    assert scores[0, 0] == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2), rel=1e-4)


@pytest.mark.parametrize(("right", "low", "high"), [(8, 0.4902, 0.9433), (0, 0, 0.2775)])
def test_wilson_interval(right, low, high):
    found = wilson(right, 10)
    assert (found.value, found.low, found.high) == pytest.approx((right / 10, low, high), abs=1e-4)


def test_bootstrap_redraws_whole_groups():
    two = bootstrap([0, 300], [100, 300])
    assert (two.value, two.low, two.high) == (0.75, 0, 1)
    coins = bootstrap([0, 1] * 200, [1] * 400)
    assert (coins.low, coins.high) == pytest.approx((0.451, 0.549), abs=0.006)
    assert bootstrap([3], [4]).low is None


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        ("police kill the gunman", "Police killed the gunman.", 0.75),
        ("the gunman kill police", "police killed the gunman", 0.5),
        ("a a b", "a b c d e", 0.5),
        ("今天下雨", "今天不下雨", 8 / 9),
        ("", "words", 0),
    ],
)
def test_rouge_l(answer, reference, score):
    assert grading.rouge_l(answer, reference) == pytest.approx(score)


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        ("3 boxes cost $1,200.50.", "1200.5"),
        ("She has 18.00 left", "18"),
        ("it falls to -4", "-4"),
        ("that is 9-3", "3"),
        ("#### 42\nchecked in 2 ways", "42"),
        ("#### 12. Add up\nthat makes 7", "7"),
        (r"\boxed{15} after 3 days", "15"),
    ],
)
def test_final_number(answer, number):
    assert grading.final_number(answer) == Decimal(number)


def test_expected_number():
    assert grading.expected_number("2 * 600 = 1200\n#### 1,200") == 1200
    assert grading.expected_number("Area is 3") is None
    sums = [p for p in builtin_prompts("benchmark") if p.category == "math_reasoning"]
    assert [grading.expected_number(p.reference) for p in sums] == [
        4 * 52 - 171 - 171 // 9,
        15 * 6 * 9 // 10 * 12 - 185,
        3 * 18 + 4 * (3 + 6),
    ]


def test_tasks_score_both_models():
    def answered(measure, expected, ours, theirs):
        case = cases.Case([1], range(0), 9, "any", measure, expected)
        return case, Reply([], ours, ours.endswith("...")), Reply([], theirs, False)

    scores = score_tasks(
        [
            answered(cases.NUMBER, "#### 5", "5 and 6...", "it is 5"),
            answered(cases.NUMBER, "7", "7", "7.0"),
            answered(cases.RECALL, "12345", "It is 123456.", "It is 12345."),
            answered(cases.ROUGE, "a b", "a b", "a c"),
            answered(cases.ROUGE_TO_FLOAT, "", "a b", "a c"),
        ]
    )
    assert [(s.prompts, s.model.value, s.reference.value, s.model_cut_short) for s in scores] == [
        (2, 0.5, 1, 1),
        (1, 0, 1, 0),
        (1, 1, 0.5, 0),
        (1, 0.5, 1, 0),
    ]
