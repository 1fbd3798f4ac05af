from contextlib import closing

import gguf
import numpy as np
import pytest
from tiny_models import transformers_logits, write_tiny_checkpoint

from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.convert.model import GgufUnsupported, write_gguf
from edgespec.report.peers.llama_api import Attention, Weights


def assert_logits_match(source, tokens, path):
    pytest.importorskip("llama_cpp")
    pytest.importorskip("transformers")
    checkpoint = open_checkpoint(str(source))
    write_gguf(checkpoint, path)
    with closing(Weights(path)) as weights:
        context = weights.context(Attention(False, "f16"), size=256, threads=1)
        logits = context.run(tokens, rows=len(tokens)).copy()
    expected = transformers_logits(checkpoint.folder, tokens)
    # llama.cpp rounds to float16 (2^-11) ten times a layer, and the errors add as a random walk.
    # The factor of 4 is for the worst of many logits.
    roundings = 10 * len(checkpoint.architecture.layers)
    tolerance = 4 * roundings**0.5 * 2**-11 * np.abs(expected).max()
    np.testing.assert_allclose(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("llama2", {}),
        ("llama3", {}),
        ("smollm2", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"rope_scaling": None, "rope_parameters": {"rope_theta": 300.0}}),
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("smollm3", {"no_rope_layer_interval": 4, "num_hidden_layers": 4}),
        ("phi3", {"sliding_window": None, "rope_scaling": None, "partial_rotary_factor": 1.0}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, family, overrides):
    folder = write_tiny_checkpoint(tmp_path / "model", family=family, **overrides)
    tokens = np.random.default_rng(0).integers(3, 320, 100).tolist()
    assert_logits_match(folder, tokens, tmp_path / "model.gguf")


@pytest.mark.real_model
def test_llama_cpp_gives_the_logits_of_transformers_for_smollm2(tmp_path):
    tokens = [1, 4093, 198, 504, 2365, 6354, 16438, 690, 260, 23790, 30, 2, 198, 1, 520, 9531]
    assert_logits_match("HuggingFaceTB/SmolLM2-135M-Instruct", tokens, tmp_path / "model.gguf")


def test_a_tied_head_is_stored_once_and_norms_stay_float32(tmp_path):
    checkpoint = open_checkpoint(str(write_tiny_checkpoint(tmp_path, family="smollm2")))
    write_gguf(checkpoint, tmp_path / "model.gguf")
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert "output.weight" not in types
    assert (types["token_embd.weight"], types["output_norm.weight"]) == ("F16", "F32")


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("gemma2", {}, "attention_scale"),
        ("mistral", {}, "sliding window"),
        ("qwen3", {"rope_scaling": None, "attention_bias": True}, "biases"),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "gelu"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, family, overrides, reason):
    checkpoint = open_checkpoint(str(write_tiny_checkpoint(tmp_path, family=family, **overrides)))
    with pytest.raises(GgufUnsupported, match=f"it has .*{reason}"):
        write_gguf(checkpoint, tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
