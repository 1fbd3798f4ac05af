"""A caller's messages, checked, and in the form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from edgespec.errors import UsageError
from edgespec.text.template import ChatTemplate

MAX_MESSAGES = 10_000
MAX_CHARACTERS = 16 << 20
MAX_NESTING = 100
Objects = list[dict[str, Any]]

_OWN_VARIABLES = re.compile(r"messages|tools|add_generation_prompt|(bos|eos|unk|pad)_token")
_END = "edgespec-end-mark"


@dataclass(frozen=True)
class Conversation:
    messages: Objects
    tools: Objects | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # the template's further variables
    continues: bool = False  # the last message, rather than answering it

    @classmethod
    def checked(
        cls,
        prompt: object,
        tools: object = None,
        arguments: Mapping[str, Any] | None = None,
        continues: bool = False,
    ) -> "Conversation":
        messages = _checked_messages(prompt)
        if continues and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise UsageError("continue_final_message needs a last message of the assistant's text")
        [plain] = _plain_objects([arguments or {}], "template_arguments")
        for name in filter(_OWN_VARIABLES.fullmatch, plain):
            raise UsageError(f"a template's arguments cannot set {name}")
        return cls(messages, _plain_objects(tools, "tools") if tools else None, plain, continues)

    def render(self, template: ChatTemplate) -> str:
        if not self.continues:
            return template.render(self.messages, self.tools, True, self.arguments)
        *earlier, last = self.messages
        marked = [*earlier, last | {"content": last["content"] + _END}]
        text, mark, _ = template.render(marked, self.tools, False, self.arguments).rpartition(_END)
        if not mark:
            raise UsageError("this model's chat template leaves out the message to continue")
        return text


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"the prompt has {len(text):,} characters; the most is {MAX_CHARACTERS:,}")


def check_count(entries: Sequence[object], what: str) -> None:
    if len(entries) > MAX_MESSAGES:
        raise UsageError(f"{what} has {len(entries):,} entries; the most is {MAX_MESSAGES:,}")


def check_nesting(value: object, what: str) -> None:
    """Once, so that no code that walks a schema or a message can run out of stack."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(n.values() if isinstance(n, dict) else n for n in level)
        level = [child for child in children if child and isinstance(child, dict | list)]
    if level:
        raise UsageError(f"{what} is nested more than {MAX_NESTING} deep")


def _checked_messages(prompt: object) -> Objects:
    if isinstance(prompt, str):
        check_length(prompt)
        return [{"role": "user", "content": prompt}]
    messages = _plain_objects(prompt, "a prompt that is not a string")
    if not messages:
        raise UsageError("the prompt is empty: it has no messages")
    names: dict[str, str] = {}  # of the tools that were called, by the call's id
    for number, message in enumerate(messages, 1):
        if not isinstance(message.get("role"), str) or not message["role"]:
            raise UsageError(f'message {number} needs a "role", such as "user"')
        calls, thought = message.get("tool_calls") or [], message.get("reasoning_content")
        if not isinstance(calls, list) or not isinstance(thought, str | None):
            raise UsageError(f"message {number} has tool_calls or a thought of the wrong type")
        message["tool_calls"] = [_checked_call(call, number) for call in calls] or None
        names |= {str(c.get("id")): c["function"]["name"] for c in message["tool_calls"] or ()}
        if message["role"] == "tool" and not message.get("name"):
            message["name"] = names.get(str(message.get("tool_call_id")))
        content = message.get("content")
        if content is None and (calls or thought):
            content = ""
        if isinstance(content, list):
            content = "\n".join(_text_of_part(part, number) for part in content)
        if not isinstance(content, str):
            raise UsageError(f'message {number} needs a "content" that is text')
        message["content"] = content
        if thought:  # gpt-oss's and LFM2.5's name for it
            message.setdefault("thinking", thought)
    # Templates test whether a key is there, and would print a null as "None".
    return [{key: value for key, value in m.items() if value is not None} for m in messages]


def _checked_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"a tool call in message {number} needs a function with a name")
    given = arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
        check_nesting([arguments], "it")
    except (ValueError, RecursionError, UsageError):
        arguments = None
    if not isinstance(arguments, dict):  # as when it was cut short. The conversation must go on
        arguments = {"unparsed": given}
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _text_of_part(part: object, number: int) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise UsageError(f"message {number} has a part that is not text; only text is supported")


def _plain_objects(value: object, what: str) -> Objects:
    """A copy made of JSON types only, so that a template can call no method of the caller's."""
    if not isinstance(value, Sequence) or not all(isinstance(item, Mapping) for item in value):
        raise UsageError(f"{what} must be a list of dictionaries")
    check_count(value, what)
    try:
        check_length(text := json.dumps([dict(item) for item in value], ensure_ascii=False))
        plain: Objects = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} must hold only JSON values: {error}") from error
    check_nesting(plain, what)
    return plain
