"""The API as the official client sees it."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Say the word."}]
ASK = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 24}
LAMP = {
    "type": "function",
    "function": {
        "name": "switch_lamp",
        "parameters": {
            "type": "object",
            "properties": {"state": {"$ref": "#/$defs/state"}},
            "required": ["state"],
            "additionalProperties": False,
            "$defs": {"state": {"enum": ["on", "off"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "read_clock"}}


@pytest.fixture
def client(hosted):
    with hosted.client() as opened:
        yield opened


def test_the_model_is_listed(client, model):
    assert [card.id for card in client.models.list()] == [model.name]
    assert client.models.retrieve(model.name).id == model.name
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 5, "top_p": 0.8}]
)
def test_whole_and_streamed_answers_equal_the_librarys(client, model, sampling):
    expected = model.generate(MESSAGES, max_tokens=24, **sampling)
    whole = client.chat.completions.create(**ASK | sampling)
    *events, last = client.chat.completions.create(
        **ASK | sampling, stream=True, stream_options={"include_usage": True}
    )
    assert whole.choices[0].message.content == expected.text
    assert "".join(event.choices[0].delta.content for event in events) == expected.text
    assert [event.choices[0].delta.role for event in events[:2]] == ["assistant", None]
    assert whole.choices[0].finish_reason == events[-1].choices[0].finish_reason == "length"
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected.stats.prompt_tokens, 24)
        assert usage.total_tokens == usage.prompt_tokens + 24


def test_newer_spellings_work(client, model):
    parts = [{"type": "text", "text": "Be brief."}]
    reply = client.chat.completions.create(
        **ASK | {"messages": [{"role": "developer", "content": parts}, *MESSAGES]},
        max_completion_tokens=5,
    )
    expected = model.generate([{"role": "system", "content": "Be brief."}, *MESSAGES], max_tokens=5)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.stats.prompt_tokens


def test_nulls_and_unknown_fields_are_ignored(client):
    nulls = dict.fromkeys(["top_p", "speculate", "stop", "stream", "stream_options", "tools"])
    reply = client.chat.completions.create(**ASK, extra_body=nulls | {"colour": [1]})
    assert reply.choices == client.chat.completions.create(**ASK).choices


def test_without_a_limit_the_answer_may_fill_the_context(client, model):
    reply = client.chat.completions.create(**ASK | {"max_tokens": None})
    assert reply.choices[0].finish_reason == "length"
    assert abs(reply.usage.total_tokens - model.context) <= 1


def test_a_stop_string_ends_the_answer(client, model):
    text = model.generate(MESSAGES, max_tokens=24).text
    stop = text[10:13]
    [choice] = client.chat.completions.create(**ASK, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_completions_take_text_or_token_ids(client, model):
    expected = model.generate("the cat", raw=True, max_tokens=16).text
    ids = model.codec.encode_prompt("the cat", raw=True)
    for prompt in ("the cat", ["the cat"], ids, [ids]):
        reply = client.completions.create(model="any", prompt=prompt, temperature=0)
        assert reply.choices[0].text == expected
    events = client.completions.create(model="any", prompt="the cat", temperature=0, stream=True)
    assert "".join(event.choices[0].text for event in events) == expected


def test_log_probabilities_are_the_models(client, model):
    prompt = model.codec.encode_prompt(MESSAGES)
    logits = model.logits(prompt)[-1].astype(np.float64)
    best = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:3]
    ask = ASK | {"logprobs": True, "top_logprobs": 3}
    [choice] = client.chat.completions.create(**ask).choices
    scores = choice.logprobs.content
    assert [top.logprob for top in scores[0].top_logprobs] == pytest.approx(best, abs=1e-3)
    spelt = b"".join(bytes(score.bytes) for score in scores)
    assert spelt.decode(errors="replace") == choice.message.content
    events = client.chat.completions.create(**ask, stream=True)
    streamed = [s for e in events if e.choices[0].logprobs for s in e.choices[0].logprobs.content]
    assert [s.bytes for s in streamed] == [s.bytes for s in scores]

    legacy = client.completions.create(model="any", prompt=prompt, temperature=0, logprobs=3)
    logprobs = legacy.choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx([s.logprob for s in scores[:16]], abs=1e-3)
    assert sorted(logprobs.top_logprobs[0].values())[::-1] == pytest.approx(best, abs=1e-3)


def test_a_response_format_is_followed(client):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]
        ripe: bool

    for seed in range(5):
        reply = client.chat.completions.parse(
            model="any", messages=MESSAGES, response_format=Verdict, seed=seed, logprobs=True
        )
        [choice] = reply.choices
        assert isinstance(choice.message.parsed, Verdict)
        assert "".join(score.token for score in choice.logprobs.content) == choice.message.content
    reply = client.chat.completions.create(**ASK, response_format={"type": "json_object"})
    assert reply.choices[0].message.content.startswith("{")


def test_a_required_tool_is_called_and_its_result_goes_back(client):
    ask = ASK | {"tools": [CLOCK, LAMP], "max_tokens": 100}
    named = {"type": "function", "function": {"name": "switch_lamp"}}
    [choice] = client.chat.completions.create(**ask, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "switch_lamp"
    assert json.loads(call.function.arguments) in ({"state": "on"}, {"state": "off"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    ask["messages"] = [*MESSAGES, choice.message, result]
    [choice] = client.chat.completions.create(**ask, tool_choice="required").choices
    assert choice.message.tool_calls[0].function.name in ("switch_lamp", "read_clock")


def test_spans_mark_the_drafted_text(client, model):
    options = {"include_guesses": True}
    events = list(
        client.chat.completions.create(
            **ASK | {"max_tokens": 200}, stream=True, stream_options=options
        )
    )
    for event in events:
        [choice] = event.choices
        assert "".join(span["text"] for span in choice.spans) == choice.delta.content
    assert events[-1].stats["tokens_per_second"] > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, r"messages\[0]"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "q" * 600}]}, "512"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "0.5"}, "top_p"),
        ({"top_p": True}, "top_p"),
        ({"top_p": 10**400}, "top_p"),
        ({"speculate": ["off"]}, "speculate"),
        ({"stream_options": {"include_usage": 1}}, "include_usage"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": "a" * 1001}, "stop"),
        ({"n": 17}, "n is not valid"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"stop": [1]}, "stop"),
        ({"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
        ({"speculate": "wildly"}, "wildly"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"tools": [{"type": "function"}]}, "a tool must be"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(client, change, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**ASK, stream=stream, extra_body=change)


@pytest.mark.parametrize("prompt", [["a", "b"], [], [10**9], [-1], None])
def test_a_bad_completion_prompt_is_a_400(client, prompt):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="any", prompt=prompt)
