"""A provider's prefill, for the native backend to decode. The CPU provider stands in."""

import dataclasses

import numpy as np
import pytest
import tiny_models
from backend_checks import TOKENS, check_exact_speculation

import edgespec
from edgespec.backends.handover import Handover
from edgespec.backends.onnx import providers
from edgespec.errors import UsageError


def logprobs(model, prompt):
    result = model.generate(prompt, raw=True, max_tokens=4, logprobs=1, speculate="off")
    return result.tokens, [each.logprob for each in result.logprobs], result.stats.cached_tokens


@pytest.mark.parametrize(
    ("family", "graph", "kv"),
    [
        ("qwen2", "chain-f32", "f16"),  # large key biases, which native keeps apart
        ("llama2", "plain-f16", "int8"),
        ("gemma3", "scatter-f16", "f16"),
        ("phi3", "plain", "f16"),
    ],
)
def test_decoding_goes_on_as_from_its_own_prefill(family, graph, kv, tmp_path, monkeypatch):
    monkeypatch.setitem(
        providers.PROVIDERS, "cpu", dataclasses.replace(providers.CPU, graphs=(graph,))
    )
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path / "in", family=family)
    folder, adopted, adopt = (
        tiny_models.write_bundle(checkpoint, tmp_path / "out").folder,
        [],
        Handover.adopt,
    )
    monkeypatch.setattr(Handover, "adopt", lambda *a: adopted.append(len(a[1].tokens)) or adopt(*a))
    with (
        edgespec.load(folder, kv=kv, prefill_provider="cpu") as model,
        edgespec.load(folder, kv=kv) as reference,
    ):
        prompt = TOKENS[:100]
        for _ in range(2):  # the second turn starts after an answer that the provider never saw
            (tokens, found, cached), expected = logprobs(model, prompt), logprobs(reference, prompt)
            assert (tokens, cached) == expected[::2]
            np.testing.assert_allclose(found, expected[1], atol=0.01 if kv == "f16" else 0.1)
            prompt = [*prompt, *tokens, *TOKENS[200:250]]
        assert (model.backend, adopted) == ("native", [64, 36, 25, 26])


def test_speculation_stays_exact_and_a_checkpoint_gets_its_graphs(tiny_source):
    with edgespec.load(tiny_source, prefill_provider="cpu") as model:
        model.generate(TOKENS[:20], raw=True, max_tokens=1)  # later runs read its last token alone
        check_exact_speculation(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "onnx"}, "on the native backend"), ({"kv": "zipcache"}, "its own prefill")],
)
def test_what_cannot_take_a_cache_is_refused(drafted_bundle, options, message):
    with pytest.raises(UsageError, match=message):
        edgespec.load(drafted_bundle, prefill_provider="cpu", **options)
