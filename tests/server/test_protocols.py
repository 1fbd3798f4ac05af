"""Thoughts and tools over each protocol, as the real clients see them."""

import json
import runpy
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from assistants import TAGGED, call, speak, write_assistant
from openai.types.responses import Response, ResponseStreamEvent
from tiny_models import edit_json

import edgespec

AGENTS = runpy.run_path(str(Path(__file__).parents[2] / "tools/agent_clients.py"))
HI = [{"role": "user", "content": "Hi"}]
ANY = {"type": "object"}
CLOCK, LAMP = (
    {"type": "function", "function": {"name": n, "parameters": ANY}} for n in ("clock", "lamp")
)
FULL = f"<think>Hm.</think>\nOne moment.\n{call('clock')}\n{call('clock', zone='é')}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_assistant(tmp_path_factory.mktemp("assistant"))
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / "generation_config.json", temperature=0.5, top_k=3, top_p="unusable")
    with edgespec.load(folder, threads=1) as loaded:
        yield loaded


@pytest.fixture
def client(hosted):
    return hosted.client()


@pytest.fixture
def claude(hosted):
    return anthropic.Anthropic(base_url=hosted.url, api_key="unused", max_retries=0)


def post(hosted, path, body):
    with urllib.request.urlopen(hosted.url + path, json.dumps(body).encode()) as response:
        return json.load(response)


def chat(client, **fields):
    return client.chat.completions.create(model="any", messages=HI, extra_body=fields)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", AGENTS["CLIENTS"])
def test_agent_frameworks_finish_a_task_with_two_tools(hosted, model, monkeypatch, name, stream):
    def reply(prompt):
        thought = "" if prompt.endswith("</think>") else "<think>A <tool_call> may help.</think>\n"
        first, second = call("get_temperature", city="Oslo"), call("get_time", city="Tokyo")
        if second in prompt and "9:41" in prompt:
            return thought + "It is 17."
        return thought + (second if first in prompt and "17 degrees" in prompt else first)

    speak(monkeypatch, model, reply)
    monkeypatch.setattr("agents.models.openai_provider._http_client", None)  # it is of one loop
    answer, calls = AGENTS["attempt"](hosted.url, name, stream)
    assert (answer, calls) == ("It is 17.", [("get_temperature", "Oslo"), ("get_time", "Tokyo")])


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_chat_keeps_thought_text_and_calls_apart(client, model, monkeypatch, parallel, count):
    speak(monkeypatch, model, FULL)
    asked = {"model": "any", "messages": HI, "tools": [CLOCK], "parallel_tool_calls": parallel}
    with client.chat.completions.stream(**asked) as stream:
        replies = stream.get_final_completion(), client.chat.completions.create(**asked)
    for [choice] in (reply.choices for reply in replies):
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "One moment.")
        assert [each.function.name for each in choice.message.tool_calls] == ["clock"] * count
        assert choice.finish_reason == "tool_calls"
    assert replies[1].usage.completion_tokens_details.reasoning_tokens == 3


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False, "mood": "calm"}}, "calm", "</think>"),
        ({"reasoning_effort": "none"}, "low", "</think>"),
        ({"reasoning_effort": "high"}, "high", "assistant\n"),
        ({"tools": [CLOCK], "tool_choice": "none"}, "<|im_start|>", "assistant\n"),
        (
            {
                "tools": [CLOCK, LAMP],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [LAMP]},
                },
            },
            "<tool_call>lamp</tool_call><|im_start|>",
            "assistant\n",
        ),
        (
            {
                "messages": [*HI, {"role": "assistant", "content": "Well"}],
                "continue_final_message": True,
                "add_generation_prompt": False,
            },
            "",
            "assistant\nWell",
        ),
    ],
)
def test_fields_reach_the_template(client, model, monkeypatch, fields, start, end):
    prompts = speak(monkeypatch, model, "Yes.")
    chat(client, **fields)
    assert prompts[0].startswith(start) and prompts[0].endswith(end)


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({}, {}),
        ({"top_k": -1, "temperature": 2}, {"top_k": 0, "temperature": 2}),
        ({"repeat_penalty": 1.9}, {"repetition_penalty": 1.9}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -1}, {"frequency_penalty": -1}),
        ({"logit_bias": [[50, 9], [51, False]]}, {"logit_bias": {50: 9, 51: -100}}),
        ({"grammar": "root ::= [0-9]+"}, {"grammar": "root ::= [0-9]+"}),
        ({"json_schema": {"enum": [7]}}, {"json_schema": {"enum": [7]}}),
        (
            {"response_format": {"type": "json_object", "schema": {"enum": [7]}}},
            {"json_schema": {"enum": [7]}},
        ),
    ],
    ids=str,
)
def test_fields_are_applied_over_the_models_advice(client, model, fields, keywords):
    def text(**keywords):
        return model.generate(HI, seed=1, max_tokens=30, thinking=False, **keywords).answer

    advised = {"temperature": 0.5, "top_k": 3}
    reply = chat(client, seed=1, max_tokens=30, thinking=False, **fields)
    assert reply.choices[0].message.content == text(**advised | keywords)
    assert text(**advised | keywords) != text(**advised if keywords else {"temperature": 1})


def test_a_model_like_smollm3_thinks_among_tools_only_when_asked(tmp_path, host, monkeypatch):
    folder = write_assistant(tmp_path / "model")
    template = TAGGED.replace("m.role", "m.role|replace('tool', 'user')")
    (folder / "chat_template.jinja").write_text(template)
    with edgespec.load(folder) as model:
        prompts, client = speak(monkeypatch, model, "Yes."), host(model).client()
        for fields in ({"tools": [CLOCK]}, {"tools": [CLOCK], "reasoning_effort": "low"}, {}):
            chat(client, **fields)
    assert [prompt.endswith("</think>") for prompt in prompts] == [True, False, False]


def test_minus_one_is_no_seed_and_no_limit(client, model, monkeypatch):
    drawn = {chat(client, seed=-1, max_tokens=30).choices[0].message.content for _ in range(3)}
    assert len(drawn) > 1
    speak(monkeypatch, model, "q" * 300)
    assert chat(client, max_tokens=-1).choices[0].message.content == "q" * 300


def test_a_prompt_that_is_too_long_has_its_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, messages=[{"role": "user", "content": "q" * 3000}])
    assert caught.value.code == "context_length_exceeded"


def test_n_answers_differ_and_repeat_with_their_seed(client):
    asked = {"model": "any", "messages": HI, "n": 3, "seed": 5, "max_tokens": 30}
    whole = client.chat.completions.create(**asked)
    *events, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    texts, streamed = [choice.message.content for choice in whole.choices], [""] * 3
    for [choice] in (event.choices for event in events):
        streamed[choice.index] += choice.delta.content
    assert streamed == texts and len(set(texts)) == 3
    assert last.usage.completion_tokens == whole.usage.completion_tokens > 30


def test_a_burst_queues_and_each_answer_is_as_it_is_alone(client):
    def ask(seed):
        return chat(client, seed=seed % 10, max_tokens=40).choices[0].message

    alone = list(map(ask, range(10)))
    with ThreadPoolExecutor(100) as pool:
        assert list(pool.map(ask, range(100))) == alone * 10


def test_every_event_of_a_response_is_valid(client, model, monkeypatch):
    speak(monkeypatch, model, FULL)
    asked = {
        "model": "any",
        "input": "Hi",
        "tools": [{"type": "function", "name": "clock", "parameters": ANY}],
    }
    with client.responses.with_streaming_response.create(**asked, stream=True) as raw:
        lines = [json.loads(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(lines)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = Response.model_validate(client.responses.create(**asked).to_dict())
    for response in (events[-1].response, whole):
        thought, _, _, last = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "One moment.")
        assert (last.name, json.loads(last.arguments)) == ("clock", {"zone": "é"})


def test_a_response_can_follow_another_unless_it_was_not_stored(client, model, monkeypatch):
    prompts = speak(monkeypatch, model, "Yes.")
    first = client.responses.create(model="any", input="One", instructions="Be brief.")
    client.responses.create(model="any", input="Two", previous_response_id=first.id)
    turns = [turn.partition("\n")[2] for turn in prompts[1].split("<|im_end|>")]
    assert turns == ["One", "Yes.", "Two", ""] and "Be brief." in prompts[0]
    unkept = client.responses.create(model="any", input="One", store=False, max_output_tokens=2)
    assert unkept.status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="not kept"):
        client.responses.create(model="any", input="Two", previous_response_id=unkept.id)


def test_both_new_protocols_take_a_schema(client, claude):
    class Verdict(pydantic.BaseModel):
        ripe: bool

    asked = {"model": "any", "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(client.responses.parse(**asked, text_format=Verdict).output_parsed, Verdict)
    message = claude.messages.parse(model="any", max_tokens=99, messages=HI, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)


def test_messages_have_thinking_text_and_tool_blocks(claude, model, monkeypatch):
    speak(monkeypatch, model, FULL)
    asked = {"model": "any", "messages": HI, "tools": [{"name": "clock", "input_schema": ANY}]}
    asked |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    with claude.messages.stream(**asked, max_tokens=2000) as stream:
        messages = stream.get_final_message(), claude.messages.create(**asked, max_tokens=2000)
    for message in messages:
        thought, text, _, last = message.content
        assert (thought.thinking, text.text, last.input) == ("Hm.", "One moment.", {"zone": "é"})
        assert message.stop_reason == "tool_use"
        read = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert read == claude.messages.count_tokens(**asked).input_tokens


def test_messages_stop_continue_and_think_only_when_asked(claude, model, monkeypatch):
    prompts = speak(monkeypatch, model, "One. Two.")
    asked = {"model": "any", "max_tokens": 50, "system": [{"type": "text", "text": "Be brief."}]}
    message = claude.messages.create(**asked, messages=HI, stop_sequences=["Two"])
    assert (message.content[0].text, message.stop_sequence) == ("One. ", "Two")
    assert "Be brief." in prompts[0] and prompts[0].endswith("</think>")
    claude.messages.create(**asked, messages=[*HI, {"role": "assistant", "content": "Well"}])
    assert prompts[1].endswith("Well")
    picture = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        claude.messages.create(**asked, messages=picture)


def test_anthropics_header_carries_the_key(host, model):
    url, asked = host(model, api_key="right").url, {"model": "any", "messages": HI}
    assert anthropic.Anthropic(base_url=url, api_key="right").messages.count_tokens(**asked)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=url, api_key="wrong").messages.count_tokens(**asked)
    with urllib.request.urlopen(f"{url}/health") as response:
        assert json.load(response) == {"status": "ok"}


def test_text_goes_to_tokens_and_back(hosted, model):
    tokens = post(hosted, "/tokenize", {"content": "the café" * 999})["tokens"]
    assert post(hosted, "/detokenize", {"tokens": tokens})["content"] == "the café" * 999
    assert post(hosted, "/tokenize", {"messages": HI})["tokens"] == model.tokenize(HI)
    assert post(hosted, "/tokenize", {"content": ""})["tokens"] == []
    with pytest.raises(urllib.error.HTTPError, match="400"):
        post(hosted, "/detokenize", {"tokens": [10**6]})
