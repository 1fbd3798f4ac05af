"""Constrains an answer to a JSON schema, at every node of a token tree."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError, UsageError
from edgespec.text.description import TokenizerFile, read_description
from edgespec.text.schema import grammar_source

if TYPE_CHECKING:
    from llguidance import LLMatcher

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
    ) -> None:
        """`tokenizer` is a tokenizer.json, or makes an LLTokenizer from that class's keywords."""
        try:
            from llguidance import LLTokenizer
        except ImportError as error:
            raise EdgespecError(
                "json_schema needs the serve extra: in edgespec's checkout, pip install '.[serve]'"
            ) from error
        self._vocabulary = vocabulary
        self._stop_tokens = frozenset(stop_tokens)
        if not self._stop_tokens:
            raise UsageError("json_schema needs a model that has an end token")
        settings: dict[str, Any] = {"eos_token": sorted(self._stop_tokens)}
        settings["slices"] = LLTokenizer.json_slices()
        try:
            if callable(tokenizer):
                self._tokenizer = tokenizer(n_vocab=vocabulary, **settings)
                return
            description = read_description(tokenizer)
            added = [token["id"] + 1 for token in description.get("added_tokens", ())]
            self._tokenizer = LLTokenizer(
                json.dumps(description),
                n_vocab=max(vocabulary, len(description["model"]["vocab"]), *added),
                **settings,
            )
        except (ValueError, KeyError) as error:
            raise EdgespecError(
                f"json_schema cannot use this model's tokenizer: {error}"
            ) from error

    def json_schema(self, schema: Mapping[str, Any] | str) -> Grammar:
        """A grammar at the start of an answer. The schema is a dictionary or its JSON text."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar_source(schema), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some schemas fail only when a token is asked for
        if matcher.is_error():
            raise UsageError(f"json_schema is invalid or unsupported: {_cause(matcher)}")
        return Grammar(matcher, self._vocabulary, self._stop_tokens)


class Grammar:
    """The state of one answer. Only `advance` changes it."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._vocabulary, self._stop_tokens)

    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next, [vocabulary]. Once the JSON is whole, only end tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise UsageError(f"json_schema cannot be followed: {_cause(self._matcher)}")
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise UsageError(f"json_schema cannot be followed: {_cause(self._matcher)}")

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
