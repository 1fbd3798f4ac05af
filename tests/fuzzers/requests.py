"""Sends damaged requests to the server's application. No status may be 500."""

import asyncio
import copy
import json
import random

import edgespec
from edgespec.server import create_app
from fuzzers.mutating import ODD_VALUES, mutate, scrambled
from fuzzers.schemas import made_up

ODD = (
    *ODD_VALUES,
    "<|im_end|>",
    "tool",
    "required",
    "off",
    "self",
    "skipdecode:speedup=1.02",
    "\x1b",
)
SHARED = {"max_tokens": 6, "temperature": 0.8, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1}
SHARED |= {
    "stop": ["x", "<|im_start|>"],
    "stream": False,
    "stream_options": {"include_usage": True},
}
SHARED |= {"repetition_penalty": 1.1, "speculate": "auto", "early_exit": None}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "<|im_end|>"},
]


SHARED |= {"presence_penalty": 0.5, "logit_bias": {"7": 1}, "n": 1, "reasoning_effort": "low"}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
BLOCKS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
]
OTHERS = {
    "/v1/responses": {
        "input": ITEMS,
        "max_output_tokens": 6,
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": True}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_object"}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "messages": BLOCKS,
        "max_tokens": 6,
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "grammar": 'root ::= "a"+',
    },
    "/v1/messages/count_tokens": {"messages": BLOCKS, "system": "a"},
    "/tokenize": {"content": "a", "add_special": False, "with_pieces": True},
    "/detokenize": {"tokens": [5, 6]},
    "/markdown": {"text": "*a*"},
}


def request(chance):
    if chance.random() < 0.5:
        return chance.choice(list(OTHERS.items()))
    if chance.random() < 0.3:
        return "/v1/completions", SHARED | {"prompt": chance.choice(("Hi", [5, 6])), "logprobs": 2}
    body = SHARED | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
    if (kind := chance.random()) < 0.3:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": made_up(chance)},
        }
    elif kind < 0.4:
        body["tools"] = [
            {"type": "function", "function": {"name": "f", "parameters": made_up(chance)}}
        ]
        body["tool_choice"] = "required"
    return "/v1/chat/completions", body


async def status_of(app, path, content):
    sent, waiting = [], [{"type": "http.request", "body": content}]

    async def receive():
        return waiting.pop() if waiting else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"host", b"localhost")]}, receive, send)
    assert not any(b'"server_error"' in message.get("body", b"") for message in sent), content
    return sent[0]["status"]


def outcomes(bundle, seed):
    chance = random.Random(seed)
    with edgespec.load(bundle, threads=1, context=160) as model, asyncio.Runner() as runner:
        app = create_app(model)
        while True:
            path, body = copy.deepcopy(request(chance))
            body["stream"] = chance.random() < 0.5
            for _ in range(chance.randint(0, 2)):
                mutate(body, chance, ODD)
            content = json.dumps(body).encode()
            content = bytes(scrambled(content, chance)) if chance.random() < 0.1 else content
            yield {200: "ran", 400: "refused"}[runner.run(status_of(app, path, content))]
