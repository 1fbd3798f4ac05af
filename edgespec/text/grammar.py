"""Constrains an answer to a JSON schema or a grammar, at every node of a token tree."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError, UsageError, how_to_get
from edgespec.text.contract import Tokenizer, encode_as_text
from edgespec.text.description import (
    Description,
    TokenizerFile,
    read_description,
    release_freed_memory,
)
from edgespec.text.schema import checked_schema

if TYPE_CHECKING:
    from llguidance import LLMatcher

Part = dict[str, Any]  # of a grammar, as llguidance takes it

MAX_GRAMMAR_CHARACTERS = 1 << 17
MAX_GRAMMAR_RULES, MAX_GRAMMAR_GROUPS = 1000, 1000  # llguidance walks them recursively
_LENT_FROM = 100_000  # tokens
_NEEDS = "a schema, a grammar or a forced or strict tool needs"
# Where llguidance's words mean nothing to someone who only wrote a schema.
_CAUSES = {
    "NoExtension": "no JSON value fits it here, as when a $ref leads only to itself",
    "coerce_one_of": "a value might match two branches of its oneOf; use anyOf",
    "circular references": "a $ref leads only to itself, or into an allOf that holds it",
}


class GrammarFactory:
    """Indexes a model's vocabulary, which is slow, so build one a model."""

    def __init__(
        self,
        tokenizer: TokenizerFile | Callable[..., Any],
        vocabulary: int,
        stop_tokens: Iterable[int],
        loaded: Tokenizer | None = None,
    ) -> None:
        """`tokenizer` is a tokenizer.json, or makes an LLTokenizer from that class's keywords.

        Where the vocabulary is large, llguidance borrows `loaded`: its own copy would take 200 MB.
        """
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError as error:
            raise EdgespecError(
                f"{_NEEDS} the serve extra: {how_to_get('serve', 'llguidance')}"
            ) from error
        self._vocabulary = vocabulary
        self._stop_tokens = frozenset(stop_tokens)
        if not self._stop_tokens:
            raise UsageError(f"{_NEEDS} a model that has an end token")
        settings: dict[str, Any] = {"eos_token": sorted(self._stop_tokens)}
        settings["slices"] = LLTokenizer.json_slices()
        try:
            if callable(tokenizer):
                self._tokenizer = tokenizer(n_vocab=vocabulary, **settings)
            elif loaded and loaded.size > _LENT_FROM:
                lent = _Lent(loaded, vocabulary, min(self._stop_tokens))
                self._tokenizer = LLTokenizer(TokenizerWrapper(lent), **settings)
                lent.tokens.clear()
            else:
                text, size = _with_size(read_description(tokenizer))
                self._tokenizer = LLTokenizer(text, n_vocab=max(vocabulary, size), **settings)
        except (ValueError, KeyError) as error:
            raise EdgespecError(f"no grammar can use this model's tokenizer: {error}") from error
        release_freed_memory()

    def json_schema(self, schema: Mapping[str, Any] | str) -> Grammar:
        return self.compile("json_schema", schema_part(schema))

    def compile(self, name: str, *parts: Part) -> Grammar:
        """The first part may name the others, as @part1 and so on. Errors speak of `name`."""
        from llguidance import LLMatcher, LLParserLimits

        source = json.dumps({"grammars": [{"name": f"part{i}", **p} for i, p in enumerate(parts)]})
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some schemas fail only when a token is asked for
        if matcher.is_error():
            raise UsageError(f"{name} is invalid or unsupported: {_cause(matcher)}")
        return Grammar(matcher, self._vocabulary, self._stop_tokens, name)


class _Lent:
    """What llguidance's TokenizerWrapper takes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end
        self.tokens = list(map(tokenizer.token_bytes, range(max(vocabulary, tokenizer.size))))
        # As llguidance reads a tokenizer.json.
        self._controls = frozenset(
            id
            for id, (text, special) in tokenizer.added.items()
            if special or (text.startswith("<") and text.endswith(">"))
        )
        unspelt = [id for id, piece in enumerate(self.tokens) if not piece]
        for id in unspelt:
            self.tokens[id] = b"<[%d]>" % id
        self.special_token_ids = [*self._controls, *unspelt]
        self._bytes = {piece[0]: id for id, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Forced text must stay as it is, whatever the tokenizer would normalise."""
        ids = encode_as_text(self._tokenizer, text.decode(), self._controls)
        if b"".join(map(self._tokenizer.token_bytes, ids)) == text:
            return ids
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _with_size(description: Description) -> tuple[str, int]:
    added = [token["id"] + 1 for token in description.get("added_tokens", ())]
    return json.dumps(description), max([len(description["model"]["vocab"]), *added])


def schema_part(schema: Mapping[str, Any] | str) -> Part:
    """The schema is a dictionary or its JSON text."""
    return {"json_schema": checked_schema(schema)}


def grammar_part(text: str) -> Part:
    """Of a user's GBNF or Lark."""
    from llguidance.gbnf_to_lark import any_to_lark

    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    for count, most, what in (
        (len(text), MAX_GRAMMAR_CHARACTERS, "characters"),
        (
            len(re.findall(r"(?m)::=|^[ \t?!]*[\w.-]+[^:\n]{0,80}:", text)),
            MAX_GRAMMAR_RULES,
            "rules",
        ),
        (text.count("("), MAX_GRAMMAR_GROUPS, "opening parentheses"),
    ):
        if count > most:
            raise UsageError(f"grammar has {count:,} {what}; the most is {most:,}")
    try:
        lark = any_to_lark(text)
    except Exception as error:  # its parser raises plain Exception
        raise UsageError(f"grammar is neither GBNF nor Lark: {error!s:.300}") from error
    if re.search(r"%\s*(json|lark)\b", lark):  # they would escape the checks on schemas
        raise UsageError("grammar cannot hold %json or %lark: use json_schema")
    return {"lark_grammar": lark}


class Grammar:
    """The state of one answer. Only `advance` changes it."""

    def __init__(
        self, matcher: LLMatcher, vocabulary: int, stop_tokens: frozenset[int], name: str
    ) -> None:
        self._matcher, self._name = matcher, name
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocabulary, self._stop_tokens, self._name)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next, [vocabulary]. Once the JSON is whole, only end tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise UsageError(f"{self._name} cannot be followed: {_cause(self._matcher)}")
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise UsageError(f"{self._name} cannot be followed: {_cause(self._matcher)}")

    def filter(self, path: Sequence[int], candidates: Sequence[int]) -> list[int]:
        """The candidates that may follow `path`, in their order. None follow an illegal path."""
        matcher = self._after(path)
        if matcher is None:
            return []
        if forced := matcher.compute_ff_tokens():  # `allowed` admits one spelling of forced text
            return [token for token in candidates if token == forced[0]]
        return [
            token
            for token in candidates
            if (
                matcher.is_accepting()
                if token in self._stop_tokens
                else 0 <= token < self._vocabulary and matcher.validate_tokens([token])
            )
        ]

    def forced(self, path: Sequence[int]) -> list[int]:
        """The run of tokens after `path` in which the grammar leaves no choice."""
        matcher = self._after(path)
        return [] if matcher is None else matcher.compute_ff_tokens()

    def _after(self, path: Sequence[int]) -> LLMatcher | None:
        # Work on a copy: it takes microseconds, and a matcher never leaves an error.
        if not self._stop_tokens.isdisjoint(path):
            return None
        matcher = self._matcher.deep_copy()
        return matcher if matcher.try_consume_tokens(list(path)) == len(path) else None


def _cause(matcher: LLMatcher) -> str:
    text = " ".join(matcher.get_error().split())
    plain = (ours for theirs, ours in _CAUSES.items() if theirs in text)
    return next(plain, text.removesuffix(" <non-verbose/>")[:300])
