"""Checkpoints as people really save them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import (
    CHAT_TEMPLATE,
    VOCABULARY,
    edit_json,
    edit_weights,
    quick_recipe,
    write_bundle,
    write_tiny_checkpoint,
)
from tiny_tokenizers import BEGIN, END, write_byte_level

import edgespec
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.pipeline import export_bundle
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import read_header

MARKED = {"<|turn|>": VOCABULARY, "<|over|>": VOCABULARY + 1}
OWN_TEMPLATE = CHAT_TEMPLATE.replace("<|im_start|>", "<|turn|>").replace("<|im_end|>", "<|over|>")
CHAT = [{"role": "user", "content": "Is it a newword?"}]


@pytest.fixture
def folder(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", vocab_size=VOCABULARY + 4)


def loaded(folder):
    return edgespec.load(write_bundle(folder, folder.parent / "bundle").folder)


def add_markers(folder, special=True):
    decoder = {str(id): {"content": text, "special": special} for text, id in MARKED.items()}
    edit_json(
        folder / "tokenizer_config.json", added_tokens_decoder=decoder, chat_template=OWN_TEMPLATE
    )


@pytest.mark.parametrize("special", [True, False])
def test_tokens_that_only_the_configuration_lists_get_transformers_ids(folder, special):
    import transformers

    add_markers(folder, special)
    edit_json(
        folder / "tokenizer_config.json",
        pad_token="<pad>",
        tokenizer_class="PreTrainedTokenizerFast",
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    with loaded(folder) as model:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert model.codec.encode_prompt(CHAT) == expected and expected[0] == MARKED["<|turn|>"]
        assert model.codec.encode_prompt("a<pad>", raw=True) == theirs.encode("a<pad>")


@pytest.mark.parametrize("special", [True, False])
def test_the_token_that_closes_a_turn_ends_the_answer(folder, special):
    def says_it_at_once(weights):
        with loaded(folder) as model:
            (first,) = model.generate(CHAT, max_tokens=1).tokens
        weights["lm_head.weight"][MARKED["<|over|>"]] = 2 * weights["lm_head.weight"][first]

    add_markers(folder, special)
    edit_weights(folder, says_it_at_once)
    with loaded(folder) as model:
        result = model.generate(CHAT, max_tokens=9)
    assert (result.tokens, result.text, result.finish_reason) == ([MARKED["<|over|>"]], "", "stop")


def beside(*names):
    return lambda folder: [(folder / name).write_text("{}") for name in names]


def alone(*names):
    return lambda folder: [shutil.rmtree(folder), folder.mkdir(), beside(*names)(folder)]


def newer_shards(shard):
    def save(folder):
        shutil.copy(folder / "model.safetensors", folder / shard)
        index = {"weight_map": dict.fromkeys(load_file(folder / shard), shard)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    return save


def with_tensor(name, value=None):
    values = np.zeros(4, np.float32) if value is None else value
    return lambda folder: edit_weights(folder, lambda weights: weights.update({name: values}))


def slow_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    beside("vocab.json", "merges.txt")(folder)


def lfs_pointer(name):
    return lambda folder: (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")


def too_few_rows(folder):
    write_tiny_checkpoint(folder)
    add_markers(folder)


HUGE = np.full(64, 1e20, np.float32)
LARGE = np.full(64, 6e4, np.float32)


def overflowing(folder):
    def change(weights):
        weights["model.layers.0.post_attention_layernorm.weight"] = LARGE
        for part in ("gate", "up", "down"):
            weights[f"model.layers.0.mlp.{part}_proj.weight"] *= 1e5

    edit_weights(folder, change)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (beside("adapter_config.json", "adapter_model.safetensors"), "PEFT adapter"),
        (alone("adapter_config.json", "adapter_model.safetensors"), "PEFT adapter"),
        (with_tensor("model.layers.0.self_attn.q_proj.lora_A.default.weight"), "PEFT adapter"),
        (
            newer_shards("model-00001-of-00001.safetensors"),
            "model.safetensors and.*model-00001.*index",
        ),
        (newer_shards("weights.safetensors"), "model.safetensors and.*weights.safetensors"),
        (slow_tokenizer, "vocab.json.*save_pretrained"),
        (too_few_rows, r"<\|turn\|>.*320 rows"),
        (beside("quantize_config.json"), "quantize_config.json.*GPTQ"),
        (with_tensor("model.layers.0.mlp.up_proj.qweight"), "already quantised"),
        (lfs_pointer("tokenizer.json"), "tokenizer.json is a Git LFS pointer"),
        (lfs_pointer("config.json"), "config.json is a Git LFS pointer"),
        (with_tensor("model.norm.weight", HUGE), r"norm holds a weight of 1e\+20"),
        (with_tensor("model.layers.1.input_layernorm.weight", HUGE), "layers.1.attention_norm"),
        (overflowing, "overflow|not finite"),
    ],
)
def test_what_would_go_wrong_is_refused_with_its_cause(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(EdgespecError, match=cause):
        export_bundle(quick_recipe(folder), folder.parent / "out")
    assert not (folder.parent / "out").exists()


def test_leftovers_that_change_nothing_are_passed_over(folder):
    newer_shards("model-00001-of-00001.safetensors")(folder)
    (folder / "model-00001-of-00001.safetensors").unlink()
    beside("adapter_config.json")(folder)
    assert open_checkpoint(str(folder)).tensor_names


def test_a_pad_token_with_no_row_is_named_only_when_a_prompt_holds_it(tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    with loaded(folder) as model:
        assert model.generate("What is <pad>?", max_tokens=1).tokens
        with pytest.raises(EdgespecError, match=r"'<pad>'.*no row"):
            model.generate("<pad>", raw=True)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "base_model.model.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_names_behind_a_wrapper_are_read(folder, rename):
    weights = load_file(folder / "model.safetensors")
    save_file({rename(name): x for name, x in weights.items()}, folder / "model.safetensors")
    checkpoint = open_checkpoint(str(folder))
    assert np.array_equal(checkpoint.read("head"), weights["lm_head.weight"])
    assert np.array_equal(
        checkpoint.read("layers.1.up"), weights["model.layers.1.mlp.up_proj.weight"]
    )


@pytest.fixture
def framed(folder):
    """Its tokenizer begins every text with <s>."""
    shutil.copy(write_byte_level(folder.parent), folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


def test_a_raw_prompt_stays_open(framed):
    frame = json.loads((framed / "tokenizer.json").read_text())["post_processor"]
    frame["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    frame["special_tokens"]["</s>"] = {"id": "</s>", "ids": [END], "tokens": ["</s>"]}
    edit_json(framed / "tokenizer.json", post_processor=frame)
    with loaded(framed) as model:
        tokens = model.codec.encode_prompt("ab", raw=True)
        assert tokens[0] == BEGIN and END not in tokens
        assert model.codec.encode_prompt("ab</s>", raw=True) == [*tokens, END]


def test_padding_and_truncation_have_no_effect(framed):
    padding = {"strategy": {"Fixed": 16}, "direction": "Left", "pad_to_multiple_of": None}
    padding |= {"pad_id": END, "pad_type_id": 0, "pad_token": "</s>"}
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(framed / "tokenizer.json", padding=padding, truncation=truncation)
    write_gguf(open_checkpoint(str(framed)), framed / "model.gguf")
    assert read_header(framed / "model.gguf").metadata["tokenizer.ggml.add_bos_token"] is True
    with loaded(framed) as model:
        assert len(model.codec.encode_prompt("c" * 9, raw=True)) == 10


def test_naming_a_token_does_not_hide_it_from_answers(folder):
    decoder = {str(VOCABULARY): {"content": "<think>", "special": False}}
    named = {"additional_special_tokens": ["<think>"], "pad_token": "!"}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder, **named)
    with loaded(folder) as model:
        tokens = model.codec.encode_prompt("<think>a!", raw=True)
        assert tokens[0] == VOCABULARY and model.codec.tokenizer.decode(tokens) == "<think>a!"
