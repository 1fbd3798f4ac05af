"""Makes up JSON schemas. Any answer that ends must be valid."""

import json
import random
from decimal import Decimal, InvalidOperation

import jsonschema

import edgespec
from fuzzers.mutating import mutate

NUMBERS = (0, 1, -1, 2, 7, 0.5, -2.25, 100, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 2**64, 1e300)
CONSTANTS = (None, True, 0, 1, 1.0, 0.1, -7, 2**53 + 1, "", "a", "é\n", [1], {"a": None})
PATTERNS = ("^a$", "^[ab]$", "^a", "b+$", "^$", "^\\d{2}$", "a|b")
KEYS = ("a", "b", "é", "")


def made_up(chance, depth=3):
    def some(**keywords):
        return {key: make() for key, make in keywords.items() if chance.random() < 0.35}

    def one(choices):
        return lambda: chance.choice(choices)

    def inner():
        return made_up(chance, depth - 1)

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def named(names):
        return lambda: {name: inner() for name in chance.sample(names, chance.randint(1, 2))}

    few, number = one((0, 1, 2, 3)), one(NUMBERS)
    match chance.randrange(10 if depth else 5):
        case 0:
            bounds = some(
                minimum=number, maximum=number, exclusiveMinimum=number, exclusiveMaximum=number
            )
            return {"type": chance.choice(("integer", "number"))} | bounds
        case 1:
            return {"type": "string", "maxLength": 4} | some(minLength=few, pattern=one(PATTERNS))
        case 2:
            return {"enum": chance.sample(CONSTANTS, chance.randint(1, 3))}
        case 3:
            return {"const": chance.choice(CONSTANTS)}
        case 4:
            return {"$ref": chance.choice(("#", "#/$defs/a", "#/$defs/a", "#/$defs/b"))}
        case 5:
            return {"type": "array", "items": inner(), "maxItems": 3} | some(
                minItems=few, prefixItems=several
            )
        case 6:
            return {chance.choice(("anyOf", "oneOf", "allOf")): several()}
    return {"type": "object", "properties": named(KEYS)()} | some(
        required=lambda: chance.sample(KEYS, 2),
        additionalProperties=lambda: chance.random() < 0.3 and inner(),
        patternProperties=named(PATTERNS),
        minProperties=few,
        maxProperties=few,
    )


def outcomes(bundle, seed):
    chance = random.Random(seed)
    with edgespec.load(bundle, threads=1) as model:
        while True:
            schema = made_up(chance) | {"$defs": {name: made_up(chance, 1) for name in "ab"}}
            if spoilt := chance.random() < 0.2:
                mutate(schema, chance)
            try:
                settings = {"temperature": 30, "seed": chance.randrange(1000), "max_tokens": 60}
                chunks = model.stream("Hi", json_schema=schema, **settings)
            except edgespec.EdgespecError:
                yield "refused"
                continue
            try:
                result = list(chunks)[-1].result
                if result.finish_reason == "stop" and not spoilt:
                    check(result.text, schema)
            except edgespec.EdgespecError:
                yield "gave up"  # rare: a part that no value fits, which only showed on the way
            except Exception as error:
                raise AssertionError(json.dumps(schema)) from error
            else:
                yield "ran"


def check(text, schema):
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    try:
        jsonschema.Draft202012Validator(exact).validate(json.loads(text, parse_float=Decimal))
    except (RecursionError, InvalidOperation):  # a schema that is its own branch; a vast exponent
        json.loads(text)
