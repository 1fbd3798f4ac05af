"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from edgespec.errors import UsageError
from edgespec.runtime.model import Model
from edgespec.runtime.results import Result
from edgespec.server import jobs
from edgespec.server.bodies import Body, checked, field, objects
from edgespec.server.replies import Block, BlocksReply, new_id, stats

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def read_job(body: Body, model: Model) -> jobs.Job:
    if not (given := objects(body, "messages")):
        raise UsageError("messages must be a list of at least one message")
    system = _text(body.get("system") or "")
    messages = [{"role": "system", "content": system}] if system else []
    messages += [message for each in given for message in _messages(each)]
    output, choice = field(body, "output_config", dict, {}), field(body, "tool_choice", dict, {})
    keywords = jobs.sampling_keywords(body, model) | _tools(body, choice)
    # Here a model thinks only when asked, and clients take the first block for the text.
    keywords |= {"thinking": False} | jobs.thinking_keywords(body)
    if effort := field(output, "effort", str):
        keywords["template_arguments"] = {"reasoning_effort": effort} | (
            keywords["template_arguments"] or {}
        )
    form = output.get("format") or body.get("output_format")
    if (schema := jobs.schema_of(form, "output_config.format")) is not None:
        keywords["json_schema"] = schema
    if messages[-1]["role"] == "assistant":
        keywords["continue_final_message"] = True
    parallel = not field(choice, "disable_parallel_tool_use", bool)
    return jobs.Job(messages, keywords, field(body, "stream", bool, False), 1, parallel)


def _messages(message: Body) -> Iterator[Body]:
    """The results of tools come inside a user's message, and templates want them apart."""
    own: Body = {"role": jobs.chat_role(message), "tool_calls": []}
    texts, has_results = [], False
    for block in _blocks(message.get("content")):
        match block:
            case {"type": "tool_result"}:
                content, has_results = _text(block.get("content") or ""), True
                content = f"Error: {content}" if block.get("is_error") else content
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                own["tool_calls"] += [
                    {"id": block.get("id"), "type": "function", "function": function}
                ]
            case {"type": "thinking" | "redacted_thinking"}:
                own["reasoning_content"] = block.get("thinking")
            case _:
                texts.append(block)
    if texts or not has_results:
        yield own | {"content": _text(texts)}


def _blocks(content: object) -> list[Body]:
    blocks = checked("content", content, str | list[Body])
    return [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks


def _text(content: object) -> str:
    for block in (blocks := _blocks(content)):
        if block.get("type") != "text" or not isinstance(block.get("text"), str):
            raise UsageError(
                f"a block has the type {block.get('type')!r:.80}; only text is supported"
            )
    return "\n".join(block["text"] for block in blocks)


def _tools(body: Body, choice: Body) -> dict[str, Any]:
    functions = []
    for tool in objects(body, "tools"):
        if tool.get("type") not in (None, "custom"):
            raise UsageError(f"a tool must be the client's own, not {tool['type']!r:.80}")
        function = {name: tool.get(name) for name in ("name", "description")}
        functions.append(
            function | {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
        )
    kind = field(choice, "type", str)
    return jobs.tool_keywords(functions, {"any": "required", "tool": choice}.get(kind, kind))


class MessagesReply(BlocksReply):
    def __init__(self, model: Model, body: Body) -> None:
        super().__init__(model, read_job(body, model))
        self._message: Body = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._message |= {"model": model.name, "content": []}
        self._message |= dict.fromkeys(("stop_reason", "stop_sequence"))

    def _beginning(self) -> Iterator[Body]:
        usage = {"input_tokens": 0, "output_tokens": 0}  # the last event has the counts
        yield {"type": "message_start", "message": self._message | {"usage": usage}}

    def _opened(self, block: Block) -> Iterator[Body]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def _grown(self, block: Block, text: str) -> Body:
        kind, name = _DELTAS[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, name: text},
        }

    def _closed(self, block: Block) -> Iterator[Body]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, result: Result) -> Iterator[Body]:
        message = self._finished(result)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _finished(self, result: Result) -> Body:
        reason = "stop_sequence" if result.stop_string else "end_turn"
        reason = "tool_use" if result.tool_calls else reason
        cached = result.stats.cached_tokens
        return self._message | {
            "content": list(map(_block, self._blocks)),
            "stop_reason": "max_tokens" if result.finish_reason == "length" else reason,
            "stop_sequence": result.stop_string,
            "usage": {
                "input_tokens": result.stats.prompt_tokens - cached,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": len(result.tokens),
            },
            "stats": stats(result),
        }


def _block(block: Block) -> Body:
    if block.call:
        named = {"id": block.call["id"], "name": block.call["function"]["name"]}
        return {"type": "tool_use", **named, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": "unsigned"}
    return {"type": "text", "text": block.text}
