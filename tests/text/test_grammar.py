import json
import random
import sys

import jsonschema
import numpy as np
import pytest
from tiny_tokenizers import BEGIN, END, write_byte_level, write_sentencepiece

from edgespec.errors import EdgespecError, UsageError
from edgespec.integrity import OpenFile
from edgespec.text.grammar import GrammarFactory
from edgespec.text.tokenizer import load_tokenizer

VOCABULARY = 300  # padded past both tokenizers
SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"type": "string", "maxLength": 5},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
        "tags": {"type": "array", "items": {"enum": ["ab", "abc", None]}, "maxItems": 3},
    },
    "required": ["label", "count"],
    "additionalProperties": False,
}


@pytest.fixture(params=[write_byte_level, write_sentencepiece])
def path(request, tmp_path):
    return request.param(tmp_path)


@pytest.fixture(params=["its own tokenizer", "a lent one"])
def factory(path, request, monkeypatch):
    monkeypatch.setattr("edgespec.text.grammar._LENT_FROM", 0)
    loaded = load_tokenizer(path) if request.param == "a lent one" else None
    return GrammarFactory(OpenFile(path), VOCABULARY, [END, BEGIN], loaded)


def random_answer(grammar, seed):
    """Tokens up to and including an end token, and what was allowed before each."""
    rng, tokens, choices = random.Random(seed), [], []
    while not tokens or tokens[-1] not in (END, BEGIN):
        mask = grammar.allowed()
        assert (mask.shape, mask.dtype) == ((VOCABULARY,), np.bool_)
        choices.append(np.flatnonzero(mask).tolist())
        tokens.append(rng.choice(choices[-1]))
        grammar.advance(tokens[-1])
        assert len(tokens) < 200
    return tokens, choices


def test_any_allowed_answer_validates_and_ends(factory, path):
    tokenizer = load_tokenizer(path)
    for seed in range(30):
        tokens, choices = random_answer(factory.json_schema(SCHEMA), seed)
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), SCHEMA)
        assert choices[-1] == [BEGIN, END]
        assert max(map(max, choices)) < tokenizer.size


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "integer", "minimum": 0, "maximum": 999}])
def test_looking_ahead_agrees_with_advancing_and_changes_nothing(factory, schema):
    for seed in range(5):
        tokens, choices = random_answer(factory.json_schema(schema), seed)
        grammar = factory.json_schema(schema)
        for done, token in enumerate(tokens):
            for end in range(done, min(done + 3, len(tokens))):
                ahead = tokens[done:end]
                assert grammar.filter(ahead, range(VOCABULARY + 5)) == choices[end]
                forced = grammar.forced(ahead)
                assert [[t] for t in forced] == choices[end : end + len(forced)]
            assert np.flatnonzero(grammar.allowed()).tolist() == choices[done]
            grammar.advance(token)


def test_a_required_key_is_forced(factory, path):
    forced = factory.json_schema(json.dumps(SCHEMA)).forced([])
    assert load_tokenizer(path).decode(forced).startswith('{"label"')


def test_nothing_follows_an_illegal_or_finished_path(factory, path):
    tokens, _ = random_answer(factory.json_schema(SCHEMA), 0)
    grammar = factory.json_schema(SCHEMA)
    illegal = load_tokenizer(path).encode("c", False)[-1]
    for ahead in ([illegal], [10**6], tokens):
        assert grammar.filter(ahead, range(VOCABULARY)) == grammar.forced(ahead) == []
    assert grammar.allowed().any()
    with pytest.raises(UsageError, match="cannot be followed"):
        grammar.advance(illegal)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not a valid schema"),
        ([1], "JSON object"),
        ({"const": {1}}, "not a valid schema"),
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_bad_schemas_are_refused(factory, schema, cause):
    with pytest.raises(UsageError, match=cause):
        factory.json_schema(schema)


def test_a_missing_package_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(EdgespecError, match=r"\.\[serve\]"):
        GrammarFactory(OpenFile(path), VOCABULARY, [END])
