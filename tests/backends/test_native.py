import time

import numpy as np
import pytest
from tiny_models import (
    FAMILIES,
    transformers_logits,
    write_bundle,
    write_tiny_checkpoint,
    write_transformers_checkpoint,
)

import edgespec
from edgespec.backends.choice import Hardware
from edgespec.backends.native.extension import kernel_sets
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import Bundled

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(3, 320, 150).tolist()


def logits_of(folder, tokens=TOKENS, **loading):
    with edgespec.load(folder, **loading) as model:
        return model.logits(tokens)


def rms(x):
    return float(np.sqrt(np.square(x).mean()))


def test_the_extension_is_built():
    assert kernel_sets()[0] == "scalar"


@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
@pytest.mark.parametrize("precision", ["int4", "int8", "f16"])
def test_logits_have_the_same_bits_however_they_are_reached(tmp_path, monkeypatch, precision, kv):
    source = write_tiny_checkpoint(tmp_path / "source", family="qwen3")
    bundle = write_bundle(source, tmp_path / "out", precision)
    monkeypatch.setenv("EDGESPEC_ISA", "scalar")
    expected = logits_of(bundle.folder, threads=1, kv=kv)
    for threads, kernels in enumerate(kernel_sets(), 2):
        monkeypatch.setenv("EDGESPEC_ISA", kernels)
        assert np.array_equal(logits_of(bundle.folder, threads=threads, kv=kv), expected)
        sequence = CachedSequence(Hardware(threads=threads).open(Bundled(bundle), kv=kv))
        for position in range(0, len(TOKENS), 5):
            alone, *chain = TOKENS[position : position + 5]
            assert np.array_equal(sequence.forward([alone], [-1], 1)[0], expected[position])
            sequence.cache.commit([0])
            # Decoys lie before and between the true path's nodes.
            tokens = [9, chain[0], 8, chain[1], 7, chain[2], 6, chain[3]]
            logits = sequence.forward(tokens, [-1, -1, 0, 1, 1, 3, 4, 5], 8)
            assert np.array_equal(logits[1::2], expected[position + 1 : position + 5])
            sequence.cache.commit([1, 3, 5, 7])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_logits(tmp_path, family):
    source = write_transformers_checkpoint(tmp_path / "source", family)
    expected = transformers_logits(source, TOKENS)
    found = logits_of(write_bundle(source, tmp_path / "out").folder)
    # The weights are exact, so only the cache is rounded: keys and values, in up to 3 layers.
    assert rms(found - expected) < 2**-11 * 6**0.5 * rms(expected)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_native_matches_onnx_within_the_rounding_of_activations(tmp_path, precision):
    folder = write_bundle(write_tiny_checkpoint(tmp_path / "source"), tmp_path / "out", precision)
    native, onnx = (logits_of(folder.folder, backend=b, kv="f16") for b in ("native", "onnx"))
    # A block's largest input is about 2.5 deviations, so 8 bits err by 2.5 / 127 / sqrt(12) of
    # one. Each backend rounds 9 inputs on the way (4 a layer, and the head's), and the gated
    # product and the softmax can double an error.
    tolerance = 2 * (2.5 / 127 / 12**0.5) * (2 * 9) ** 0.5
    assert 0 < rms(native - onnx) < tolerance * rms(onnx)


def test_a_lower_cache_precision_errs_more_but_only_past_the_precise_window(tmp_path):
    folder = write_bundle(write_tiny_checkpoint(tmp_path / "source"), tmp_path / "out").folder
    exact, int8, int4 = (logits_of(folder, TOKENS * 2, kv=kv) for kv in ("f16", "int8", "int4"))
    assert np.array_equal(int4[:192], int8[:192])
    assert rms(int8[192:] - exact[192:]) < rms(int4[192:] - exact[192:]) < 0.1 * rms(exact)
    assert rms(int8 - exact) < 0.01 * rms(exact)


def test_an_unknown_kernel_set_lists_the_known_ones(drafted_bundle, monkeypatch):
    monkeypatch.setenv("EDGESPEC_ISA", "mmx")
    with pytest.raises(edgespec.EdgespecError, match=r"mmx.*scalar"):
        edgespec.load(drafted_bundle)


def test_idle_threads_sleep(drafted_bundle):
    with edgespec.load(drafted_bundle, threads=4) as model:
        model.generate("Hi", max_tokens=5)
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.1


@pytest.mark.real_model
def test_a_real_model_at_16_bits_gives_transformers_logits(tmp_path):
    source = open_checkpoint(SMOL).folder
    with edgespec.load(write_bundle(source, tmp_path).folder) as model:
        tokens = model.codec.encode_prompt("Why do leaves change colour in the autumn?")
        found = model.logits(tokens)
    expected = transformers_logits(source, tokens)
    assert rms(found - expected) < 2**-11 * 60**0.5 * rms(expected)
    assert np.array_equal(found.argmax(axis=1), expected.argmax(axis=1))
