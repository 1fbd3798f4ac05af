"""What one answer is asked to do: its prompt's tokens, and the rules that it must keep."""

import contextlib
import numbers
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.settings import Settings
from edgespec.sources import Source
from edgespec.text.codec import PromptTooLong
from edgespec.text.contract import encode_as_text
from edgespec.text.conversation import Conversation
from edgespec.text.grammar import Grammar, GrammarFactory, Part, grammar_part, schema_part
from edgespec.text.guide import Guide, Rules
from edgespec.text.markers import Markers, Stage
from edgespec.text.reading import Reader, reader
from edgespec.text.tool_calls import Functions
from edgespec.text.tools import call_rule, functions_of

_PROMPT_END_TOKENS = 32  # that may hold a thought's tag
_ANY_PROSE = r"/ ?[^{\s](.|\n)*/"


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    settings: Settings
    markers: Markers
    stage: Stage
    functions: Functions
    rules: Rules | None  # None if it is free

    def guide(self) -> Guide | None:
        rules = self.rules
        if rules and (self.stage != "answer" or rules.answer or rules.call):
            return Guide(rules, self.stage)
        return None

    def reader(self) -> Reader:
        return reader(self.markers, self.stage, self.functions)


class Requests:
    """Makes a model's requests. All that can be refused is refused here, before any pass."""

    def __init__(self, source: Source) -> None:
        self._source, self._codec = source, source.codec

    def make(self, prompts: Iterable[Any], settings: Settings, context: int) -> list[Request]:
        self.checked_tokens(list(settings.biases) or [0], None, "logit_bias's token ids")
        encoded = [(prompt, self.encode(prompt, settings, context)) for prompt in prompts]
        functions = functions_of(settings.tools, settings.tool_choice)
        markers = Markers() if settings.raw else self._codec.markers
        rules = self._rules(settings, markers, functions)
        return [
            Request(tokens, settings, markers, self._stage(p, tokens, settings), functions, rules)
            for p, tokens in encoded
        ]

    def encode(self, prompt: Any, settings: Settings, context: int | None) -> list[int]:
        is_chat = isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt[:1])
        if settings.raw and not isinstance(prompt, str) and not is_chat:
            return self.checked_tokens(prompt, context)
        return self._codec.encode_prompt(
            prompt,
            raw=settings.raw,
            tools=settings.tools,
            context=context,
            thinking=settings.thinking,
            arguments=settings.template_arguments,
            continues=settings.continue_final_message,
            must_call=settings.tool_choice != "auto",
        )

    def continuations(self, given: object, raw: bool, room: int) -> list[list[int]]:
        """Each is text or ids, of at most `room` tokens."""
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
            raise UsageError("continuations must be a list of strings, or of lists of token ids")
        encoded = []
        for each in given:
            tokens = self._following(each, raw, room) if isinstance(each, str) else each
            is_empty = isinstance(tokens, Sized) and not len(tokens)
            encoded.append([] if is_empty else self.checked_tokens(tokens, None, "continuations"))
            if len(encoded[-1]) > room:
                raise UsageError(
                    f"a continuation has {len(encoded[-1]):,} tokens, and the context has room "
                    f"for {room:,} after the prompt"
                )
        return encoded

    def _following(self, text: str, raw: bool, room: int) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        codec, tokenizer = self._codec, self._codec.tokenizer
        codec.check_size(text, max(room, 1))

        def encode(part: str) -> list[int]:
            return encode_as_text(tokenizer, part, frozenset() if raw else codec.control_tokens)

        def spells_it(ids: list[int]) -> bool:
            return b"".join(map(tokenizer.token_bytes, ids)) == text.encode()

        if spells_it(alone := encode(text)):
            return alone
        later = encode(f"\n{text}")[len(encode("\n")) :]
        return later if spells_it(later) else alone

    def checked_tokens(
        self, token_ids: object, context: int | None, what: str = "token ids"
    ) -> list[int]:
        if not isinstance(token_ids, Iterable) or isinstance(token_ids, str | bytes):
            raise UsageError(f"{what} must be a list of whole numbers")
        tokens, vocabulary = list(token_ids), self._source.facts.vocabulary
        if not tokens:
            raise UsageError("the prompt is empty")
        if context is not None and len(tokens) > context:
            raise PromptTooLong(len(tokens), context)
        for token in tokens:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
                raise UsageError(f"{what} run from 0 to {vocabulary - 1}; {token!r:.40} is none")
        return [int(token) for token in tokens]

    @cached_property
    def _grammars(self) -> GrammarFactory:
        return self._source.grammar_factory()

    def _stage(self, prompt: Any, tokens: list[int], settings: Settings) -> Stage:
        if settings.raw:
            return "answer"
        end = b"".join(map(self._codec.tokenizer.token_bytes, tokens[-_PROMPT_END_TOKENS:]))
        begun = ""
        if settings.continue_final_message:
            begun = Conversation.checked(prompt[-1:]).messages[0]["content"]
        return self._codec.markers.stage_after(end.decode(errors="replace"), begun)

    def _rules(self, settings: Settings, markers: Markers, functions: Functions) -> Rules | None:
        must_call, budget = settings.tool_choice != "auto", settings.thinking_budget
        if settings.thinking is False and markers.thinks:  # not every template has a switch
            budget = 0
        answer, parts = None, list[Part]()
        if not must_call and (settings.json_schema, settings.grammar) != (None, None):
            grammars = self._grammars  # first, as it says what to install
            name, part = _answer_part(settings)
            answer, parts = grammars.compile(name, part), [part]
        call = self._call(functions, markers, must_call, parts) if functions else None
        if call and not markers.call[0]:
            answer, call = call, None
        if budget is None and not answer and not call and not (functions and markers.thinks):
            return None
        codec, vocabulary = self._codec, self._source.facts.vocabulary
        stops = frozenset(codec.stop_tokens)
        return Rules(
            markers,
            codec.tokenizer,
            vocabulary,
            stops,
            budget,
            answer,
            call,
            must_call,
            bool(functions),
        )

    def _call(
        self, functions: Functions, markers: Markers, must_call: bool, answer: list[Part]
    ) -> Grammar | None:
        def compiled(all_strict: bool) -> Grammar:
            grammars, parts = self._grammars, []
            rule = call_rule(functions, markers, all_strict=all_strict)
            if not markers.call[0] and not must_call:
                # With no tags, a call is one of the forms that the answer may take.
                rule, parts = f"{'@part1' if answer else _ANY_PROSE} | {rule}", answer
            start = {"lark_grammar": f"start: {rule}"}
            return grammars.compile("a tool's json_schema", start, *parts)

        if markers.writes_json and not must_call:
            # Small models make up arguments. Where its schemas allow, every call is held to them.
            with contextlib.suppress(EdgespecError, ImportError):  # llguidance is an extra
                return compiled(all_strict=True)
        is_strict = any(function.get("strict") for function in functions.values())
        return compiled(all_strict=must_call) if must_call or answer or is_strict else None


def _answer_part(settings: Settings) -> tuple[str, Part]:
    if settings.grammar is not None:
        return "grammar", grammar_part(settings.grammar)
    assert settings.json_schema is not None
    return "json_schema", schema_part(settings.json_schema)
