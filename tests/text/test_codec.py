from pathlib import Path

import pytest
from tiny_tokenizers import BEGIN, END, write_byte_level

from edgespec.errors import UsageError
from edgespec.text.codec import TextCodec
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

SOURCE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture
def make_codec(tmp_path):
    def make(source=SOURCE, **overrides):
        template = None if source is None else ChatTemplate(source, {"bos_token": "<s>"})
        return TextCodec(load_tokenizer(write_byte_level(tmp_path, **overrides)), template, [END])

    return make


@pytest.mark.parametrize(("prompt", "raw"), [("xx", False), ("xx", True), ("<s>xx", True)])
def test_the_begin_token_appears_once(make_codec, prompt, raw):
    tokens = make_codec().encode_prompt(prompt, raw=raw)
    assert tokens[0] == BEGIN
    assert tokens.count(BEGIN) == 1


def test_a_repeated_first_token_is_not_taken_for_a_begin_token(make_codec):
    assert len(make_codec(post_processor=None).encode_prompt("xx", raw=True)) == 2


def test_strings_and_parts_become_messages(make_codec):
    codec = make_codec()
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    tokens = codec.encode_prompt([{"role": "user", "content": parts}])
    assert tokens == codec.encode_prompt("a\nb")
    assert codec.tokenizer.decode(tokens) == "[user]a\nb"


def test_tools_are_never_silently_dropped(make_codec):
    with pytest.raises(UsageError, match="does not support tools"):
        make_codec().encode_prompt("hi", tools=TOOLS)
    codec = make_codec(
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}"
    )
    assert codec.tokenizer.decode(codec.encode_prompt("hi", tools=TOOLS)) == "addhi"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "no messages"),
        (None, "list of dictionaries"),
        (["hi"], "list of dictionaries"),
        ({"role": "user", "content": "hi"}, "list of dictionaries"),
        ([{"content": "hi"}], 'message 1 needs a "role"'),
        ([{"role": "user", "content": "a"}, {"role": "user"}], 'message 2 needs a "content"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{"role": "user", "content": "a", "file": Path()}], "only JSON values"),
        ("\ud800", "surrogate"),
    ],
)
def test_bad_prompts_are_refused(make_codec, prompt, cause):
    with pytest.raises(UsageError, match=cause):
        make_codec().encode_prompt(prompt)


def test_a_model_without_a_template_asks_for_raw(make_codec):
    with pytest.raises(UsageError, match="raw=True"):
        make_codec(None).encode_prompt("hi")


def test_an_empty_prompt_is_refused(make_codec):
    with pytest.raises(UsageError, match="empty"):
        make_codec(post_processor=None).encode_prompt("", raw=True)


@pytest.mark.real_model
def test_prompt_tokens_equal_those_of_transformers():
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    from edgespec.prompts import builtin_prompts

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = AutoTokenizer.from_pretrained(name)
    codec = TextCodec(
        load_tokenizer(hf_hub_download(name, "tokenizer.json")),
        ChatTemplate(reference.chat_template, reference.special_tokens_map),
        [reference.eos_token_id],
    )
    dialogue = [
        {"role": role, "content": " Grüße, 日本 🙂 12345\r\n"}
        for role in ("system", "user", "assistant", "user")
    ]
    for messages in [dialogue, *(list(p.messages) for p in builtin_prompts("benchmark"))]:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert codec.encode_prompt(messages) == expected
        assert codec.tokenizer.decode(expected) == reference.decode(expected, True)
