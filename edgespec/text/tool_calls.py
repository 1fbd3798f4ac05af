"""Finds tool calls in an answer, in the forms that Qwen, Hermes, Llama 3 and Mistral write."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Collection, Sequence
from typing import Any

_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_BETWEEN_CALLS = re.compile(rf"(?:{_OPENER.pattern}|</tool_call>|[\s;])*")
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.-]+)\[ARGS\]\s*")


class ToolCallSplitter:
    """Lets prose through as it comes, and holds back all from the first sign of a call."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._at_start = True
        self._in_call = False

    def push(self, text: str) -> str:
        if not self._names:
            return text
        self._held += text
        # Llama 3, and any model under `call_schema`, answers with the bare JSON of a call.
        self._in_call |= self._at_start and self._held.lstrip().startswith("{")
        if self._in_call:
            return ""
        opener = _OPENER.search(self._held)
        self._in_call = opener is not None
        end = opener.start() if opener else _start_of_partial_opener(self._held)
        prose = self._held[:end].rstrip()
        self._held = self._held[len(prose) :]
        self._at_start &= not prose
        return prose

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The calls that were held back, or the held text if it is anything but valid calls."""
        try:
            calls = [self._wire_call(call) for call in _parse(self._held)] if self._in_call else []
        except (ValueError, RecursionError):
            calls = []
        return ("" if calls else self._held), calls

    def _wire_call(self, call: object) -> dict[str, Any]:
        if not isinstance(call, dict):
            raise ValueError("not an object")
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
            raise ValueError("not a call to a known tool")
        # Mistral's templates refuse any id but nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": encoded}}


def call_schema(functions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call to any of `functions`."""
    definitions, calls = {}, []
    for index, function in enumerate(functions):
        home = f"#/$defs/tool{index}"
        parameters = function.get("parameters") or {"additionalProperties": False}
        definitions[f"tool{index}"] = _rebased({"type": "object", **parameters}, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _rebased(schema: Any, home: str) -> Any:
    """`schema` with its references to itself pointing at its new place."""
    if isinstance(schema, list):
        return [_rebased(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, home) for key, value in schema.items()}
    reference = moved.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = home + reference[1:]
    return moved


def _start_of_partial_opener(text: str) -> int:
    starts = range(max(len(text) - max(map(len, _OPENERS)), 0), len(text))
    return next((i for i in starts if any(o.startswith(text[i:]) for o in _OPENERS)), len(text))


def _parse(text: str) -> list[object]:
    calls: list[object] = []
    position = 0
    while (gap := _BETWEEN_CALLS.match(text, position)) and gap.end() < len(text):
        named = _NAME_THEN_ARGUMENTS.match(text, gap.end())
        value, position = json.JSONDecoder().raw_decode(text, (named or gap).end())
        if named:
            value = {"name": named[1], "arguments": value}
        calls += value if isinstance(value, list) else [value]
    return calls
