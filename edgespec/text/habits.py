"""Puts a conversation in the shape that one family's chat template takes for granted."""

from dataclasses import replace
from typing import Any

from edgespec.text.conversation import Conversation, Objects
from edgespec.text.markers import Markers


def shaped(conversation: Conversation, markers: Markers, template: str) -> Conversation:
    messages, tools = conversation.messages, conversation.tools
    opener, closer = markers.thought
    if markers.is_harmony:
        messages = _one_call_a_message(list(map(_with_one_text, messages)))
        tools = tools and [_wrapped(tool, description="") for tool in tools]
    elif opener == "<|channel>thought":
        messages = _calls_without_text(messages) if "reasoning_content" in template else messages
        tools = tools and list(map(_wrapped, tools))
    elif opener == "[THINK]" and opener in template and "reasoning_content" not in template:
        messages = [_with_thought_in_text(message, opener, closer) for message in messages]
    return replace(conversation, messages=messages, tools=tools)


def _wrapped(tool: dict[str, Any], **defaults: str) -> dict[str, Any]:
    """In OpenAI's form, if it was the function's part alone."""
    if not isinstance(function := tool.get("function", tool), dict):
        return tool
    missing = {key: value for key, value in defaults.items() if function.get(key) is None}
    return {"type": "function", "function": function | missing}


def _with_one_text(message: dict[str, Any]) -> dict[str, Any]:
    """Before a call, harmony's template takes a thought or a text, and shows it as a thought."""
    if "tool_calls" not in message or not message.get("thinking") or not message["content"]:
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


def _one_call_a_message(messages: Objects) -> Objects:
    """Harmony's template shows only a message's first call, and names all results after it."""
    turns: list[Objects] = []
    unanswered: list[Objects] = []  # the turns of the last message's calls
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [turn[0]["tool_calls"][0].get("id") for turn in unanswered]
            id = message.get("tool_call_id")
            unanswered.pop(ids.index(id) if id in ids else 0).append(message)
            continue
        unanswered = [
            [({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}]
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        turns += unanswered or [[message]]
    return [message for turn in turns for message in turn]


def _calls_without_text(messages: Objects) -> Objects:
    """Gemma 4's template would put such text after the results, and end the open turn with it."""
    asked = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
    shown = list(messages)
    for index, message in enumerate(messages[asked:], asked):
        if "tool_calls" in message and message["content"]:
            parts = message.get("reasoning_content"), message["content"]
            thought = "\n\n".join(filter(None, parts))
            shown[index] = message | {"reasoning_content": thought, "content": ""}
    return shown


def _with_thought_in_text(message: dict[str, Any], opener: str, closer: str) -> dict[str, Any]:
    """Ministral's template shows every earlier thought, but only as a part of the content."""
    thought, content = message.get("reasoning_content"), message["content"]
    if message["role"] != "assistant" or not thought or opener in content:
        return message
    return message | {"content": f"{opener}{thought}{closer}{content}"}
