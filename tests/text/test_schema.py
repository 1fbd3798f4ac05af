"""A schema is either kept to, or refused before the first token in words that say why."""

import json

import jsonschema
import pytest

from edgespec.errors import UsageError

NULL = {"type": "null"}


def chain(length, link=lambda reference: reference, end=NULL):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): end}}


def inside(schema):
    return {"type": "object", "properties": {"a": schema}, "additionalProperties": False}


def anchored(length):
    links = {str(i): {"$anchor": f"a{i}", "items": {"$ref": f"#a{i + 1}"}} for i in range(length)}
    return {"$ref": "#a0", "$defs": links}


REFUSED = {
    "references": (chain(1000, inside), "levels, counted through its references"),
    "a circle": (chain(1000, inside, {"$ref": "#"}), "levels, counted through"),
    "anchors": (anchored(1000), "levels, counted through"),
    "among examples": (
        {"items": {"$ref": "#/examples/0"}, "properties": {"b": {"id": "b"}}}
        | {"examples": [{"items": {"$ref": f"#/examples/{i + 1}"}} for i in range(1000)]},
        "levels, counted through",
    ),
    "among constants": (
        {"$ref": "#/enum/0", "enum": [{"$ref": "#/enum/1"}, {}]},
        "other than a schema",
    ),
    "a long float": ({"const": 2.0**60}, "exactly"),
    "many references": (chain(2001), "different references"),
    "many keys": ({"required": [str(i) for i in range(20_000)]}, "20,000 properties"),
    "many patterns": (
        {"patternProperties": {f"^{i}_": {} for i in range(3000)}},
        "patternProperties",
    ),
    "many subschemas": ({"anyOf": [{}] * 50_000}, "subschemas"),
    "large": ({"description": "a" * 2**20}, "characters"),
    "a long number": ({"enum": [1234567890123456789]}, "1234567890123456789.*exactly"),
    "one inside": ({"const": {"id": [-(2**53) - 1]}}, "exactly"),
    "least properties": ({"type": "object", "minProperties": 2}, "minProperties"),
    "spent patterns": (inside(NULL) | {"patternProperties": {"^a$": {}}}, "match only declared"),
    "itself": ({"$ref": "#"}, "leads only to itself"),
    "no way out": (inside({"$ref": "#"}) | {"required": ["a"]}, "leads only to itself"),
    "nor by another key": (
        {"type": "object", "required": ["a"], "additionalProperties": {"$ref": ""}},
        "only to itself",
    ),
    "overlap": ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "two branches of its oneOf"),
    "too far": ({"type": "integer", "minimum": 2**64}, "64-bit"),
}
KEPT = {
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "uint64": {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
    "only a low end": {"type": "integer", "minimum": -(2**63)},
    "far out": {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 3},
    "exclusive": {"type": "integer", "exclusiveMaximum": -(2**60)},
    "narrow": {"type": "number", "exclusiveMinimum": 0, "maximum": 1e-7},
    "constants": {"oneOf": [{"const": 1, "title": "one"}, {"const": True}, {"enum": [2, "1"]}]},
    "open patterns": inside(NULL) | {"patternProperties": {"^[ab]$": NULL}},
    "one anchor, often": {
        "prefixItems": [{"$ref": "#a"}] * 200,
        "type": "array",
        "maxItems": 2,
        "$defs": {"a": {"$anchor": "a"} | NULL, "unused": {"$ref": "#/$defs/unused"}},
    },
    "another's keys": inside(
        {"type": "object", "patternProperties": {"^a$": NULL}, "additionalProperties": False}
    ),
    "recursion": inside({"$ref": "#"}),
    "a long chain": chain(100, inside),
    "many definitions": {
        "anyOf": [{"$ref": f"#/$defs/{i}"} for i in range(500)],
        "$defs": {str(i): inside({"const": i}) for i in range(500)},
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_at_once(tiny, name):
    schema, cause = REFUSED[name]
    with pytest.raises(UsageError, match=cause):
        tiny.stream("Hi", json_schema=schema)


@pytest.mark.parametrize("name", KEPT)
def test_every_answer_is_valid(tiny, name):
    for seed in range(1 if name == "many definitions" else 8):  # it takes a second to compile
        result = tiny.generate(
            "Hi", json_schema=KEPT[name], temperature=50, seed=seed, max_tokens=None
        )
        jsonschema.validate(json.loads(result.text), KEPT[name])


def test_a_key_cannot_come_again_in_another_spelling(tiny):
    factory = tiny.source.grammar_factory()
    grammar = factory.json_schema(
        {"type": "object", "properties": {"a": NULL}, "required": ["a"], "description": "\x01"}
    )

    def allows(text):
        *path, last = tiny.codec.tokenizer.encode(text, False)
        return bool(grammar.filter(path, [last]))

    assert allows('{"a": null, "b": 1') and not allows('{"a": null, "\\u0061": 1')
