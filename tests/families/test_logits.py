"""The families with other kinds of layer, against transformers and llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny_hybrids
import tiny_models
import torch
import transformers
from commands import command
from safetensors.torch import load_file, save_file
from tiny_hybrids import NAMES, TOKENS, divergence
from tiny_models import edit_json, edit_weights, transformers_logits

import edgespec
from edgespec.errors import EdgespecError
from edgespec.export.calibrate import float_model
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.calibrate.weights import CalibratedWeights
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.source import GgufFile
from edgespec.report.peers.importance import mean_squares

# A 16-bit cache leaves about 1e-7, unless it tips a router's near tie.
ROUNDING = 2e-5
WITH_GRAPHS = ("gemma4", "gemma4 unified", "granite", "ministral3")
NOT_FOR_LLAMA_CPP = {
    "qwen3.5 uneven": "attention biases",
    "gemma4 unified": "attention biases",
    "qwen3 some experts": "layers of kinds",
    "lfm2 plain experts": "use_expert_bias",
}


def logits(source, **options):
    with edgespec.load(source, threads=2, **options) as model:
        return model.logits(TOKENS)


def as_floats(source, folder, **flags):
    return edgespec.export_model(source, folder, weights="f16", effort="none", **flags)


@pytest.mark.parametrize("name", NAMES)
def test_a_family_gives_the_logits_of_transformers(checkpoint, bundle, name):
    expected = transformers_logits(checkpoint(name), TOKENS)
    assert divergence(expected, logits(bundle(name))) < ROUNDING
    calibrating = float_logits(open_checkpoint(checkpoint(name)), [TOKENS[:7], TOKENS])[7:]
    np.testing.assert_allclose(calibrating, expected, atol=1e-3)
    if name in WITH_GRAPHS:
        assert divergence(expected, logits(bundle(name), backend="onnx")) < ROUNDING
    else:
        with pytest.raises(EdgespecError, match="has no ONNX graph, since"):
            logits(bundle(name), backend="onnx")


@pytest.mark.parametrize("name", NAMES)
def test_its_gguf_file_computes_the_same_or_is_refused(checkpoint, bundle, name, tmp_path):
    if name in NOT_FOR_LLAMA_CPP:
        with pytest.raises(EdgespecError, match=NOT_FOR_LLAMA_CPP[name]):
            as_floats(checkpoint(name), tmp_path / "out", format="gguf")
        return
    file = as_floats(checkpoint(name), tmp_path / "out", format="gguf") / "target.gguf"
    expected = logits(bundle(name))
    assert divergence(expected, logits(file, backend="native")) < ROUNDING
    again = as_floats(file, tmp_path / "again", format="gguf")
    assert divergence(expected, logits(again, backend="native")) < ROUNDING
    pytest.importorskip("llama_cpp")
    if name == "gpt-oss":  # llama.cpp rounds YaRN's range whatever the file says
        source = tiny_hybrids.write(
            tmp_path / "in", name, rope_parameters={"rope_theta": 5e2, **tiny_hybrids.YARN}
        )
        file = as_floats(source, tmp_path / "truncated", format="gguf")
        expected = logits(file, backend="native")
    assert divergence(expected, logits(file, backend="gguf")) < ROUNDING


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen3.5", "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen3.5", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("gemma4 experts", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_tensors_that_the_converter_joins_are_read(checkpoint, name, fused, parts, tmp_path):
    file = as_floats(checkpoint(name), tmp_path / "out", format="gguf") / "target.gguf"
    reader = gguf.GGUFReader(file)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    for first in [each for each in tensors if f".{parts[0]}." in each]:
        pair = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], fused)] = np.concatenate(pair, axis=-2)
    writer = gguf.GGUFWriter(
        tmp_path / "joined.gguf", reader.fields["general.architecture"].contents()
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "edgespec.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, values in tensors.items():
        writer.add_tensor(key, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    assert len(tensors) < len(reader.tensors)
    assert np.array_equal(logits(tmp_path / "joined.gguf", backend="native"), logits(file))


@pytest.mark.parametrize("name", ["qwen3.5 experts", "gemma4"])
def test_calibrating_in_parts_sees_every_token(checkpoint, name, tmp_path, monkeypatch):
    source, sequences = open_checkpoint(checkpoint(name)), [TOKENS[:9], TOKENS[9:13], TOKENS[13:30]]

    def measured(work):
        work.mkdir()
        weights = CalibratedWeights(source, work)
        weights.calibrate(sequences, lambda _: None, compensate=False, measure=False)
        rescaled = [weights.read(each) for each in source.tensor_names if each.endswith("norm")]
        squares = mean_squares(source, sequences, lambda _: None).values()
        return float_model.final_states(source, sequences), *squares, *rescaled

    whole = measured(tmp_path / "whole")
    monkeypatch.setattr(float_model, "_PART_TOKENS", 5)
    for found, expected in zip(measured(tmp_path / "parts"), whole, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5 experts", "lfm2", "gpt-oss", "gemma4", "gemma4 experts"])
def test_calibration_rescales_nothing_wrongly_and_loses_less(checkpoint, bundle, name, tmp_path):
    flags = {"calibration": tiny_models.FEW_PROMPTS, "tables_from_calibration": True}
    folder = edgespec.export_model(checkpoint(name), tmp_path / "out", effort="best", **flags)
    expected = logits(bundle(name))
    plain = divergence(expected, logits(bundle(name, "int4")))
    assert divergence(expected, logits(folder)) < 1.1 * plain
    if name in WITH_GRAPHS:
        assert divergence(expected, logits(folder, backend="onnx")) < 1.3 * plain


@pytest.mark.parametrize(
    ("name", "outer", "prefix", "tower"),
    [
        ("qwen3.5", "qwen3_5", "model.language_model.", "model.visual.blocks.0.norm1.weight"),
        ("gemma4", "gemma4", "model.language_model.", "model.audio_tower.output_proj.weight"),
        ("ministral3", "mistral3", "language_model.model.", "vision_tower.ln_pre.weight"),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint_is_read(
    checkpoint, bundle, tmp_path, name, outer, prefix, tower
):
    folder = shutil.copytree(checkpoint(name), tmp_path / "in")
    text = json.loads((folder / "config.json").read_text())
    if name == "gemma4":  # as it was published, before transformers knew per_layer_config
        text = {key: v for key, v in text.items() if key != "per_layer_config"} | {
            "global_head_dim": 64
        }
    (folder / "config.json").write_text(json.dumps({"model_type": outer, "text_config": text}))

    def nest(weights):
        if name == "gemma4":  # keys that a layer with a shared cache never uses
            weights["model.layers.2.self_attn.k_proj.weight"] = np.ones((64, 64), np.float32)
        for key in [key for key in weights if key.startswith("model.")]:
            weights[prefix + key.removeprefix("model.")] = weights.pop(key)
        weights[tower] = np.ones(3, np.float32)

    edit_weights(folder, nest)
    assert np.array_equal(logits(as_floats(folder, tmp_path / "out")), logits(bundle(name)))


@pytest.mark.parametrize("name", ["qwen3 experts", "qwen3.5 experts"])
def test_experts_are_read_from_one_tensor_or_from_many(checkpoint, bundle, name, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name))
    folder = shutil.copytree(checkpoint(name), tmp_path / "in")
    assert any(".experts.0." in key for key in load_file(folder / "model.safetensors"))
    save_file(model.state_dict(), folder / "model.safetensors")
    assert np.array_equal(logits(as_floats(folder, tmp_path / "out")), logits(bundle(name)))


@pytest.mark.parametrize(("name", "block"), [("ministral3", None), ("qwen3.5 experts", [24, 48])])
def test_fp8_weights_are_read_with_their_scales(checkpoint, name, block, tmp_path):
    folder = shutil.copytree(checkpoint(name), tmp_path / "in")
    weights, exact = load_file(folder / "model.safetensors"), {}
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        steps = block or weights[key].shape
        grid = [-(-size // step) for size, step in zip(weights[key].shape, steps, strict=True)]
        scales = (1 + torch.arange(grid[0] * grid[1]).reshape(grid)) / 300
        spread = scales.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)
        spread = spread[: len(weights[key]), : weights[key].shape[1]]
        weights[key] = (weights[key] / spread).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scales if block else scales.reshape(())
        weights[key.replace("weight", "activation_scale")] = torch.ones(())
        exact[key] = (weights[key].float() * spread).numpy()
    edit_weights(
        wide := shutil.copytree(folder, tmp_path / "wide"), lambda each: each.update(exact)
    )
    save_file(weights, folder / "model.safetensors")
    edit_json(
        folder / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": block},
    )
    assert np.array_equal(*(float_logits(open_checkpoint(f), [TOKENS[:9]]) for f in (folder, wide)))


def test_mxfp4_experts_keep_their_very_values(checkpoint, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, random = shutil.copytree(checkpoint("gpt-oss"), tmp_path / "in"), torch.Generator()
    weights, exact = load_file(folder / "model.safetensors"), {}
    for key in [key for key in weights if key.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(key).shape
        shape, more = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": random}
        blocks, scales = (
            torch.randint(256, (*shape, 16), **more),
            torch.randint(120, 123, shape, **more),
        )
        weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        exact[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    edit_weights(
        wide := shutil.copytree(folder, tmp_path / "wide"), lambda each: each.update(exact)
    )
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = transformers_logits(wide, TOKENS)
    assert divergence(expected, logits(as_floats(folder, tmp_path / "floats"))) < ROUNDING

    flags = {"weights": "int8", "effort": "none"}
    kept = edgespec.export_model(folder, tmp_path / "kept", **flags)
    file = edgespec.export_model(folder, tmp_path / "gguf", format="gguf", **flags) / "target.gguf"
    assert GgufFile(file).header.tensors["blk.1.ffn_up_exps.weight"].kind == "MXFP4"
    assert divergence(expected, found := logits(kept)) < 0.01
    assert np.array_equal(logits(file), found)
    wanted, written = open_checkpoint(wide), edgespec.export.pipeline.open_source(file)
    for name in ("layers.1.expert_gate", "layers.1.expert_up", "layers.1.expert_down"):
        assert np.array_equal(wanted.read(name), written.read(name))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("lfm2", "conv_bias", True),
        ("lfm2", "layer_types", ["conv", "mamba", "conv"]),
        ("granite", "mlp_bias", True),
        ("granite", "num_local_experts", 4),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "hidden_act", "relu"),
        ("qwen3.5", "quantization_config", {"quant_method": "awq"}),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "vocab_size_per_layer_input", 300),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gpt-oss", "swiglu_limit", "none"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    checkpoint, name, setting, value, tmp_path
):
    edit_json(
        shutil.copytree(checkpoint(name), tmp_path / "in") / "config.json", **{setting: value}
    )
    with pytest.raises(EdgespecError, match=setting):
        open_checkpoint(tmp_path / "in")


def test_inspect_says_what_the_layers_are_and_why_there_is_no_graph(bundle):
    shown = " ".join(command("inspect", bundle("qwen3.5 experts"))[1].split())
    for words in ("the delta rule", "2 of 6 experts", "none, since stock operators"):
        assert words in shown


def test_a_token_is_charged_only_for_its_own_experts_and_its_rows_of_a_table(bundle):
    with edgespec.load(bundle("qwen3 experts")) as model:
        attention, experts = 64 * (2 * 128 + 2 * 64), 2 * 3 * 32 * 64 + 6 * 64
        norms = 2 * (2 * 64 + 2 * 32) + 64
        assert model.source.facts.body_weights == 2 * (attention + experts) + norms
    with edgespec.load(bundle("gemma4")) as model:
        assert model.target.model.packed.size < model.source.facts.file_bytes - 320 * 128 * 2


@pytest.mark.parametrize("name", ["lfm2", "gemma4"])
def test_early_exit_is_refused_where_layers_cannot_be_left_out(bundle, name):
    with edgespec.load(bundle(name)) as model:
        for settings in ({"early_exit": "skipdecode"}, {"speculate": "self"}):
            with pytest.raises(EdgespecError, match="cannot skip layers, since"):
                model.generate("Hello", max_tokens=2, **settings)
