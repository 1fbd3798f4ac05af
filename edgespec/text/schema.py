"""Prepares a JSON schema, so that its grammar allows only valid answers, or says why it cannot."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from edgespec.errors import UsageError
from edgespec.text.conversation import check_nesting
from edgespec.text.schema_depth import (
    Schema,
    depth_bound,
    endless_reference,
    members,
    referred_to,
    subschemas,
)

MAX_SCHEMA_CHARACTERS = 1 << 20
MAX_SUBSCHEMAS = 50_000
MAX_DEPTH = 256
MAX_PROPERTIES = 5000
MAX_PATTERNS = 64
MAX_REFERRED = 2000

# llguidance reads every number as a double, and writes ranges within a signed 64-bit integer.
_EXACT = 2**53
_FURTHEST = 2**63 - 1024
_ONE_SIDED = 10**17  # a bound further out needs one on the other side
_PROBED_KEYS = 200
_JOINING = ("allOf", "anyOf", "oneOf")
_NOTHING: tuple[Any, ...] = (False, {"enum": []})
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def checked_schema(schema: Mapping[str, Any] | str, *, any_escape: bool = False) -> Schema:
    """As llguidance is to take it. The schema is a dictionary or its JSON text."""
    root = _parsed(schema)
    nodes = _counted(subschemas(root))
    _at_most(len(targets := referred_to(root)), MAX_REFERRED, "different references")
    if not _counted(chain.from_iterable(map(subschemas, targets))).keys() <= nodes.keys():
        raise UsageError("json_schema has a $ref that points at something other than a schema")
    _at_most(depth_bound(root), MAX_DEPTH, "levels, counted through its references")
    _at_most(sum(len(_keys(node)) for node in nodes.values()), MAX_PROPERTIES, "properties")
    patterns = (members(node, "patternProperties") for node in nodes.values())
    _at_most(sum(map(len, patterns)), MAX_PATTERNS, "patternProperties")
    if (endless := endless_reference(root)) is not None:
        raise UsageError(
            f"json_schema's $ref {endless!r:.80} leads only to itself, so no value fits"
        )
    keys = list(dict.fromkeys(key for node in nodes.values() for key in _keys(node)))
    joined = set(map(id, targets))  # those that may be merged with another schema
    for node in nodes.values():
        if branches := [branch for keyword in _JOINING for branch in members(node, keyword)]:
            joined |= {id(node), *map(id, branches)}
        joined |= {id(node)} if "$ref" in node else set()
    spelt = [
        *keys,
        *(node.get(keyword) for node in nodes.values() for keyword in ("const", "enum")),
    ]
    _nudge_exclusive_bounds(nodes.values())
    for node in nodes.values():
        _check_constants(node)
        _check_least_properties(node)
        _check_patterns(node, keys if id(node) in joined else [])
        _round_bounds_inwards(node)
        _relax_one_of(node)
    # One fixed layout: a small model cannot lose itself in whitespace, and all that lies between
    # two values is forced. It replaces the schema's own options, which can switch checks off.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if any_escape:
        layout["json_allow_general_unicode_escapes"] = True
    elif not re.search(r"(?<!\\)\\u00[01]", json.dumps(spelt)):
        layout["json_allowed_escapes"] = 'nrbtf\\"'  # with \u, a key could be spelt a second time
    return root | {"x-guidance": layout}


def _parsed(schema: Mapping[str, Any] | str) -> Schema:
    try:
        if not isinstance(schema, str):
            schema = json.dumps(dict(schema) if isinstance(schema, Mapping) else schema)
        _at_most(len(schema), MAX_SCHEMA_CHARACTERS, "characters")
        if not isinstance(root := json.loads(schema), dict):
            raise TypeError("it must be a JSON object")
        json.dumps(root, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"json_schema is not a valid schema: {error}") from error
    check_nesting(root, "json_schema")
    return root


def _at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise UsageError(f"json_schema has {count:,} {what}; the most is {most:,}")


def _counted(found: Iterator[tuple[Schema, int]]) -> dict[int, Schema]:
    nodes = {id(node): node for node, _ in islice(found, MAX_SUBSCHEMAS)}
    if next(found, None):
        raise UsageError(f"json_schema has more than {MAX_SUBSCHEMAS:,} subschemas")
    return nodes


def _keys(node: Schema) -> list[str]:
    named = (*members(node, "properties"), *members(node, "required"))
    return list(dict.fromkeys(key for key in named if isinstance(key, str)))


def _check_constants(node: Schema) -> None:
    waiting = [node.get("const"), node.get("enum")]
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _EXACT:
            raise UsageError(
                f"json_schema names the number {value!s:.40}, and those beyond 2^53 cannot be "
                "written exactly: make it a string"
            )


def _check_least_properties(node: Schema) -> None:
    """A grammar cannot tell that a key of the model's own choice has come before."""
    least, required = node.get("minProperties"), set(map(str, members(node, "required")))
    if isinstance(least, int | float) and least > len(required) + 1:
        raise UsageError(
            f"json_schema's minProperties of {least} cannot be enforced: it may be at most one "
            "more than the number of required properties"
        )


def _check_patterns(node: Schema, joined_keys: list[str]) -> None:
    """After a comma, a closed object needs a key that matches a pattern and is not declared."""
    from llguidance import LLMatcher, LLTokenizer

    patterns = node.get("patternProperties")
    if (
        not patterns
        or not isinstance(patterns, dict)
        or node.get("additionalProperties") not in _NOTHING
    ):
        return
    keys = dict.fromkeys([*_keys(node), *islice(joined_keys, _PROBED_KEYS)], 0)
    probe: Schema = {"type": "object", "additionalProperties": False, "required": list(keys)}
    probe["properties"] = dict.fromkeys(keys, True)
    probe["patternProperties"] = {
        pattern: True for pattern, rule in patterns.items() if rule not in _NOTHING
    }
    layout = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf\\"'}
    source = LLMatcher.grammar_from_json_schema(json.dumps(probe | {"x-guidance": layout}))
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    if not keys or not probe["patternProperties"] or matcher.is_error():
        return
    text = json.dumps(keys, separators=(",", ":"), ensure_ascii=False)[:-1] + ","
    if matcher.consume_tokens(list(text.encode(errors="replace"))):
        matcher.compute_bitmask()
        if matcher.is_error():
            raise UsageError(
                "json_schema has a closed object whose patternProperties match only declared "
                "properties: move those rules into properties"
            )


def _round_bounds_inwards(node: Schema) -> None:
    for sign, inclusive, exclusive, opposite in (
        (1, "minimum", "exclusiveMinimum", ("maximum", "exclusiveMaximum")),
        (-1, "maximum", "exclusiveMaximum", ("minimum", "exclusiveMinimum")),
    ):
        large = [
            sign * node[name] if name == inclusive else math.floor(sign * node[name]) + 1
            for name in (inclusive, exclusive)
            if type(node.get(name)) in (int, float) and abs(node[name]) >= _EXACT
        ]
        if not large:
            continue
        if (least := max(large)) > _FURTHEST:
            raise UsageError(f"json_schema's {inclusive} is beyond a signed 64-bit integer")
        least = max(least, -_FURTHEST)
        rounded = int(math.nextafter(least, math.inf) if float(least) < least else float(least))
        small = node.get(inclusive) if type(node.get(inclusive)) in (int, float) else None
        node[inclusive] = sign * max(rounded, -math.inf if small is None else sign * small)
        if type(node.get(exclusive)) in (int, float) and abs(node[exclusive]) >= _EXACT:
            del node[exclusive]
        if abs(rounded) > _ONE_SIDED and not node.keys() & opposite:
            node[opposite[0]] = sign * _FURTHEST


def _nudge_exclusive_bounds(nodes: Collection[Schema]) -> None:
    """llguidance lets a whole exclusive bound itself through, if the other is less than 1 away."""
    bounds = (node.get(name) for node in nodes for name in _BOUNDS)
    if any(isinstance(bound, float) and not bound.is_integer() for bound in bounds):
        for node in nodes:
            for name, step in (("exclusiveMinimum", 1e-9), ("exclusiveMaximum", -1e-9)):
                if (
                    type(node.get(name)) in (int, float)
                    and node[name] % 1 == 0
                    and abs(node[name]) < 1e14
                ):
                    node[name] += step * max(abs(node[name]) / 1e6, 1)


def _relax_one_of(node: Schema) -> None:
    """Among constants that all differ, oneOf is anyOf."""
    branches, values = members(node, "oneOf"), list[Any]()
    for branch in branches:
        if not isinstance(branch, dict) or not branch.keys() & {"const", "enum"}:
            return
        values += [branch["const"]] if "const" in branch else members(branch, "enum")
    # JSON knows 1 from true, but not from 1.0.
    spelt = {json.dumps(json.loads(json.dumps(v), parse_int=float), sort_keys=True) for v in values}
    if branches and len(spelt) == len(values) and isinstance(node.get("allOf", []), list):
        node["allOf"] = [*node.get("allOf", []), {"anyOf": node.pop("oneOf")}]
