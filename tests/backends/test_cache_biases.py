"""Large biases, as Qwen2 has, stay out of the cache's rounding."""

import random

import numpy as np
import pytest
from scripted import make_speculation_cheap
from tiny_models import edit_weights, quick_recipe, transformers_logits, write_tiny_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle, export_gguf

TOKENS = random.Random(0).choices(range(3, 320), k=300)


def checkpoint(folder, size):
    """One fast and one slow channel of each key head, and one of the values."""

    def change(weights):
        for layer in range(3):
            prefix = f"model.layers.{layer}.self_attn."
            weights[prefix + "k_proj.bias"].reshape(2, 32)[:, [2, 30]] += size
            weights[prefix + "q_proj.weight"].reshape(4, 32, -1)[:, [2, 18]] *= 0.02
            weights[prefix + "v_proj.bias"].reshape(2, 32)[:, 5] += size
            weights[prefix + "o_proj.weight"].reshape(-1, 4, 32)[:, :, 5] = 0

    write_tiny_checkpoint(
        folder, family="qwen2", hidden_size=128, num_hidden_layers=3, use_sliding_window=False
    )
    edit_weights(folder, change)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By the bias's size: a bundle with exact weights, and transformers' logits."""
    found = {}
    for size in (0, 100):
        source = checkpoint(tmp_path_factory.mktemp("biased") / "model", size)
        bundle = export_bundle(
            quick_recipe(source, weights="f16", kv="int8"), source.parent / "out"
        )
        found[size] = bundle.folder, transformers_logits(source, TOKENS)
    return found


def error(folder, expected, **options):
    with edgespec.load(folder, **options) as model:
        return (model.logits(TOKENS, prompt_length=200) - expected).std() / expected.std()


@pytest.mark.parametrize(
    ("backend", "kv"),
    [*(("native", kv) for kv in ("f16", "int8", "auto", "int4", "zipcache")), ("onnx", "int8")],
)
def test_a_large_bias_costs_no_precision(models, backend, kv):
    without, biased = (error(*models[size], backend=backend, kv=kv) for size in (0, 100))
    assert biased < 1.5 * without + 0.001


@pytest.mark.parametrize("kv", ["int8", "int4"])
@pytest.mark.parametrize("early_exit", [None, "skipdecode:speedup=1.2"])
def test_speculation_still_changes_no_token(models, kv, early_exit):
    with make_speculation_cheap(edgespec.load(models[100][0], kv=kv)) as model:
        settings = {"raw": True, "max_tokens": 150, "early_exit": early_exit}
        plain = model.generate(TOKENS[:100], speculate="off", **settings)
        fast = model.generate(TOKENS[:100], speculate="suffix,recycle", **settings)
    assert fast.tokens == plain.tokens and fast.stats.drafted > fast.stats.accepted > 0


def test_skipped_positions_keep_their_angles_on_both_backends(models):
    logits = []
    for backend in ("native", "onnx"):
        with edgespec.load(models[100][0], backend=backend) as model:
            logits.append(model.logits(TOKENS, "skipdecode:speedup=1.2", 40))
    assert (logits[0] - logits[1]).std() < 0.03 * logits[0].std()


def test_llama_cpp_does_not_round_such_keys(tmp_path):
    pytest.importorskip("llama_cpp")
    source = checkpoint(tmp_path / "model", 100)
    edit_weights(source, lambda w: [x.fill(0) for name, x in w.items() if "v_proj.bias" in name])
    export_gguf(quick_recipe(source, weights="f16"), tmp_path / "out")
    assert error(tmp_path / "out", transformers_logits(source, TOKENS), kv="int8") < 0.03


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_by_default_a_layer_that_8_bits_would_harm_keeps_16(tmp_path, weights, backend):
    def change(weights):  # a norm's weight cannot be kept apart
        weights["model.layers.0.self_attn.k_norm.weight"][[14, 15]] = 300
        weights["model.layers.0.self_attn.q_norm.weight"][[14, 15, 30, 31]] = 0.003

    edit_weights(source := write_tiny_checkpoint(tmp_path / "model", family="qwen3"), change)
    bundle = export_bundle(quick_recipe(source, weights=weights), tmp_path / "out")
    with edgespec.load(bundle.folder, backend=backend, kv="f16") as model:
        exact = model.logits(TOKENS)
    with edgespec.load(bundle.folder, backend=backend) as model:
        assert np.mean(model.logits(TOKENS).argmax(1) == exact.argmax(1)) > 0.93
    assert bundle.manifest.target.kv_bits == ((16, 16), (8, 8))
