"""From a user's prompt to the tokens that a model reads."""

from __future__ import annotations

import io
import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError, UsageError
from edgespec.text.chat import ChatFormat
from edgespec.text.contract import Tokenizer, check_unicode
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

MAX_MESSAGES = 10_000
MAX_CHARACTERS = 16 << 20
MAX_NESTING = 100
_COUNTED_CHARACTERS = 1 << 14  # at a time
_TOKENS_A_CUT = 16  # more than cutting a text in two can add
Messages = list[dict[str, str]]


class PromptTooLong(UsageError):
    def __init__(self, tokens: object, context: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the context holds {context}")


class TextCodec:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        stop_tokens: Iterable[int],
        rows: int | None = None,
    ) -> None:
        """`rows` are those of the model's embedding, which may lack some added tokens."""
        self.tokenizer, self.template = tokenizer, template
        self.chat = ChatFormat(tokenizer, template) if template else None
        self._listed_stops, self.rows = tuple(stop_tokens), rows or tokenizer.size

    @classmethod
    def from_bundle(cls, bundle: Bundle, model: StoredModel | None = None) -> TextCodec:
        model = model or bundle.manifest.target
        text, rows = bundle.manifest.text_of(model), model.architecture.vocabulary
        template = None
        if text.chat_template is not None:
            file = bundle.file(text.chat_template)
            try:
                source = io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig").read()
            except UnicodeError as error:
                raise EdgespecError(f"cannot read the chat template {file.path}: {error}") from None
            template = ChatTemplate(source, text.special_tokens)
        return cls(load_tokenizer(bundle.file(text.tokenizer)), template, text.stop_tokens, rows)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """Fine-tunes often end a turn with a token that none of their files lists."""
        ends = [token for token in (self.chat.turn_ends if self.chat else ()) if token < self.rows]
        return tuple(dict.fromkeys([*self._listed_stops, *ends]))

    @property
    def control_tokens(self) -> frozenset[int]:
        return frozenset({*self.tokenizer.special_ids, *self.stop_tokens})

    def encode_prompt(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        context: int | None = None,
    ) -> list[int]:
        """A string is one user message, or with `raw` the very text to continue.

        A prompt that does not fit the `context` is refused before much of it has been read.
        """
        if not raw:
            tokens = self._encode_chat(prompt, tools, context)
        elif not isinstance(prompt, str):
            raise UsageError("a raw prompt must be a string, not a list of messages")
        elif tools:
            raise UsageError("tools need the chat template, so they cannot go with a raw prompt")
        else:
            tokens = self._encode_raw(prompt, context)
        if not tokens:
            raise UsageError("the prompt is empty")
        if context is not None and len(tokens) > context:
            raise PromptTooLong(len(tokens), context)
        if (highest := max(tokens)) >= self.rows:
            name = self.tokenizer.token_bytes(highest).decode(errors="replace")
            raise UsageError(
                f"the prompt holds the token {name!r:.60}, which the model has no row for"
            )
        return tokens

    def fits(self, messages: Sequence[Mapping[str, Any]], tokens: int) -> bool:
        try:
            return len(messages) <= MAX_MESSAGES and bool(
                self.encode_prompt(messages, context=tokens)
            )
        except PromptTooLong:
            return False

    def _encode_raw(self, text: str, context: int | None) -> list[int]:
        self._check_size(text, context)
        # Of the tokenizer's frame only the opening is wanted: an end token would close the prompt.
        framed, bare = (self.tokenizer.encode("a", flag) for flag in (True, False))
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        tokens = self.tokenizer.encode(text, False)
        return tokens if tokens[:start] == framed[:start] else framed[:start] + tokens

    def _encode_chat(self, prompt: object, tools: object, context: int | None) -> list[int]:
        messages = _checked_messages(prompt)
        if self.template is None or self.chat is None:
            raise UsageError(
                "this model has no chat template: use raw=True (--raw) to continue plain text"
            )
        definitions = _plain_objects(tools, "tools") if tools else None
        text = self.template.render(messages, definitions)
        self._check_size(text, context)
        if definitions and not _shows_tools(self.template, messages, text):
            raise UsageError("this model's chat template does not support tools")
        if (shown := self.chat.all_shown(messages, definitions)) != messages:
            messages, text = shown, self.template.render(shown, definitions)
            self._check_size(text, context)
        return self.chat.encode(text, messages, definitions)

    def _check_size(self, text: str, context: int | None) -> None:
        """Tokenizers take hundreds of bytes a character, so a long text is counted in pieces."""
        _check_length(text)
        check_unicode(text)
        if context is None or len(text) <= max(context, _COUNTED_CHARACTERS):
            return
        least = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            piece = text[start : start + _COUNTED_CHARACTERS]
            least += len(self.tokenizer.encode(piece, False)) - _TOKENS_A_CUT
            if least > context:
                raise PromptTooLong(f"over {least}", context)


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"the prompt has {len(text):,} characters; the most is {MAX_CHARACTERS:,}")


def check_count(entries: Sequence[object], what: str) -> None:
    if len(entries) > MAX_MESSAGES:
        raise UsageError(f"{what} has {len(entries):,} entries; the most is {MAX_MESSAGES:,}")


def check_nesting(value: object, what: str) -> None:
    """Once, so that no code that walks a schema or a message can run out of stack."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(n.values() if isinstance(n, dict) else n for n in level)
        level = [child for child in children if child and isinstance(child, dict | list)]
    if level:
        raise UsageError(f"{what} is nested more than {MAX_NESTING} deep")


def _shows_tools(template: ChatTemplate, messages: list[dict[str, Any]], rendered: str) -> bool:
    try:
        return template.render(messages) != rendered
    except EdgespecError:
        return True  # it cannot do without them


def _checked_messages(prompt: object) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        _check_length(prompt)
        return [{"role": "user", "content": prompt}]
    messages = _plain_objects(prompt, "a prompt that is not a string")
    if not messages:
        raise UsageError("the prompt is empty: it has no messages")
    for number, message in enumerate(messages, 1):
        if not isinstance(message.get("role"), str) or not message["role"]:
            raise UsageError(f'message {number} needs a "role", such as "user"')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list):
            content = "\n".join(_text_of_part(part, number) for part in content)
        if not isinstance(content, str):
            raise UsageError(f'message {number} needs a "content" that is text')
        message["content"] = content
    # Templates test whether a key is there, and would print a null as "None".
    return [{key: value for key, value in m.items() if value is not None} for m in messages]


def _text_of_part(part: object, number: int) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise UsageError(f"message {number} has a part that is not text; only text is supported")


def _plain_objects(value: object, what: str) -> list[dict[str, Any]]:
    """A copy made of JSON types only, so that a template can call no method of the caller's."""
    if not isinstance(value, Sequence) or not all(isinstance(item, Mapping) for item in value):
        raise UsageError(f"{what} must be a list of dictionaries")
    check_count(value, what)
    try:
        _check_length(text := json.dumps([dict(item) for item in value], ensure_ascii=False))
        plain: list[dict[str, Any]] = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} must hold only JSON values: {error}") from error
    check_nesting(plain, what)
    return plain


def latest_turns(codec: TextCodec, opening: Messages, turns: Messages, tokens: int) -> Messages:
    """As many of the last exchanges as fit after the opening. The last question always stays."""
    starts = range(0, len(turns) - 1, 2)
    dropped = bisect_left(starts, True, key=lambda i: codec.fits(opening + turns[i:], tokens))
    return turns[2 * dropped :]
