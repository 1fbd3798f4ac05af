"""Constrains an answer to a JSON schema, at every node of a token tree."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError, UsageError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarFactory:
    """Indexes a model's vocabulary, which is slow, so build one a model."""

    def __init__(
        self,
        tokenizer: str | Path | Callable[..., Any],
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
            description = json.loads(Path(tokenizer).read_bytes())
            description.update(truncation=None, padding=None)  # they would cut forced text
            added = [token["id"] + 1 for token in description.get("added_tokens", ())]
            self._tokenizer = LLTokenizer(
                json.dumps(description),
                n_vocab=max(vocabulary, len(description["model"]["vocab"]), *added),
                **settings,
            )
        except (OSError, ValueError, KeyError) as error:
            raise EdgespecError(
                f"json_schema cannot use this model's tokenizer: {error}"
            ) from error

    def json_schema(self, schema: Mapping[str, Any] | str) -> Grammar:
        """A grammar at the start of an answer. The schema is a dictionary or its JSON text."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            if not isinstance(parsed, Mapping):
                raise TypeError("it must be a JSON object")
            # One fixed layout: a small model cannot lose itself in whitespace, and all that lies
            # between two values is forced. It replaces any options in the schema, since those
            # can also switch checks off.
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            source = LLMatcher.grammar_from_json_schema(
                json.dumps({**parsed, "x-guidance": layout}, allow_nan=False)
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"json_schema is not a valid schema: {error}") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if matcher.is_error():
            raise UsageError(f"json_schema is invalid or unsupported: {_cause(matcher)}")
        return Grammar(matcher, self._vocabulary, self._stop_tokens)


class Grammar:
    """The state of one answer. Only `advance` changes it."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens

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
    return " ".join(matcher.get_error().split())[:300]
