import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import tiny_models
from safetensors.numpy import load_file, save_file

from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_models.write_tiny_checkpoint(tmp_path / "tiny")


def opened(folder):
    return open_checkpoint(str(folder))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: value.copy() for name, value in weights.items() if value is not None}
    save_file(kept, folder / "model.safetensors")


def shard(folder, dtype=np.float32):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part {index % 3}.weights" for index, name in enumerate(weights)}
    for file in set(places.values()):
        part = {name: weights[name].astype(dtype) for name in weights if places[name] == file}
        save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return weights


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_shards_of_any_name_and_float_type(folder, dtype):
    expected = shard(folder, dtype)[UP].astype(dtype).astype(np.float32)
    checkpoint = opened(folder)
    np.testing.assert_array_equal(checkpoint.read("layers.1.up"), expected, strict=True)
    np.testing.assert_array_equal(checkpoint.read("layers.1.up", slice(90, 200)), expected[90:])
    (folder / "part 1.weights").unlink()
    with pytest.raises(EdgespecError, match=r"part 1\.weights is missing"):
        opened(folder)


def test_an_index_cannot_point_outside(folder):
    shard(folder)
    edit(folder / "model.safetensors.index.json", weight_map={UP: "../other"})
    with pytest.raises(EdgespecError, match="outside its folder"):
        opened(folder)


@pytest.mark.parametrize("stored", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD)])
def test_a_tied_head_is_absent_however_it_is_stored(folder, stored):
    table = opened(folder).read("embedding")
    edit(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, {EMBEDDING: None, HEAD: None} | dict.fromkeys(stored, table))
    assert "head" not in opened(folder).tensor_names
    np.testing.assert_array_equal(opened(folder).read("embedding"), table)


def test_a_stored_head_that_differs_is_kept_as_transformers_keeps_it(folder):
    untied = tiny_models.transformers_logits(folder, [3, 4])
    edit(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(tiny_models.transformers_logits(folder, [3, 4]), untied)
    assert "head" in opened(folder).tensor_names


def test_the_decoder_of_a_gemma_3_with_a_vision_tower(tmp_path):
    folder = tiny_models.write_tiny_checkpoint(tmp_path, family="gemma3")
    text_only = opened(folder)
    weights = load_file(folder / "model.safetensors")
    weights = {f"language_model.{name}": value for name, value in weights.items()}
    save_file(weights | {"vision_tower.patch": np.ones(3)}, folder / "model.safetensors")
    config = {"model_type": "gemma3", "text_config": text_only.config, "eos_token_id": [9]}
    (folder / "config.json").write_text(json.dumps(config))
    whole = opened(folder)
    assert (whole.architecture, whole.stop_tokens) == (text_only.architecture, (2, 0, 9))


def test_longrope_keeps_to_its_original_context(tmp_path):
    checkpoint = opened(tiny_models.write_tiny_checkpoint(tmp_path, family="phi3"))
    assert (checkpoint.config["max_position_embeddings"], checkpoint.architecture.context) == (
        2048,
        512,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "mamba.*supports llama, mistral"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 100}, "100, is not a multiple of 32"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[96, 64\]"),
        ({"head_dim": 1024}, "head_dim"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for model.layers.1"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "rope_scaling: rope_type.*spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"eos_token_id": 320}, "eos_token_id"),
    ],
)
def test_a_setting_that_is_not_understood_is_named(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(EdgespecError, match=message):
        opened(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    content = (folder / name).read_bytes()
    for length in (len(content) - 1, 100, 0):
        (folder / name).write_bytes(content[:length])
        with pytest.raises(EdgespecError, match=f"{name} is truncated"):
            opened(folder)
    (folder / name).unlink()
    with pytest.raises(EdgespecError, match=name):
        opened(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: np.full((96, 64), np.nan, np.float32)}, "up_proj.weight holds NaN"),
        ({UP: np.full((96, 64), -np.inf, np.float16)}, "up_proj.weight holds NaN or infinite"),
        ({UP: np.zeros((96, 64), np.int8)}, "stored as I8"),
        ({HEAD: None}, "lack lm_head.weight"),
    ],
)
def test_unusable_weights_are_named(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(EdgespecError, match=message):
        opened(folder).read("layers.1.up")


def test_text_settings_in_each_of_their_forms(folder):
    assert opened(folder).stop_tokens == tiny_models.STOP_TOKENS
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=None)
    templates = [{"name": "tools", "template": "x"}, {"name": "default", "template": "<|im_end|>"}]
    eos = {"content": "<|endoftext|>"}
    edit(folder / "tokenizer_config.json", chat_template=templates, eos_token=eos)
    checkpoint = opened(folder)
    assert (checkpoint.chat_template, checkpoint.stop_tokens) == ("<|im_end|>", (0, 2))
    assert checkpoint.special_tokens["eos_token"] == "<|endoftext|>"
    (folder / "chat_template.jinja").write_text("from the file")
    assert opened(folder).chat_template == "from the file"


@pytest.mark.parametrize("source", ["", "./no/such/folder", "a/b/c", __file__])
def test_what_is_no_folder_and_no_id_is_refused(source):
    with pytest.raises(EdgespecError, match="folder"):
        open_checkpoint(source)


@pytest.fixture
def hub_cache(folder, tmp_path, monkeypatch):
    """A hub whose one model is `folder`. Downloads land in the folder returned."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def listing(hub_id, timeout):
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=p.name) for p in folder.iterdir()]
        )

    def cached(hub_id, name):
        return str(cache / name) if (cache / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda hub_id, name: shutil.copy(folder / name, cache)
    )
    return cache


def test_only_needed_files_are_downloaded(folder, hub_cache):
    shard(folder)
    (folder / "README.md").touch()
    needed = {path.name for path in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).touch()
    checkpoint = open_checkpoint("someone/tiny")
    assert {path.name for path in hub_cache.iterdir()} == needed
    assert [path.name for path in checkpoint.licence_files] == ["LICENSE", "README.md"]


def test_an_unsupported_model_is_refused_before_its_weights_arrive(folder, hub_cache):
    edit(folder / "config.json", model_type="mamba")
    with pytest.raises(EdgespecError, match="mamba"):
        open_checkpoint("someone/tiny")
    assert [path.name for path in hub_cache.iterdir()] == ["config.json"]


def test_without_a_network_only_a_downloaded_model_opens(hub_cache, monkeypatch):
    def offline(hub_id, timeout):
        raise ConnectionError("no route")

    with monkeypatch.context() as patch, pytest.raises(EdgespecError, match="no route"):
        patch.setattr(huggingface_hub, "model_info", offline)
        open_checkpoint("someone/tiny")
    online = open_checkpoint("someone/tiny")
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    assert open_checkpoint("someone/tiny") == online
