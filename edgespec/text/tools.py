"""The tools that an answer may call, and the grammar of a call that is held to their schemas."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from edgespec.errors import UsageError
from edgespec.text.markers import CHANNEL, MESSAGE, Markers
from edgespec.text.schema import checked_schema
from edgespec.text.tool_calls import Functions

_JOINING = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")


def functions_of(tools: Sequence[Mapping[str, Any]] | None, choice: str = "auto") -> Functions:
    """By name. A tool is OpenAI's form, or the function's part of that alone."""
    functions = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            if not isinstance(function.get("parameters") or {}, Mapping):
                raise UsageError(f"the parameters of {function['name']!r:.80} must be a schema")
            functions[function["name"]] = function
    if choice == "auto" or (choice == "required" and functions):
        return functions
    if choice not in functions:
        raise UsageError(f"tool_choice is {choice!r:.80}, but there is no such tool")
    return {choice: functions[choice]}


def call_rule(functions: Functions, markers: Markers, *, all_strict: bool) -> str:
    """In Lark: what stands between a call's tags. It is JSON, whatever form the model prefers."""
    schemas = {
        name: _closed(function) if all_strict or function.get("strict") else {"type": "object"}
        for name, function in functions.items()
    }
    if markers.is_harmony:
        # The recipient stands after the channel, or before it as in the template.
        header = f'(" " <|constrain|> | {CHANNEL} "commentary " <|constrain|>?) "json" {MESSAGE}'
        return " | ".join(
            f"{json.dumps(f'.{name}')} {header} {json_rule(schema)}"
            for name, schema in schemas.items()
        )
    rule = json_rule(_call_schema(schemas))
    return rf'"\n" {rule} "\n"' if markers.call[0] == "<tool_call>" else rule


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """Models learnt their calls from JSON that spells other alphabets with escapes."""
    return f"%json {json.dumps(checked_schema(schema, any_escape=True))}"


def _closed(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function that lists its arguments would fail on any other."""
    parameters = function.get("parameters") or {"properties": {}}
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and listed.keys() >= set(map(str, required))
        and parameters.keys().isdisjoint(_JOINING)
    ):
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


def _call_schema(schemas: Mapping[str, Any]) -> dict[str, Any]:
    definitions, calls = {}, []
    for index, (name, schema) in enumerate(schemas.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _rebased(schema, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _rebased(schema: Any, home: str) -> Any:
    """`schema` with its references to itself pointing at its new place."""
    if isinstance(schema, list):
        return [_rebased(item, home) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _rebased(value, home) for key, value in schema.items()}
    reference = moved.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = home + reference[1:]
    return moved
