"""Reads OpenAI-style requests, within limits of size, time and depth, into calls on a model."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from edgespec.errors import UsageError
from edgespec.runtime.settings import MAX_LOGPROBS
from edgespec.server.failures import client_left
from edgespec.text.codec import check_count, check_nesting
from edgespec.text.tool_calls import call_schema

Body = dict[str, Any]

_Stop = Annotated[str, Meta(max_length=1000)]
_Stops = _Stop | Annotated[list[_Stop], Meta(max_length=16)]
_TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]

# Passed to the model under the same name. It checks their types and ranges.
_SAMPLING = ("seed", "top_p", "top_k", "min_p", "repetition_penalty", "speculate", "early_exit")
# Ignoring these would change the answer, so each is taken only at its neutral value.
_UNSUPPORTED = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "functions": [],
    "modalities": ["text"],
}
_UPLOAD_SECONDS = 30
_MAX_BRACKETS = 300_000


@dataclass(frozen=True)
class Job:
    prompt: Any
    keywords: dict[str, Any]  # of Model.stream
    stream: bool
    include_usage: bool
    mark_drafted: bool = False
    tool_names: frozenset[str] = frozenset()
    parallel_tool_calls: bool = True


def chat_job(body: Body, context: int) -> Job:
    messages = _field(body, "messages", list[Body])
    if not messages:
        raise UsageError("messages must be a list of at least one message")
    check_count(messages, "messages")
    keywords = _shared_keywords(body, default_max_tokens=context)
    top_count = _field(body, "top_logprobs", _TopCount, 0)
    if _field(body, "logprobs", bool):
        keywords["logprobs"] = top_count
    elif top_count:
        raise UsageError("top_logprobs needs logprobs to be true")
    tools, forced = _chosen_tools(body)
    if tools:
        keywords["tools"] = tools
    if forced:
        keywords["json_schema"] = call_schema([tool["function"] for tool in tools])
    return Job(
        [_template_message(message) for message in messages],
        keywords,
        _field(body, "stream", bool, False),
        _stream_option(body, "include_usage"),
        _stream_option(body, "include_guesses"),
        frozenset(tool["function"]["name"] for tool in tools),
        _field(body, "parallel_tool_calls", bool, True),
    )


def completion_job(body: Body) -> Job:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # a batch of one
    prompt = _checked("prompt", prompt, str | list[int])
    keywords = _shared_keywords(body, default_max_tokens=16)
    keywords.update(raw=True, logprobs=_field(body, "logprobs", _TopCount))
    stream = _field(body, "stream", bool, False)
    return Job(prompt, keywords, stream, _stream_option(body, "include_usage"))


def _field(body: Body, name: str, kind: Any, default: Any = None) -> Any:
    """Null counts as absent."""
    return default if body.get(name) is None else _checked(name, body[name], kind)


def _checked(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:  # a ValidationError, or a lone surrogate that msgspec cannot encode
        raise UsageError(f"{name} is not valid: {error}".replace("`$", f"`{name}")) from None


def _stream_option(body: Body, name: str) -> bool:
    return bool(_field(_field(body, "stream_options", dict, {}), name, bool))


def _shared_keywords(body: Body, default_max_tokens: int) -> dict[str, Any]:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) not in (None, neutral):
            raise UsageError(f"{name} is not supported, except as {json.dumps(neutral)}")
    max_tokens = _field(body, "max_tokens", int, default_max_tokens)
    stops = _field(body, "stop", _Stops, [])
    keywords = {
        "max_tokens": _field(body, "max_completion_tokens", int, max_tokens),
        "temperature": _field(body, "temperature", float, 1.0),
        "stop": [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop],
        "json_schema": _response_schema(body),
    }
    return keywords | {name: body[name] for name in _SAMPLING if body.get(name) is not None}


def _response_schema(body: Body) -> Body | None:
    match body.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError(
        'response_format must have the type "text", "json_object", or "json_schema" together '
        'with {"json_schema": {"schema": {...}}}'
    )


def _chosen_tools(body: Body) -> tuple[list[Body], bool]:
    """The tools that the model may call, and whether it must call one."""
    tools = _field(body, "tools", list, [])
    check_count(tools, "tools")
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str()} as function}:
                _field(function, "parameters", dict)
            case _:
                raise UsageError('a tool must be {"type": "function", "function": {"name": ...}}')
    match body.get("tool_choice"):
        case None | "auto":
            return tools, False
        case "none":
            return [], False
        case "required" if tools:
            return tools, True
        case {"function": {"name": name}}:
            if named := [tool for tool in tools if tool["function"]["name"] == name]:
                return named, True
    raise UsageError('tool_choice must be "auto", "none", or with tools "required" or one of them')


def _template_message(message: Body) -> Body:
    """Where the wire format differs from what chat templates expect."""
    message = dict(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") not in ("system", "user", "assistant", "tool"):
        raise UsageError("a message's role must be system, developer, user, assistant or tool")
    calls = _field(message, "tool_calls", list, [])
    message["tool_calls"] = [_template_call(call) for call in calls] or None
    return message


def _template_call(call: Any) -> Body:
    match call:
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            try:
                parsed = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise UsageError(f"the arguments of the call to {name!r} are not JSON") from None
            return {**call, "function": {"name": name, "arguments": parsed}}
    raise UsageError("a tool call needs a function with a name, and arguments as a JSON string")


async def read_body(request: Request, limit: int) -> Body:
    data = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise HTTPException(413, f"the request is larger than {limit:,} bytes")
    except TimeoutError:
        raise HTTPException(408, f"the request took over {_UPLOAD_SECONDS} s to arrive") from None
    except ClientDisconnect:
        raise client_left() from None
    if data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:  # each may become a Python object
        raise UsageError(f"the request has more than {_MAX_BRACKETS:,} opening brackets")
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise UsageError("the request must be a JSON object")
    check_nesting(body, "the request")
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
