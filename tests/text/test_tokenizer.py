import random
import sys

import pytest
from tiny_tokenizers import BEGIN, END, TOOL, write_byte_level, write_sentencepiece

from edgespec.errors import EdgespecError, UsageError
from edgespec.text.tokenizer import load_tokenizer


@pytest.fixture(autouse=True, params=["tokenizers", "fallback"])
def reader(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setitem(sys.modules, "tokenizers", None)


@pytest.fixture(params=[write_byte_level, write_sentencepiece])
def tokenizer(request, tmp_path):
    return load_tokenizer(request.param(tmp_path))


def test_text_survives_a_round_trip(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab c\n\0\xad\x7fé日🙂", k=rng.randrange(12)))
        assert tokenizer.decode(tokenizer.encode(text, True)) == text


def test_control_tokens_are_dropped_but_tool_tags_stay(tokenizer):
    assert tokenizer.special_ids == {BEGIN, END}
    assert tokenizer.decode([BEGIN, TOOL, END]) == "<tool_call>"
    assert tokenizer.token_bytes(END) == b"</s>"


def test_token_bytes_keep_the_leading_space(tokenizer):
    assert tokenizer.token_bytes(tokenizer.encode("c ab", False)[-1]) == b" ab"


def test_ids_of_a_padded_head_spell_nothing(tokenizer):
    assert tokenizer.token_bytes(tokenizer.size - 1)
    assert tokenizer.decode([tokenizer.size, *tokenizer.encode("ab", False), 10**6]) == "ab"


def test_stored_truncation_and_padding_do_not_apply(tmp_path):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": END,
        "pad_type_id": 0,
        "pad_token": "</s>",
    }
    tokenizer = load_tokenizer(write_byte_level(tmp_path, truncation=truncation, padding=padding))
    assert len(tokenizer.encode("x" * 20, False)) == 20


def test_a_lone_surrogate_is_named(tokenizer):
    with pytest.raises(UsageError, match=r"U\+DCE9"):
        tokenizer.encode("caf\udce9", False)


@pytest.mark.parametrize("content", [None, b"", b"{}", b'{"model": {"type": "BPE", "vo', b"\xff"])
def test_a_bad_file_is_named(tmp_path, content):
    path = tmp_path / "broken.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(EdgespecError, match=r"broken\.json"):
        load_tokenizer(path)
