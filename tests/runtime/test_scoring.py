"""`score`, against sums over `logits`."""

import random

import pytest
from tiny_tokenizers import write_sentencepiece

import edgespec
from edgespec.backends.top import log_softmax
from edgespec.errors import UsageError
from edgespec.text.codec import TextCodec
from edgespec.text.tokenizer import load_tokenizer


def by_logits(model, prompt, tokens):
    rows = log_softmax(model.logits(prompt + tokens)[len(prompt) - 1 :])
    return sum(float(row[token]) for row, token in zip(rows, tokens, strict=False))


def drawn(seed, *lengths):
    return [random.Random(seed + n).choices(range(3, 300), k=n) for n in lengths]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"kv": "int4"}, 1e-4), ({"backend": "onnx", "kv": "f16"}, 0.5)],
)
def test_a_score_is_the_sum_of_its_tokens_log_probabilities(drafted_bundle, options, tolerance):
    [prompt], choices = drawn(0, 150), drawn(1, 3, 0, 1, 200, 33, 34, 2, 20, 21)
    with edgespec.load(drafted_bundle, threads=1, **options) as model:
        found = model.score(prompt, choices, raw=True)
        assert found == pytest.approx([by_logits(model, prompt, c) for c in choices], abs=tolerance)


def test_the_prompt_is_read_once_and_kept_for_an_answer(tiny, monkeypatch):
    passes, run, prompt = [], tiny.target.run, "Which one? " * 9
    expected = tiny.generate(prompt, max_tokens=8).tokens
    tiny.reset()
    monkeypatch.setattr(tiny.target, "run", lambda b: passes.append(len(b[0].tokens)) or run(b))
    tiny.score(prompt, drawn(0, 2, 3, 4))
    assert sum(passes[:-1]) == len(tiny.tokenize(prompt)) and passes[-1] == 1 + 2 + 3
    result = tiny.generate(prompt, max_tokens=8)
    assert (result.tokens, result.stats.cached_tokens) == (expected, len(tiny.tokenize(prompt)) - 1)


def test_text_cannot_forge_a_control_token_unless_it_is_raw(tiny):
    end = tiny.codec.tokenizer.token_bytes(token := tiny.stop_tokens[0]).decode()
    assert tiny.requests.continuations([end], True, 99) == [[token]]
    [spelt] = tiny.requests.continuations([end], False, 99)
    assert token not in spelt and tiny.detokenize(spelt) == end
    assert tiny.score("Hi", [end]) == tiny.score("Hi", [spelt])


def test_a_continuation_gets_no_space_that_it_does_not_have(tiny, tmp_path, monkeypatch):
    tokenizer = load_tokenizer(write_sentencepiece(tmp_path))
    monkeypatch.setattr(tiny.requests, "_codec", TextCodec(tokenizer, None, (2,), 320, {}))
    for text in ("ab", " ab", "ab ab"):
        [ids] = tiny.requests.continuations([text], True, 99)
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


@pytest.mark.parametrize(
    ("choices", "cause"),
    [("yes", "must be a list"), ([7], "whole numbers"), ([[999]], "999"), ([[5] * 9999], "room")],
)
def test_bad_continuations_are_refused(tiny, choices, cause):
    with pytest.raises(UsageError, match=cause):
        tiny.score("Hi", choices)


@pytest.mark.real_model
def test_a_real_model_prefers_the_right_choice(smol_bundle):
    with edgespec.load(smol_bundle) as model:
        paris, *others = model.score(
            "The capital of France is", [" Paris", " Rome", " a fish"], True
        )
    assert paris > max(others) + 3
