"""Nothing of a conversation is lost or misplaced in a template that expects one shape of it."""

import json

import pytest
from tiny_models import edit_json
from tiny_tokenizers import END, write_byte_level

from edgespec.text.codec import TextCodec
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

NAMES = "{% for t in tools or [] %}{{ t.function.name + t.function.description }};{% endfor %}"
HARMONY = NAMES + (
    "{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('both') if m.content and m.thinking }}"
    "({{ m.content or m.thinking }}){{ m.tool_calls[0].function.name }}"
    "{% else %}{{ '=' if m.role == 'tool' }}{{ m.content }}{% endif %};{% endfor %}"
)
GEMMA = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "{% if m.tool_calls %}{{ m.reasoning_content }}<channel|>{{ m.tool_calls[0].function.name }}"
    "{{ loop.nextitem.content }}{% endif %}{{ m.content if m.role != 'tool' }};{% endfor %}"
)
PLAIN = "{% for m in messages %}{{ m.content }};{% endfor %}"
ASKED = {"role": "user", "content": "Q"}


def calling(*names, **more):
    calls = [{"id": name, "function": {"name": name}} for name in names]
    return {"role": "assistant", "tool_calls": calls, **more}


def result(content, id=None):
    return {"role": "tool", "content": content, "tool_call_id": id}


@pytest.fixture
def shown(tmp_path):
    def render(template, markers, messages, tools=None):
        saved = json.loads((path := write_byte_level(tmp_path)).read_text())
        added, first = saved["added_tokens"], len(saved["model"]["vocab"])
        added += [added[0] | {"id": id, "content": text} for id, text in enumerate(markers, first)]
        edit_json(path, added_tokens=added)
        codec = TextCodec(load_tokenizer(path), ChatTemplate(template, {}), [END])
        tokens = codec.encode_prompt(messages, tools=tools)
        return b"".join(map(codec.tokenizer.token_bytes, tokens)).decode()

    return render


@pytest.mark.parametrize(
    "results", [[result("2", "g"), result("1", "f")], [result("1"), result("2")]]
)
def test_harmony_gets_one_call_a_message_with_its_result(shown, results):
    messages = [ASKED, calling("f", "g", content="Wait.", reasoning_content="Hm."), *results]
    text = shown(HARMONY, ["<|channel|>", "<|message|>"], messages, [{"name": "f"}])
    assert text == "f;Q;(Hm.\n\nWait.)f;=1;()g;=2;"


def test_text_before_an_open_call_joins_gemmas_thought(shown):
    turn = [ASKED, calling("f", content="Wait."), result("1")]
    text = shown(GEMMA, [], turn * 2, [{"name": "f"}])
    assert text == "f;Q;<channel|>f1Wait.;;Q;Wait.<channel|>f1;;"
    thoughtless = GEMMA.replace("{{ m.reasoning_content }}", "")
    assert shown(thoughtless, [], turn) == "Q;<channel|>f1Wait.;;"


def test_an_earlier_thought_reaches_only_a_template_that_has_a_place_for_it(shown):
    messages = [ASKED, {"role": "assistant", "content": "A", "reasoning_content": "Hm."}, ASKED]
    tags = ["[THINK]", "[/THINK]"]
    assert shown(PLAIN + "{# [THINK][/THINK] #}", tags, messages) == "Q;[THINK]Hm.[/THINK]A;Q;"
    assert shown(PLAIN, tags, messages) == "Q;A;Q;"
    messages[1] |= calling("f")
    assert shown("{{ messages[1].thinking }}" + PLAIN, [], messages).startswith("Hm.Q;A")
