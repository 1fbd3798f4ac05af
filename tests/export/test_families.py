"""Exported graphs against transformers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny_models

from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
from edgespec.backends.onnx.padded import PaddedBackend, Shapes
from edgespec.bundle import graph_names as names
from edgespec.bundle.reading import read_tensor
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import round_model, write_model
from edgespec.quant.grid import Quantized, dequantize

TOKENS = np.random.default_rng(0).integers(0, 320, 6 * tiny_models.WINDOW).tolist()
FLOAT32_NOISE = 5e-4  # the tiny weights are exact in float16, and logits are about 10


def onnx_logits(bundle, graph, tokens=TOKENS, model=None):
    """Half as a prompt, and the rest a token at a time."""
    model = model or bundle.manifest.target
    backend = OnnxBackend(Graphs(bundle, model, 1), context=len(tokens), graph=graph)
    half, logits = len(tokens) // 2, []
    for chunk in [tokens[:half], *([token] for token in tokens[half:])]:
        logits.append(backend.forward(chunk, range(-1, len(chunk) - 1), len(chunk)))
        backend.commit(range(len(chunk)))
    return np.concatenate(logits)


def assert_matches_transformers(checkpoint, folder, graphs=("fused", "plain")):
    expected = tiny_models.transformers_logits(checkpoint, TOKENS)
    bundle = tiny_models.write_bundle(checkpoint, folder)
    held = bundle.manifest.target.graphs
    assert ("fused" in held) == ("fused" in graphs)
    for kind in held.keys() & {*names.CHAINS, *names.HALVES}:
        backend = PaddedBackend(Graphs(bundle, bundle.manifest.target, 1), Shapes(kind, 16, 32), 64)
        found = backend.forward(TOKENS, range(-1, len(TOKENS) - 1), len(TOKENS))
        assert (found - expected).std() < 3e-3 * expected.std(), kind
    for graph in graphs:
        onnx.checker.check_model(folder / bundle.manifest.target.graphs[graph], full_check=True)
        np.testing.assert_allclose(onnx_logits(bundle, graph), expected, atol=FLOAT32_NOISE, rtol=0)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_family_gives_the_logits_of_transformers(family, tmp_path):
    saved = tiny_models.write_transformers_checkpoint(tmp_path / "saved", family)
    assert_matches_transformers(saved, tmp_path / "bundle")
    # transformers rewrites the older spellings of settings, which published checkpoints still use.
    published = tiny_models.write_tiny_checkpoint(tmp_path / "published", family=family)
    assert open_checkpoint(str(published)).architecture == open_checkpoint(str(saved)).architecture


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"head_dim": 256}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen2", {"use_sliding_window": False}),
        (
            "qwen2",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 8.0,
                    "original_max_position_embeddings": 64,
                    "beta_fast": 4.0,
                    "truncate": False,
                    "mscale": 1.0,
                    "mscale_all_dim": 0.5,
                }
            },
        ),
    ],
)
def test_rarer_settings(family, settings, tmp_path):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path / "in", family=family, **settings)
    assert_matches_transformers(checkpoint, tmp_path / "bundle")


def test_a_head_size_that_fused_attention_refuses_gets_the_plain_graph(tmp_path):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path, head_dim=6, num_attention_heads=16)
    assert_matches_transformers(checkpoint, tmp_path / "bundle", graphs=("plain",))


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("family", ["smollm2", "qwen2"])
def test_integer_graphs_compute_with_the_stored_values(family, precision, tmp_path):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path / "in", family=family)
    bundle = tiny_models.write_bundle(checkpoint, tmp_path / "bundle", precision)
    target = bundle.manifest.target

    class Dequantized:
        name, architecture, tensor_names = "", target.architecture, tuple(target.tensors)

        def read(self, name, rows=None):
            values, scales = read_tensor(bundle, target, name, rows)
            return values if scales is None else dequantize(Quantized(values, scales))

    floats = write_model(round_model(Dequantized(), "draft", "f16"), bundle.folder)
    expected = onnx_logits(bundle, "plain", model=floats)
    # The reference rounds weights to 2^-11. The fused graph rounds activations to about 2^-8.
    for graph, tolerance in (("plain", 10 * 2**-11), ("fused", 10 * 2**-8)):
        onnx.checker.check_model(bundle.folder / target.graphs[graph], full_check=True)
        assert (onnx_logits(bundle, graph) - expected).std() < tolerance * expected.std()


def test_stock_onnx_runtime_runs_a_graph_as_documented(tmp_path):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path / "in")
    tiny_models.write_bundle(checkpoint, tmp_path / "bundle")
    session = onnxruntime.InferenceSession(tmp_path / "bundle" / "target.fused.onnx")
    rows = len(TOKENS)
    inputs = {
        "tokens": np.array(TOKENS),
        "positions": np.arange(rows),
        "logit_rows": np.array([3, rows - 1]),
        "mask": np.triu(np.full((1, 1, rows, rows), -30000, np.float32), 1),
    }
    for cache in session.get_inputs()[len(inputs) :]:
        inputs[cache.name] = np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32)
    expected = tiny_models.transformers_logits(checkpoint, TOKENS)[[3, -1]]
    np.testing.assert_allclose(session.run(["logits"], inputs)[0], expected, atol=FLOAT32_NOISE)


@pytest.mark.real_model
def test_smollm2_gives_the_logits_of_transformers(tmp_path):
    import tokenizers

    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert checkpoint.stop_tokens == (2,)
    assert "apache-2.0" in checkpoint.licence_files[0].read_text()
    text = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nThe sky is"
    tokens = tokenizers.Tokenizer.from_buffer(checkpoint.tokenizer_file.read()).encode(text).ids
    expected = tiny_models.transformers_logits(checkpoint.folder, tokens)
    bundle = tiny_models.write_bundle(checkpoint.folder, tmp_path)
    for graph in ("fused", "plain"):
        np.testing.assert_allclose(onnx_logits(bundle, graph, tokens), expected, atol=2e-3, rtol=0)
