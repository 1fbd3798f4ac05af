"""Speculation changes how many passes an answer takes, and nothing else."""

import json

import numpy as np
import pytest
from scripted import make_speculation_cheap, script
from tiny_models import FAMILIES, write_bundle, write_tiny_checkpoint

import edgespec

PROMPT = "Tell me about the weather, and then about the weather again."
SAMPLINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "seed": 7},
    "filtered": {"temperature": 1.3, "seed": 1, "top_k": 30, "top_p": 0.9, "min_p": 0.02},
    "penalised": {"repetition_penalty": 1.5},
}


def plain_then_scripted(model, truthfulness, **settings):
    plain = model.generate(PROMPT, speculate="off", **settings)
    script(model, model.codec.encode_prompt(PROMPT), plain.tokens, truthfulness)
    model.reset()
    return plain, model.generate(PROMPT, speculate="suffix", **settings)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("truthfulness", [1, 0, 0.6])
def test_drafters_that_are_right_wrong_or_random_change_no_token(tiny, truthfulness, sampling):
    plain, fast = plain_then_scripted(tiny, truthfulness, max_tokens=90, **SAMPLINGS[sampling])
    assert (fast.tokens, fast.text, fast.finish_reason) == (
        plain.tokens,
        plain.text,
        plain.finish_reason,
    )
    assert truthfulness == 1 or fast.stats.drafted > fast.stats.accepted
    assert (fast.stats.accepted > 0) == (truthfulness > 0)
    assert fast.stats.target_passes + fast.stats.accepted == len(fast.tokens) - 1
    if truthfulness == 1:
        assert fast.stats.target_passes < len(fast.tokens) / 3


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("speculate", ["auto", "draft", "recycle", "suffix,recycle"])
def test_the_real_drafters_change_no_token(tiny, speculate, sampling):
    settings = {"max_tokens": 120, **SAMPLINGS[sampling]}
    plain = tiny.generate(PROMPT, speculate="off", **settings)
    for _ in range(2):  # the second time they know the answer
        fast = make_speculation_cheap(tiny).generate(PROMPT, speculate=speculate, **settings)
        assert fast.tokens == plain.tokens
    assert fast.stats.accepted > 0
    assert (fast.stats.draft_passes > 0) == (speculate == "draft") or speculate == "auto"


@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_window_or_cache_precision_changes_a_token(tmp_path, family, kv):
    source = write_tiny_checkpoint(tmp_path / "source", family=family)
    with edgespec.load(write_bundle(source, tmp_path / "out", "int4").folder, kv=kv) as model:
        plain, fast = plain_then_scripted(model, 0.7, max_tokens=200, temperature=0.5, seed=3)
    assert fast.tokens == plain.tokens
    assert fast.stats.accepted > 0


@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3, 7, 20])
def test_max_tokens_is_exact(tiny, max_tokens):
    whole, _ = plain_then_scripted(tiny, 1, max_tokens=40)
    result = tiny.generate(PROMPT, speculate="suffix", max_tokens=max_tokens)
    assert (result.tokens, result.finish_reason) == (whole.tokens[:max_tokens], "length")


def test_any_end_token_inside_a_guessed_run_ends_the_answer(tiny):
    whole, _ = plain_then_scripted(tiny, 1, max_tokens=40)
    firsts = [i for i, token in enumerate(whole.tokens) if token not in whole.tokens[:i]]
    for index in firsts[3:9]:
        tiny.codec.stop_tokens = (2, whole.tokens[index])
        result = tiny.generate(PROMPT, speculate="suffix", max_tokens=40)
        assert (result.tokens, result.finish_reason) == (whole.tokens[: index + 1], "stop")


def test_stop_strings_and_limits_act_as_in_plain_decoding(tiny):
    whole, _ = plain_then_scripted(tiny, 1, max_tokens=40)
    reasons = set()
    for start in range(0, len(whole.text) - 4, 5):
        for max_tokens in (9, 10, 11, 40):
            settings = {"stop": [whole.text[start : start + 4]], "max_tokens": max_tokens}
            plain, fast = (
                tiny.generate(PROMPT, speculate=s, **settings) for s in ("off", "suffix")
            )
            assert (fast.text, fast.tokens) == (plain.text, plain.tokens)
            assert fast.finish_reason == plain.finish_reason
            assert settings["stop"][0] not in fast.text
            reasons.add(fast.finish_reason)
    assert reasons == {"stop", "length"}


@pytest.mark.parametrize("speculate", ["suffix", "draft"])
def test_a_tree_never_overruns_the_context(drafted_bundle, speculate):
    with edgespec.load(drafted_bundle, context=80) as model:
        plain, _ = plain_then_scripted(model, 1, max_tokens=500)
        fast = model.generate(PROMPT, speculate=speculate, max_tokens=500)
    assert (fast.tokens, fast.finish_reason) == (plain.tokens, "length")
    assert fast.stats.prompt_tokens + len(fast.tokens) == 80
    assert fast.stats.accepted > 0


def test_speculation_stops_where_rows_are_dear_and_resumes_where_they_are_cheap(tiny):
    plain, _ = plain_then_scripted(tiny, 0.6, max_tokens=100)
    dear = make_speculation_cheap(tiny, a_row=2.1).generate(
        PROMPT, speculate="suffix", max_tokens=100
    )
    cheap = make_speculation_cheap(tiny).generate(PROMPT, speculate="suffix", max_tokens=100)
    assert dear.stats.drafted == 0 < cheap.stats.accepted
    assert dear.tokens == cheap.tokens == plain.tokens


def test_a_useless_draft_is_dropped(tmp_path, drafted_bundle):
    stranger = write_bundle(write_tiny_checkpoint(tmp_path / "other", seed=9), tmp_path / "out")
    with edgespec.load(drafted_bundle, draft=stranger.folder) as model:
        plain = model.generate("Hi", speculate="off", max_tokens=400, temperature=1, seed=2)
        make_speculation_cheap(model, a_row=0.05, draft_pass=0.15)
        fast = model.generate("Hi", speculate="draft", max_tokens=400, temperature=1, seed=2)
    assert fast.tokens == plain.tokens
    assert 0 < fast.stats.draft_passes < fast.stats.target_passes / 2


def test_a_draft_may_be_padded_differently_and_have_a_shorter_context(tmp_path):
    sizes = {"big": (352, 512), "small": (320, 64)}
    big, small = (
        write_bundle(
            write_tiny_checkpoint(tmp_path / name, vocab_size=v, max_position_embeddings=context),
            tmp_path / f"{name}.out",
        ).folder
        for name, (v, context) in sizes.items()
    )
    for target, draft, prompt in ((big, small, [5, 340, 7]), (small, big, [5, 6, 7])):
        with edgespec.load(target, draft=draft) as model:
            settings = {"raw": True, "max_tokens": 100, "temperature": 3, "seed": 0}
            plain = model.generate(prompt, speculate="off", **settings)
            fast = make_speculation_cheap(model).generate(prompt, speculate="draft", **settings)
        assert fast.tokens == plain.tokens
        assert fast.stats.draft_passes > 0


def test_the_grammar_holds_at_every_node_and_its_forced_tokens_are_free(tiny):
    schema = {
        "type": "object",
        "properties": {"temperature_outside": {"enum": [1, 22]}, "raining": {"type": "boolean"}},
        "required": ["temperature_outside", "raining"],
        "additionalProperties": False,
    }
    for seed in range(5):
        settings = {"json_schema": schema, "temperature": 1.0, "seed": seed}
        plain = tiny.generate(PROMPT, speculate="off", **settings)
        fast = make_speculation_cheap(tiny).generate(PROMPT, **settings)
        assert (fast.tokens, fast.finish_reason) == (plain.tokens, "stop")
        assert json.loads(fast.text)["temperature_outside"] in (1, 22)
        assert fast.stats.target_passes < plain.stats.target_passes / 3


def test_greedy_tokens_are_the_argmax_of_logits(tiny):
    prompt = tiny.codec.encode_prompt(PROMPT)
    answer = make_speculation_cheap(tiny).generate(PROMPT, max_tokens=70, logprobs=2)
    logits = tiny.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
    assert logits.argmax(axis=1).tolist() == answer.tokens
    expected = logits.max(axis=1) - np.log(np.exp(logits.astype(np.float64)).sum(axis=1))
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected, abs=1e-5)


def test_the_onnx_backend_speculates_when_drafters_are_named(drafted_bundle):
    with edgespec.load(drafted_bundle, backend="onnx") as model:
        plain = model.generate(PROMPT, speculate="off", max_tokens=12)
        fast = make_speculation_cheap(model).generate(PROMPT, max_tokens=12, speculate="draft")
    assert fast.tokens == plain.tokens
    assert fast.stats.accepted > 0 and fast.stats.draft_passes > 0


@pytest.mark.real_model
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_real_model_gains_tokens_and_changes_none(smol_bundle, sampling):
    prompt, settings = "Write a Python function that reverses a list.", SAMPLINGS[sampling]
    with edgespec.load(smol_bundle) as model:
        plain = model.generate(prompt, speculate="off", max_tokens=100, **settings)
        fast = make_speculation_cheap(model, 0.03).generate(prompt, max_tokens=100, **settings)
    assert fast.tokens == plain.tokens
    assert fast.stats.accepted > 0


@pytest.mark.parametrize("backend", ["onnx", "gguf"])
@pytest.mark.slow
def test_auto_does_not_speculate_where_it_could_change_a_token(tiny_source, backend):
    if backend == "gguf":
        pytest.importorskip("llama_cpp")
    with make_speculation_cheap(edgespec.load(tiny_source, backend=backend)) as model:
        assert model.generate(PROMPT, max_tokens=40).stats.drafted == 0
        assert model.generate(PROMPT, max_tokens=40, speculate="suffix,recycle").stats.drafted > 0


@pytest.mark.parametrize("length", [20, 31, 32, 33, 100])
def test_decoding_goes_on_past_the_drafts_context(drafted_bundle, tmp_path, length):
    short = write_tiny_checkpoint(tmp_path / "short", max_position_embeddings=32)
    draft, prompt = write_bundle(short, tmp_path / "draft").folder, list(range(3, 3 + length))
    with make_speculation_cheap(edgespec.load(drafted_bundle, draft)) as model:
        model.speculation.draft.budget.repays_prefill = lambda *_, **__: True
        plain = model.generate(prompt, raw=True, max_tokens=30, speculate="off")
        assert (
            model.generate(prompt, raw=True, max_tokens=30, speculate="draft").tokens
            == plain.tokens
        )
