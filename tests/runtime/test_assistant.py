"""Thoughts, tools, grammars and penalties, through the library."""

import json
from collections import Counter

import jsonschema
import numpy as np
import pytest
from assistants import STYLES, TAGGED, call, speak, write_assistant
from scripted import script
from tiny_models import edit_json, write_tiny_checkpoint

import edgespec
from edgespec.errors import UsageError

COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}}
COLOUR |= {"required": ["colour"], "additionalProperties": False}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
STRICT = {"type": "function", "function": PAINT["function"] | {"strict": True}}
WAIT = {"type": "function", "function": {"name": "wait"}}
ALL_STYLES = pytest.mark.parametrize("model", STYLES, indirect=True)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    folder = write_assistant(
        tmp_path_factory.mktemp("assistant"), getattr(request, "param", "tags")
    )
    with edgespec.load(folder, threads=1) as loaded:
        yield loaded


def words(model, thought, answer="", colour=None):
    """In the model's own style."""
    arguments, markers = json.dumps({"colour": colour}), model.codec.markers
    if markers.is_harmony:
        text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>"
        asked = f"commentary to=functions.paint <|constrain|>json<|message|>{arguments}"
        return text + (asked if colour else f"final<|message|>{answer}")
    asked = call("paint", colour=colour)
    asked = asked if markers.call[0] else asked.split("\n")[1]
    return f"<think>{thought}</think>\n{asked if colour else answer}"


def arguments_of(result):
    return [json.loads(each["function"]["arguments"]) for each in result.tool_calls]


@ALL_STYLES
def test_the_thought_is_apart_in_the_result_and_in_its_chunks(model, monkeypatch):
    speak(monkeypatch, model, text := words(model, "Let me see.", "Four."))
    *_, last = chunks = list(model.stream("2 + 2?"))
    assert (last.result.reasoning, last.result.answer) == ("Let me see.", "Four.")
    assert last.result.text == text
    for part in ("text", "reasoning", "answer"):
        assert "".join(getattr(chunk, part) for chunk in chunks) == getattr(last.result, part)
    assert chunks[-2].answer  # it is not held back until the end


def test_the_switch_and_the_arguments_reach_the_template(model, monkeypatch):
    prompts = speak(monkeypatch, model, "Four.")
    assert model.generate("a", thinking=False).answer == "Four."
    assert prompts[-1].endswith("<think></think>")
    result = model.generate("a", template_arguments={"opened": True, "mood": "<|im_end|>"})
    assert (result.reasoning, result.answer) == ("Four.", "")
    assert model.tokenize("a", template_arguments={"mood": "<|im_end|>"}).count(2) == 1


@pytest.mark.parametrize("model", ["harmony"], indirect=True)
def test_thinking_is_off_even_where_the_template_has_no_switch(model, monkeypatch):
    speak(monkeypatch, model, words(model, "Let me see.", "Four."))
    assert model.generate("a", thinking=False).reasoning == ""


@ALL_STYLES
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_thought_and_the_schema_binds_what_follows(model, monkeypatch, budget):
    speak(monkeypatch, model, words(model, "q" * 40))
    result = model.generate("a", thinking_budget=budget, json_schema=COLOUR)
    assert (result.reasoning, result.finish_reason) == ("q" * budget, "stop")
    jsonschema.validate(json.loads(result.answer), COLOUR)
    assert model.generate("a", thinking_budget=budget).reasoning == "q" * budget


@ALL_STYLES
def test_a_thought_is_free_under_a_schema_or_a_forced_call(model, monkeypatch):
    speak(monkeypatch, model, words(model, "Not {JSON}.", '{"colour": "green"}'))
    result = model.generate("a", json_schema=COLOUR)
    assert (result.reasoning, result.answer) == ("Not {JSON}.", '{"colour": "green"}')
    for choice in ("required", "paint"):
        result = model.generate("a", tools=[PAINT], tool_choice=choice)
        assert (result.reasoning, result.answer) == ("Not {JSON}.", "")
        jsonschema.validate(*arguments_of(result), COLOUR)


@ALL_STYLES
def test_a_strict_tool_is_held_to_its_schema(model, monkeypatch):
    speak(monkeypatch, model, words(model, "Hm.", colour="mauve"))
    loose = arguments_of(model.generate("a", tools=[WAIT, PAINT])) == [{"colour": "mauve"}]
    assert loose != model.codec.markers.writes_json
    jsonschema.validate(*arguments_of(model.generate("a", tools=[WAIT, STRICT])), COLOUR)
    speak(monkeypatch, model, words(model, "Hm.", "No need."))
    assert model.generate("a", tools=[STRICT]).answer == "No need."


@ALL_STYLES
def test_with_tools_a_schema_binds_only_the_final_text(model, monkeypatch):
    asked = {"tools": [PAINT], "json_schema": {"enum": [1, 22]}}
    speak(monkeypatch, model, words(model, "Hm.", colour="red"))
    assert arguments_of(model.generate("a", **asked)) == [{"colour": "red"}]
    speak(monkeypatch, model, words(model, "Hm.", "22 times."))
    assert model.generate("a", **asked).answer == "22"


def test_calls_get_no_made_up_arguments_where_their_schemas_can_be_enforced(model, monkeypatch):
    speak(monkeypatch, model, call("paint", colour="red", coats=2))
    for extra, coats in (({}, {}), ({"uniqueItems": True}, {"coats": 2})):
        parameters = {"properties": {"colour": {"type": ["string", "array"], **extra}}}
        result = model.generate(
            "a", tools=[{"function": {"name": "paint", "parameters": parameters}}]
        )
        assert arguments_of(result)[0].keys() == {"colour", *coats}


def test_with_tools_an_answer_does_not_end_inside_its_thought(model, monkeypatch):
    speak(monkeypatch, model, "<think>It is red.")
    assert model.generate("a", tools=[WAIT]).text == "<think>It is red.</think>"
    assert model.generate("a").text == "<think>It is red."


def test_an_earlier_call_is_in_the_prompt_as_the_model_wrote_it(model, monkeypatch):
    prompts = speak(
        monkeypatch,
        model,
        text := f"Sure.\n{call('paint', colour='red')}",
    )
    messages = [{"role": "user", "content": "Paint it."}]
    first = model.generate(messages, tools=[PAINT])
    messages += [{"role": "assistant", "content": first.answer, "tool_calls": first.tool_calls}]
    second = model.generate([*messages, {"role": "tool", "content": "done"}], tools=[PAINT])
    assert prompts[1].startswith(prompts[0] + text)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + len(first.tokens) - 1

    first.tool_calls[0]["function"]["arguments"] = '{"colour": "r'
    assert model.generate([*messages, {"role": "tool", "content": "?"}], tools=[PAINT]).tool_calls


@pytest.mark.parametrize("result", ["17", "<tool_response>\n17\n</tool_response>"])
def test_a_result_is_marked_once_where_it_would_pass_for_the_users_words(tmp_path, model, result):
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": result}]
    assert model.detokenize(model.tokenize(messages)).count("<tool_response>") == (result != "17")
    folder = write_assistant(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        TAGGED.replace("m.role", "m.role|replace('tool', 'user')")
    )
    with edgespec.load(folder) as hiding:
        assert "user\n<tool_response>\n17\n</tool_response>a" in hiding.detokenize(
            hiding.tokenize(messages)
        )


def test_such_a_model_thinks_about_a_result_only_when_told_to(tmp_path):
    folder = write_assistant(tmp_path / "model")
    template = TAGGED.replace("m.role", "m.role|replace('tool', 'user')")
    (folder / "chat_template.jinja").write_text(template)
    called = {"role": "assistant", "tool_calls": [WAIT]}
    messages = [{"role": "user", "content": "a"}, called, {"role": "tool", "content": "b"}]
    with edgespec.load(folder) as model:
        texts = [model.tokenize(messages, tools=[WAIT], thinking=t) for t in (None, True, False)]
        assert [model.detokenize(text).count("</think>") for text in texts] == [2, 1, 1]
        assert model.detokenize(texts[0]).endswith("assistant\n<think>\n\n</think>\n")


def test_a_forced_call_needs_no_tools_in_the_template(tiny):
    result = tiny.generate("a", tools=[PAINT], tool_choice="required")
    jsonschema.validate(*arguments_of(result), COLOUR)


def test_a_message_can_be_continued(model, monkeypatch):
    prompts, question = (
        speak(monkeypatch, model, " on</think>No."),
        {"role": "user", "content": "a"},
    )
    begun = [question, {"role": "assistant", "content": "<think>Go"}]
    result = model.generate(begun, continue_final_message=True)
    assert prompts[-1].endswith("assistant\n<think>Go")
    assert (result.reasoning, result.answer) == ("on", "No.")


@pytest.mark.parametrize("kind", ["list", "file"])
def test_a_template_for_tools_is_used_when_there_are_tools(tmp_path, kind):
    folder = write_tiny_checkpoint(tmp_path / "model")
    default = "\n  {% macro m() %}D{% endmacro %}{{ m() }}{{ messages[0].content }}\n  "
    if kind == "file":
        (folder / "chat_template.jinja").write_text(default)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TAGGED + "\n")
    else:
        named = [{"name": "default", "template": default}, {"name": "tool_use", "template": TAGGED}]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    with edgespec.load(folder) as model:
        assert model.detokenize(model.tokenize("a")) == "\nDa\n  "
        assert model.detokenize(model.tokenize("a", tools=[WAIT])).startswith("<tool_call>wait")


@pytest.mark.parametrize(
    "grammar",
    [
        '\ufeff# a list\r\nroot ::= item ("," item){2}\r\n\r\nitem ::= [0-9] | "x"\r\n',
        'start: ITEM "," ITEM "," ITEM\nITEM: /[0-9x]/',
    ],
    ids=["GBNF", "Lark"],
)
def test_a_grammar_binds_the_answer(tiny, grammar):
    for seed in range(4):
        items = tiny.generate("a", grammar=grammar, temperature=1, seed=seed).text.split(",")
        assert len(items) == 3 and set(items) <= set("0123456789x")


@pytest.mark.parametrize(
    "grammar",
    [
        "start: A0\n" + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(998)) + 'A998: "b"',
        "start: a0\n" + "".join(f'a{i}: "a" a{i + 1}\n' for i in range(998)) + 'a998: "b"',
        "start: " + "(" * 1000 + '"a"' + ")" * 1000,
        "start: /" + "(" * 1000 + "a" + ")" * 1000 + "/",
        "root ::= " + "(" * 1000 + '"a"' + ")" * 1000,
        'start: "a"' + "?" * 50000,
        "start: A\nA: " + "~" * 50000 + '"a"',
        "start: " + "[" * 50000 + '"a"' + "]" * 50000,
    ],
    ids=range(8),
)
def test_the_deepest_grammars_run_or_are_refused(tiny, grammar):
    try:
        assert tiny.generate("a", grammar=grammar, max_tokens=2).tokens
    except UsageError as error:
        assert "grammar" in str(error)


def test_penalties_and_biases_are_openais(tiny):
    prompt, asked = tiny.tokenize("a"), {"presence_penalty": 0.7, "frequency_penalty": -0.4}
    banned = tiny.generate("a", max_tokens=1).tokens[0]
    tokens = tiny.generate("a", max_tokens=60, logit_bias={banned: -100, "9": 2.5}, **asked).tokens
    logits = tiny.logits(prompt + tokens)[len(prompt) - 1 :]
    logits[:, banned], logits[:, 9] = -np.inf, logits[:, 9] + 2.5
    for position, token in enumerate(tokens):
        for seen, count in Counter(tokens[:position]).items():
            logits[position, seen] -= 0.7 - 0.4 * count
        assert token == logits[position].argmax()
    assert len(set(tokens)) < len(tokens)


@pytest.mark.parametrize("model", ["tags", "pieces"], indirect=True)
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "asked",
    [
        {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {40: 3, 2: -100}},
        {"thinking_budget": 9, "tools": [PAINT], "tool_choice": "required"},
        {"thinking_budget": 9, "tools": [STRICT], "grammar": "root ::= [a-z]{20}"},
    ],
    ids=["penalties", "call", "grammar"],
)
def test_speculation_changes_none_of_it(model, asked, temperature):
    asked = asked | {"template_arguments": {"opened": True}, "max_tokens": 90}
    asked |= {"temperature": temperature, "seed": 1}
    plain = model.generate("a", speculate="off", **asked)
    model.reset()
    script(model, model.tokenize("a", **asked), plain.tokens, 0.7)
    drafted = model.generate("a", speculate="suffix", **asked)
    assert (drafted.tokens, drafted.answer) == (plain.tokens, plain.answer)
    assert 0 < drafted.stats.accepted < drafted.stats.drafted


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"thinking": "yes"}, "thinking"),
        ({"thinking": False, "raw": True}, "chat template"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"template_arguments": {"messages": []}}, "cannot set messages"),
        ({"template_arguments": {"a": len}}, "JSON values"),
        ({"continue_final_message": True}, "assistant"),
        ({"logit_bias": {"cat": 1}}, "token ids"),
        ({"logit_bias": {9999: 1}}, "logit_bias"),
        ({"logit_bias": {9: float("nan")}}, "logit_bias"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"grammar": "root ::= ("}, "neither GBNF nor Lark"),
        ({"grammar": "start: missing"}, "grammar is invalid"),
        ({"grammar": 'start: %json {"type": "integer"}'}, "use json_schema"),
        ({"grammar": 'root ::= "a"\n' * 1001}, "the most is 1,000"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "not both"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tools": [WAIT], "tool_choice": "paint"}, "no such tool"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_settings_are_named(model, asked, cause):
    with pytest.raises(UsageError, match=cause):
        model.generate("a", **asked)


@pytest.mark.parametrize("model", ["gemma"], indirect=True)
def test_a_call_that_ends_the_thought_is_a_call(model, monkeypatch):
    speak(monkeypatch, model, "<|channel>thought\nHm.<|tool_call>call:paint{colour:1}<tool_call|>")
    result = model.generate("a", tools=[PAINT])
    assert (result.reasoning, result.answer, arguments_of(result)) == ("Hm.", "", [{"colour": 1}])
    jsonschema.validate(*arguments_of(model.generate("a", tools=[STRICT])), COLOUR)


@pytest.mark.parametrize("model", ["harmony"], indirect=True)
def test_a_strict_call_may_name_its_recipient_before_its_channel(model, monkeypatch):
    text = ' to=functions.paint<|channel|>commentary json<|message|>{"colour": "red"}'
    speak(monkeypatch, model, text)
    assert model.generate("a", tools=[STRICT]).text == text
