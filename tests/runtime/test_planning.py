"""The parts of the planner that learn: costs, acceptance and throughput."""

import random
from types import SimpleNamespace

import pytest

from edgespec.runtime.speculate.acceptance import Acceptance, Ranker
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.costs import PassCosts, Throughput
from edgespec.runtime.speculate.tree import root_of

DEVICES = {
    "bound by memory": lambda rows: max(0.038 + 0.001 * rows, 0.0058 * rows),
    "bound by arithmetic": lambda rows: 0.045 + 0.04 * rows,
}


@pytest.mark.parametrize("device", DEVICES)
def test_costs_are_learnt_through_noise_and_a_bad_first_reading(device):
    truth, costs, noise = DEVICES[device], PassCosts(), random.Random(0)
    costs.record(1, 100, 30 * truth(1))
    for _ in range(64):
        rows, stall = noise.randint(1, 16), 4 if noise.random() < 0.1 else 1
        costs.record(rows, 100, truth(rows) * noise.uniform(0.97, 1.03) * stall)
    assert costs.by_rows(100)[:16] == pytest.approx([truth(n) for n in range(1, 17)], rel=0.15)


def test_costs_follow_a_device_that_slows_as_it_heats():
    costs = PassCosts()
    for a_row in (0.001, 0.01):
        for step in range(128):
            costs.record(1 + step % 8, 100, 0.04 + a_row * (step % 8))
        assert costs.by_rows(100)[7] - costs.by_rows(100)[0] == pytest.approx(7 * a_row, rel=0.2)


def test_uneven_costs_are_learnt_from_few_passes_and_outlive_their_use():
    truth = {1: 0.056, 2: 0.1, 4: 0.12, 8: 0.21}  # llama.cpp's, on a Zen 4 CPU
    costs = PassCosts((1, 2, 4, 8, 12), uneven=True)
    for rows in [*truth] * 3:
        costs.record(rows, 100, truth[rows])
    assert {n: costs.by_rows(100)[n - 1] for n in truth} == pytest.approx(truth, rel=0.05)
    for _ in range(500):
        costs.record(1, 100, truth[1])
    assert {n: costs.by_rows(100)[n - 1] for n in truth} == pytest.approx(truth, rel=0.2)


def test_uneven_costs_do_not_blame_the_rows_for_a_long_context():
    def truth(rows, context):  # llama.cpp's, on a Zen 5 CPU
        return {1: 0.028, 4: 0.044}[rows] + 2.7e-5 * context * (0.45 + 0.55 * rows)

    costs = PassCosts((1, 4, 8), uneven=True)
    for context in (*range(50, 110), *range(800, 860)):
        rows = 4 if context % 3 == 0 else 1
        costs.record(rows, context, truth(rows, context))
    for context in (50, 850):
        assert costs.by_rows(context)[3] == pytest.approx(truth(4, context), rel=0.05)


@pytest.mark.parametrize(("wide_every", "trials"), [(50, 0), (10_000, 5)])
def test_dear_rows_are_tried_only_once_they_have_gone_unused(wide_every, trials):
    costs, tried = PassCosts((1, 4, 8), uneven=True), 0
    for step in range(700):
        trial = costs.markup < 1
        tried += trial
        rows = 4 if trial or step % wide_every == 0 else 1
        costs.record(rows, 100, 0.04 + 0.02 * rows)
    assert tried == trials


def budget_on(name):
    backend = SimpleNamespace(name=name, row_counts=(), expert_costs=())
    return DraftBudget(backend, relative_cost=0.1, agreement=0.7)


@pytest.mark.parametrize(("a_row", "gain"), [(0.02, 0.65), (0.315, 0.325), (0.5, 0)])
def test_less_is_expected_of_the_draft_where_rows_are_dear(a_row, gain):
    budget = budget_on("gguf")
    budget.note_row_costs([1 + a_row * row for row in range(8)])
    assert budget.gain(1) == pytest.approx(gain)


@pytest.mark.parametrize(
    ("name", "cost", "saved", "catches_up"),
    [
        ("native", 40, 0, True),
        ("gguf", 5, 0, True),
        ("gguf", 15, 0, False),
        ("gguf", 15, 20, True),
        ("gguf", 40, 50, False),
    ],
)
def test_on_other_engines_the_draft_reads_a_long_prompt_on_saved_time(
    name, cost, saved, catches_up
):
    found = budget_on(name).repays_prefill(cost, 10, written=17, room=128, elapsed=20, saved=saved)
    assert found == catches_up


def test_costs_grow_with_the_context():
    costs = PassCosts()
    for step in range(128):
        context = 100 + 30 * step
        costs.record(1 + step % 4, context, 0.03 + 1e-5 * context)
    assert costs.by_rows(4000)[0] == pytest.approx(0.07, rel=0.1)


@pytest.mark.parametrize("hit_rate", [0.1, 0.85])
def test_acceptance_approach_a_drafters_real_hit_rate(hit_rate):
    acceptance, luck = Acceptance(sampled=False, view="free"), random.Random(1)
    evidence, estimates = [("suffix 3", [7], [0.5])], []
    before = acceptance.estimate(evidence)
    for _ in range(400):
        estimates.append(acceptance.estimate(evidence))
        acceptance.learn(evidence, estimates[-1], 7 if luck.random() < hit_rate else 8)
    assert sum(estimate[7] for estimate in estimates[200:]) / 200 == pytest.approx(
        hit_rate, abs=0.06
    )
    acceptance.reset()
    assert acceptance.estimate(evidence) == before


def test_speculation_that_loses_time_rests_and_tries_again_ever_more_rarely():
    throughput, speculated = Throughput(0), []
    for _ in range(600):
        speculated.append(throughput.should_speculate())
        if speculated[-1]:
            throughput.record(expected=1, gained=1, seconds=1.3, plain_seconds=1)
    assert sum(speculated) * 0.3 < 0.02 * len(speculated)
    assert any(speculated[200:])


def on_a_simulated_device(model, monkeypatch, a_row):
    """Time passes only in the target's passes."""
    now, run = [0.0], model.target.run

    def timed(batch):
        now[0] += 1 + a_row * (sum(len(segment.tokens) for segment in batch) - 1)
        return run(batch)

    monkeypatch.setattr(model.target, "run", timed)
    model.speculation.clock, model.speculation.costs = (lambda: now[0]), PassCosts()
    model.reset()
    return model.generate("Hi", max_tokens=300, speculate="suffix,recycle").stats


def test_the_planner_follows_its_clock_and_nothing_else(tiny, monkeypatch):
    runs = []
    for a_row in (0.02, 0.02, 1.0):
        with monkeypatch.context() as patch:
            runs.append(on_a_simulated_device(tiny, patch, a_row))
    cheap, again, dear = runs
    assert cheap == again
    assert cheap.decode_seconds < 0.9 * 299 and cheap.drafted > 3 * dear.drafted
    assert dear.decode_seconds < 1.1 * 299


def test_tables_alone_are_trusted_as_far_as_their_streak_goes():
    sure = SimpleNamespace(propose=lambda *_: [[("suffix 8", [7], [9.0])]])
    weights, sampler = (
        Acceptance(sampled=False, view="free"),
        SimpleNamespace(guide=None, noise=None),
    )
    ranker, trust = Ranker([sure], weights, weights, sampler, (), alone=True), []
    for chosen in (7, 7, 8, 7):
        ranker.expand(root := root_of([7]), [7])
        trust.append(root.ranked[0][0])
        ranker.learn(root, 1, chosen)
    assert trust == [3 / 4, 4 / 5, 5 / 6, 3 / 4]
