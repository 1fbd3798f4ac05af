"""Answers that run together are those that would run alone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted import make_speculation_cheap

import edgespec
from edgespec.text.grammar import Grammar

PROMPTS = [f"Story {number}: " + "and then " * number for number in range(11)]
ON_BOTH = pytest.mark.parametrize("backend", ["native", "onnx"])


def watch_passes(model, monkeypatch):
    """The rows of each sequence, pass by pass."""
    passes, run = [], model.target.run

    def watched(batch):
        passes.append([len(segment.tokens) for segment in batch])
        return run(batch)

    monkeypatch.setattr(model.target, "run", watched)
    return passes


def outcome(result):
    return result.tokens, result.text, result.finish_reason, result.logprobs


@pytest.mark.parametrize(
    ("kv", "settings"),
    [
        ("int8", {"logprobs": 2}),
        ("int4", {"temperature": 1, "seed": 3, "repetition_penalty": 1.2, "logprobs": 1}),
        ("zipcache", {"logprobs": 0}),
        ("int8", {"json_schema": {"type": "array", "items": {"type": "integer"}}}),
        ("int8", {"early_exit": "skipdecode:speedup=1.02", "logprobs": 0}),
    ],
    ids=str,
)
def test_many_prompts_share_passes_and_get_their_own_bits(
    drafted_bundle, monkeypatch, kv, settings
):
    with make_speculation_cheap(edgespec.load(drafted_bundle, kv=kv)) as model:
        alone = [model.generate(p, max_tokens=40, speculate="off", **settings) for p in PROMPTS]
        model.reset()
        passes = watch_passes(model, monkeypatch)
        together = model.generate_many(iter(PROMPTS), max_tokens=40, **settings)
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert 1 < max(map(len, passes)) <= 8
    assert len(passes) < sum(len(result.tokens) for result in alone) / 2


def test_drafts_ride_in_shared_passes(tiny):
    results = make_speculation_cheap(tiny).generate_many(PROMPTS[:3], speculate="draft")
    assert all(result.stats.accepted and result.stats.draft_passes for result in results)


def test_prompts_share_the_pages_of_a_common_opening(tiny):
    opening = [5 + i * 7 % 300 for i in range(320)]
    results = tiny.generate_many([[*opening, last] for last in range(4, 9)], raw=True, max_tokens=9)
    assert [result.stats.cached_tokens for result in results] == [0, 320, 320, 320, 320]


def test_a_backend_with_one_sequence_answers_them_in_turn(drafted_bundle, monkeypatch):
    with edgespec.load(drafted_bundle, backend="onnx") as model:
        alone = [model.generate(prompt, max_tokens=8).tokens for prompt in PROMPTS[:3]]
        model.reset()
        passes = watch_passes(model, monkeypatch)
        assert [each.tokens for each in model.generate_many(PROMPTS[:3], max_tokens=8)] == alone
    assert len(passes) == 3 * 8


@pytest.mark.parametrize("prompts", ["Hi", None, {"role": "user"}, ["Hi", 3], ["Hi", "x" * 9000]])
def test_bad_prompts_are_refused_before_any_runs(tiny, monkeypatch, prompts):
    passes = watch_passes(tiny, monkeypatch)
    with pytest.raises(edgespec.EdgespecError):
        tiny.generate_many(prompts)
    assert passes == tiny.generate_many([]) == []


def test_one_answers_error_leaves_the_others_alone(tiny, monkeypatch):
    expected = tiny.generate("a", max_tokens=20).tokens
    sound = tiny.stream("a", max_tokens=20, speculate="off")
    failing = tiny.stream("b", json_schema={"type": "array", "minItems": 9}, speculate="off")
    next(sound), next(failing)

    def refuse(self):
        raise edgespec.EdgespecError("no way on")

    monkeypatch.setattr(Grammar, "allowed", refuse)
    assert list(sound)[-1].result.tokens == expected
    with pytest.raises(edgespec.EdgespecError, match="no way on"):
        list(failing)


@ON_BOTH
def test_threads_get_their_own_answers(drafted_bundle, backend):
    def answer(seed):
        chunks = model.stream(f"Story {seed}", max_tokens=30, temperature=1, seed=seed)
        return [token for chunk in chunks for token in chunk.tokens]

    with edgespec.load(drafted_bundle, backend=backend) as model, ThreadPoolExecutor(12) as pool:
        expected = [answer(seed) for seed in range(24)]
        assert list(pool.map(answer, range(24))) == expected


@ON_BOTH
def test_streams_read_in_turns_or_dropped_do_not_disturb_each_other(
    drafted_bundle, monkeypatch, backend
):
    monkeypatch.setattr("edgespec.runtime.answer._PATIENCE_SECONDS", 0.05)
    settings = {"max_tokens": 12, "speculate": "off", "temperature": 1, "seed": 1}
    with edgespec.load(drafted_bundle, backend=backend) as model, ThreadPoolExecutor(1) as pool:
        expected = [outcome(model.generate(prompt, **settings)) for prompt in PROMPTS]
        *_, last = zip(*(model.stream(prompt, **settings) for prompt in PROMPTS), strict=True)
        assert [outcome(chunk.result) for chunk in last] == expected

        dropped = [model.stream(prompt, **settings) for prompt in PROMPTS]
        for stream in dropped:
            next(stream)
        assert (
            outcome(pool.submit(model.generate, PROMPTS[0], **settings).result(10)) == expected[0]
        )
        model.logits([5, 6, 7])
        next(dropped[0]), model.reset()
        assert [outcome(list(stream)[-1].result) for stream in dropped] == expected


def test_an_answer_can_be_cancelled_in_mid_answer_and_in_mid_prompt(tiny, monkeypatch):
    cancel = threading.Event()
    chunks = tiny.stream("Hi", max_tokens=100, speculate="off", cancel=cancel)
    next(chunks)
    cancel.set()
    result = list(chunks)[-1].result
    assert (result.finish_reason, len(result.tokens)) == ("cancelled", 1)

    class AfterTwoPasses:
        def is_set(self):
            return len(passes) >= 2

    prompt, passes = [9] * 400, watch_passes(tiny, monkeypatch)
    result = tiny.generate(prompt, raw=True, cancel=AfterTwoPasses())
    assert (result.finish_reason, result.tokens) == ("cancelled", [])
    assert 100 < tiny.generate(prompt, raw=True, max_tokens=1).stats.cached_tokens <= 128


@pytest.mark.parametrize("model", ["target", "draft"])
def test_an_interrupted_step_costs_its_company_nothing(tiny, monkeypatch, model):
    settings = {"max_tokens": 40, "temperature": 1, "seed": 2, "speculate": "draft"}
    expected = [make_speculation_cheap(tiny).generate(p, **settings).tokens for p in "ab"]
    bystander = tiny.stream("b", **settings)
    next(bystander)
    backend = tiny.target if model == "target" else tiny.speculation.draft.backend
    real, calls = backend.run, iter(range(99))

    def interrupted(batch):
        logits = real(batch)
        if next(calls) == 2:
            raise KeyboardInterrupt
        return logits

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, "run", interrupted)
        tiny.generate("a", **settings)
    assert [tiny.generate("a", **settings).tokens, list(bystander)[-1].result.tokens] == expected


def test_finished_answers_give_their_pages_back(tiny):
    tiny.scheduler.prompts.budget = 0
    tiny.generate_many(PROMPTS, max_tokens=30)
    one = tiny.scheduler.idle_sequence().cache.kv_bytes
    assert one <= tiny.target.pages.bytes_in_use < 2 * one
    tiny.reset()
    assert tiny.target.pages.bytes_in_use == 0


def slowed(model, monkeypatch, seconds):
    run = model.target.run
    monkeypatch.setattr(model.target, "run", lambda batch: time.sleep(seconds) or run(batch))
    return watch_passes(model, monkeypatch)


@ON_BOTH
@pytest.mark.parametrize("call", ["reset", "logits", "close"])
def test_other_calls_leave_a_running_answer_alone(drafted_bundle, monkeypatch, backend, call):
    with edgespec.load(drafted_bundle, backend=backend) as model, ThreadPoolExecutor(1) as pool:
        passes = slowed(model, monkeypatch, 0.01)
        answer = pool.submit(model.generate, [9] * 300, raw=True, max_tokens=9, speculate="off")
        while not passes:
            time.sleep(0.001)
        while not answer.done():
            model.logits([5, 6]) if call == "logits" else getattr(model, call)()
            time.sleep(0.001)
        assert len(answer.result().tokens) == 9
        assert sum(rows for (rows,) in passes if rows != 2) == 300 + 8


def test_a_slow_pass_does_not_cost_a_stream_its_place(drafted_bundle, monkeypatch):
    def read(prompt):
        for _ in model.stream(prompt, raw=True, max_tokens=3):
            time.sleep(0.02)

    monkeypatch.setattr("edgespec.runtime.answer._PATIENCE_SECONDS", 0.3)
    with edgespec.load(drafted_bundle, backend="onnx") as model, ThreadPoolExecutor(2) as pool:
        passes = slowed(model, monkeypatch, 0.35)
        list(pool.map(read, ([5] * 40, [6] * 40)))
    assert passes == [[40], [1], [1]] * 2


def test_running_out_of_memory_is_the_longest_answers_error(tiny, monkeypatch):
    expected, run = tiny.generate("Hi", max_tokens=30).tokens, tiny.target.run
    long = tiny.stream([9] * 400, raw=True, speculate="off")
    next(long)

    def cramped(batch):
        if any(segment.cache.length > 300 for segment in batch):
            raise MemoryError
        return run(batch)

    monkeypatch.setattr(tiny.target, "run", cramped)
    assert tiny.generate("Hi", max_tokens=30).tokens == expected
    with pytest.raises(edgespec.EdgespecError, match="out of memory"):
        list(long)


def test_an_answer_can_be_cancelled_while_another_thread_holds_the_model(tiny):
    holding, cancel = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        done = threading.Event()
        held = pool.submit(tiny.scheduler.between_answers, lambda: holding.set() or done.wait(20))
        holding.wait()
        threading.Timer(0.02, cancel.set).start()
        assert tiny.generate("Hi", cancel=cancel).finish_reason == "cancelled"
        done.set()
        assert held.result()
