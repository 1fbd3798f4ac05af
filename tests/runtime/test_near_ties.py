import json
import logging
import math

import numpy as np
import pytest
from commands import command
from scripted import make_speculation_cheap

from edgespec.errors import UsageError
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.settings import Settings

ROW = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))
PROMPT = list(range(5, 17))


def chosen(drafted, ends=(), **settings):
    return Sampler(Settings(**settings), [0], None).choose(ROW, drafted, ends)


def test_the_likeliest_draft_token_within_the_share_is_kept():
    assert chosen([1, 2], near_ties=0.2) == 1
    assert chosen([2, 3], near_ties=0.29) == 2
    assert chosen([2, 3], near_ties=0.31) == chosen([1], near_ties=1) == chosen([1]) == 0
    assert chosen([1, 0], near_ties=0.01) == 0


def test_an_end_and_a_ban_hold():
    assert chosen([1], ends={0}, near_ties=0.01) == 0
    assert chosen([1], near_ties=0.01, logit_bias={1: -100}) == 0


def test_sampling_multiplies_a_draft_tokens_odds():
    picks = [chosen([3], near_ties=0.1, temperature=1, seed=seed) for seed in range(1500)]
    assert picks.count(3) / 1500 == pytest.approx(0.5 / 1.45, abs=0.04)


def test_an_answer_counts_the_tokens_that_were_not_the_models_own(tiny, caplog):
    model = make_speculation_cheap(tiny)
    with caplog.at_level(logging.WARNING, "edgespec"):
        results = [
            model.generate(PROMPT, raw=True, max_tokens=60, speculate="recycle", near_ties=0.05)
            for _ in range(2)
        ]
    assert ["near-ties are lossy" in each for each in caplog.messages] == [True]
    for result in results:
        rows = model.logits(PROMPT + result.tokens[:-1])[len(PROMPT) - 1 :]
        gaps = rows.max(axis=1) - rows[range(len(rows)), result.tokens]
        assert np.count_nonzero(gaps) == result.stats.near_ties
        assert gaps.max() <= -math.log(0.05)
    assert sum(result.stats.near_ties for result in results) > 2
    assert model.generate(PROMPT, raw=True, max_tokens=60).stats.near_ties == 0


@pytest.mark.parametrize(
    "settings",
    [{"near_ties": each} for each in (0, 1.5, True, "a")]
    + [{"near_ties": 0.5, "speculate": "off"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UsageError, match="near_ties"):
        Settings(**settings)


def test_eval_compares_the_shares_that_are_named(
    drafted_bundle, tiny_source, few_prompts, tmp_path
):
    report, page = tmp_path / "report.json", tmp_path / "report.html"
    command(
        *("eval", drafted_bundle, "--reference", tiny_source, "--prompts", few_prompts),
        *("--limit", 2, "--max-tokens", 12, "--near-ties", 0.2, "--json", report, "--html", page),
    )
    points = {p["name"]: p for p in json.loads(report.read_text())["early_exit"]["points"]}
    assert [name for name in points if ":" in name or "drop" in name] == ["near-ties:share=0.2"]
    assert points["near-ties:share=0.2"]["kl"] is None and "near-ties" in page.read_text()
