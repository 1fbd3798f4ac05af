"""The stages in the JSON file are those that tokenizers 1.0.1 loaded, and what it then saved."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest
from tiny_models import edit_json, write_tiny_checkpoint
from tiny_tokenizers import write_byte_level, write_sentencepiece

from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import read_header
from edgespec.text.description import join_merges
from edgespec.text.tokenizer import load_tokenizer

CASES = json.loads(Path(__file__).with_name("saved_by_tokenizers_1.json").read_text("utf-8"))


def both_layouts(name, folder):
    case = CASES[name]
    first = (write_byte_level if case["byte_level"] else write_sentencepiece)(folder)
    edit_json(first, **case["loaded"])
    second = shutil.copy(first, folder / "second.json")
    old = json.loads(first.read_text())
    model = old["model"] | {"byte_level": case["byte_level"]}
    added = [token | {"control": False} for token in old["added_tokens"]]
    edit_json(second, **case["saved"], model=model, added_tokens=added)
    return first, second


@pytest.mark.parametrize("reader", ["package", "fallback"])
@pytest.mark.parametrize("name", CASES)
def test_both_layouts_give_the_same_ids_and_text(name, reader, tmp_path, monkeypatch):
    first, second = both_layouts(name, tmp_path)
    expected, chance = load_tokenizer(first), random.Random(0)
    if reader == "fallback":
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    found = load_tokenizer(second)
    for _ in range(100):
        text = "".join(chance.choices(["a", "b", "ab", " ", "\n", "é", "12", "</s>"], k=6))
        ids = expected.encode(text, True)
        assert found.encode(text, True) == ids
        assert found.decode(ids) == expected.decode(ids)


def test_the_second_layout_is_written_to_gguf(tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model")
    shutil.copy(both_layouts("llama3", tmp_path)[1], folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    write_gguf(open_checkpoint(str(folder)), tmp_path / "model.gguf")
    assert read_header(tmp_path / "model.gguf").metadata["tokenizer.ggml.pre"] == "smaug-bpe"


def test_a_prefix_on_which_the_library_would_abort_is_refused(tmp_path):
    path = write_byte_level(tmp_path)
    edit_json(
        path, model=json.loads(path.read_text())["model"] | {"continuing_subword_prefix": "x"}
    )
    with pytest.raises(EdgespecError, match="continuing_subword_prefix"):
        load_tokenizer(path)


@pytest.mark.parametrize(
    ("pair", "joins"), [("ab", True), (" b", False), (["#version", "b"], False)]
)
def test_merges_are_joined_only_if_they_read_back(pair, joins):
    description = {"model": {"merges": [list(pair)]}}
    join_merges(description)
    assert description["model"]["merges"] == [" ".join(pair) if joins else list(pair)]


@pytest.mark.parametrize("normalizer", [None, {"type": "Lowercase"}], ids=["ours", "the library's"])
def test_a_large_vocabulary_is_read_leanly_where_it_can_be(tmp_path, monkeypatch, normalizer):
    small = load_tokenizer(path := write_byte_level(tmp_path, normalizer=normalizer))
    monkeypatch.setattr("edgespec.text.tokenizer.LARGE_VOCABULARY", 250)
    large = load_tokenizer(path)
    assert (type(large) is type(small)) == bool(normalizer)
    assert large.encode("A ab</s>", True) == small.encode("A ab</s>", True)
