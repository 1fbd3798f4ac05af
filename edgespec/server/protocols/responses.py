"""OpenAI's Responses."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from edgespec.errors import UsageError
from edgespec.runtime.model import Model
from edgespec.runtime.results import Result
from edgespec.server import jobs
from edgespec.server.bodies import Body, checked, field, objects, refuse_unless_neutral
from edgespec.server.replies import Block, BlocksReply, new_id, stats

MAX_KEPT, MAX_KEPT_CHARACTERS = 128, 32 << 20

_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("metadata", "text", "temperature", "top_p")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
}
_TEXTS = {"reasoning": "reasoning_text", "answer": "output_text"}


class KeptResponses:
    """The latest conversations, in memory only, for `previous_response_id`."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[list[Body], int]] = {}  # each with its size

    def keep(self, id: str, items: list[Body]) -> None:
        kept = self._items
        kept[id] = items, len(json.dumps(items))
        while len(kept) > MAX_KEPT or sum(n for _, n in kept.values()) > MAX_KEPT_CHARACTERS:
            del kept[next(iter(kept))]

    def items(self, id: str) -> list[Body]:
        if id not in self._items:
            raise UsageError(
                f"previous_response_id {id!r:.80} is not kept: send the whole conversation"
            )
        return self._items[id][0]


def _read_job(body: Body, model: Model, items: list[Body]) -> jobs.Job:
    refuse_unless_neutral(body, {"prompt": None, "top_logprobs": 0})
    text = field(body, "text", dict, {})
    keywords = jobs.sampling_keywords(body, model) | _tools(body)
    keywords |= jobs.thinking_keywords(body | {"verbosity": text.get("verbosity")})
    if (schema := jobs.schema_of(text.get("format"), "text.format")) is not None:
        keywords["json_schema"] = schema
    instructions = field(body, "instructions", str)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        _add(item, messages)
    keywords = jobs.for_agents(keywords, model)
    parallel = field(body, "parallel_tool_calls", bool, True)
    return jobs.Job(messages, keywords, field(body, "stream", bool, False), 1, parallel)


def _add(item: Body, messages: list[Body]) -> None:
    """A thought, a text and calls that follow each other are one message of the assistant's."""
    kind = item.get("type") or "message"
    if kind == "function_call_output":
        content = _text(item.get("output"))
        return messages.append(
            {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        )
    if kind == "message" and (role := jobs.chat_role(item)) != "assistant":
        return messages.append({"role": role, "content": _text(item.get("content"))})
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    if kind == "message":
        messages[-1]["content"] += _text(item.get("content"))
    elif kind == "reasoning":
        messages[-1]["reasoning_content"] = _text(item.get("content") or item.get("summary") or "")
    elif kind == "function_call":
        function = {name: item.get(name) for name in ("name", "arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        messages[-1]["tool_calls"].append(call)
    else:
        raise UsageError(f"input items of the type {kind!r:.80} are not supported")


def _text(content: object) -> str:
    if isinstance(parts := checked("content", content, str | list[Body]), str):
        return parts
    if not all(isinstance(part.get("text"), str) for part in parts):
        raise UsageError("the input has a part that is not text; only text is supported")
    return "\n".join(part["text"] for part in parts)


def _tools(body: Body) -> dict[str, Any]:
    functions = []
    for tool in objects(body, "tools"):
        if tool.get("type") != "function":
            raise UsageError(f"a tool must have the type function, not {tool.get('type')!r:.80}")
        functions.append({k: tool.get(k) for k in ("name", "description", "parameters", "strict")})
    if (
        isinstance(choice := body.get("tool_choice"), dict)
        and choice.get("type") == "allowed_tools"
    ):
        names = [tool.get("name") for tool in objects(choice, "tools")]
        return jobs.tool_keywords(functions, field(choice, "mode", str), names)
    return jobs.tool_keywords(functions, choice)


class ResponsesReply(BlocksReply):
    def __init__(self, model: Model, body: Body, kept: KeptResponses) -> None:
        given = body.get("input")
        items = (
            [{"role": "user", "content": given}]
            if isinstance(given, str)
            else objects(body, "input")
        )
        earlier = field(body, "previous_response_id", str)
        self._items = [*(kept.items(earlier) if earlier else ()), *items]
        super().__init__(model, _read_job(body, model, self._items))
        self._kept = kept if field(body, "store", bool, True) else None
        self._numbers = itertools.count()
        self._response: Body = {
            k: v if body.get(k) is None else body[k] for k, v in _ECHOED.items()
        }
        self._response |= {"id": new_id("resp_"), "object": "response", "created_at": self.created}
        self._response |= {"model": model.name, "status": "in_progress", "output": []}
        self._response |= dict.fromkeys(("error", "incomplete_details", "usage"))

    def framed(self, event: Body) -> bytes:
        flat = {k: v for k, v in event.get("error", {}).items() if k != "type"}
        return super().framed(event | flat | {"sequence_number": next(self._numbers)})

    def _beginning(self) -> Iterator[Body]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response}

    def _opened(self, block: Block) -> Iterator[Body]:
        item = _item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield _about(block, "content_part.added", part=_part(block))

    def _grown(self, block: Block, text: str) -> Body:
        return _about(
            block, f"{_TEXTS.get(block.kind, 'function_call_arguments')}.delta", delta=text
        )

    def _closed(self, block: Block) -> Iterator[Body]:
        if block.call:
            yield _about(block, "function_call_arguments.done", **block.call["function"])
        else:
            yield _about(block, f"{_TEXTS[block.kind]}.done", text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": _item(block),
        }

    def _end(self, result: Result) -> Iterator[Body]:
        response = self._finished(result)
        if self._kept:
            self._kept.keep(response["id"], self._items + response["output"])
        yield {"type": f"response.{response['status']}", "response": response}

    def _finished(self, result: Result) -> Body:
        is_cut, read = result.finish_reason == "length", result.stats.prompt_tokens
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(_item, self._blocks)),
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {
                    "cached_tokens": result.stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(result.tokens),
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(result)},
                "total_tokens": read + len(result.tokens),
            },
            "stats": stats(result),
        }


def _item(block: Block) -> Body:
    item: Body = {"id": _id(block), "status": "completed"}
    if block.call:
        item |= {"call_id": block.call["id"], "name": block.call["function"]["name"]}
        return item | {"type": "function_call", "arguments": block.text}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Body:
    extras: Body = {"annotations": [], "logprobs": []} if block.kind == "answer" else {}
    return {"type": _TEXTS[block.kind], "text": block.text, **extras}


def _about(block: Block, kind: str, **fields: object) -> Body:
    event: Body = {"type": f"response.{kind}", "item_id": _id(block), "output_index": block.index}
    event |= {} if block.call else {"content_index": 0}
    return event | ({"logprobs": []} if kind.startswith("output_text") else {}) | fields


def _id(block: Block) -> str:
    return {"reasoning": "rs_", "answer": "msg_", "call": "fc_"}[block.kind] + block.id
