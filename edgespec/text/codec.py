"""From a user's prompt to the tokens that a model reads."""

from __future__ import annotations

import io
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.errors import EdgespecError, UsageError
from edgespec.text.chat import ChatFormat
from edgespec.text.contract import Tokenizer, check_unicode
from edgespec.text.conversation import MAX_MESSAGES, Conversation, check_length
from edgespec.text.habits import shaped
from edgespec.text.markers import MESSAGE_END, Markers
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer

SAMPLING_DEFAULTS = {  # that a model may give, each with its range
    "temperature": (0, 1000),
    "top_k": (0, 1 << 31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
}
_THINKING_VARIABLES = ("enable_thinking", "thinking")
_COUNTED_CHARACTERS = 1 << 14  # at a time
_TOKENS_A_CUT = 16  # more than cutting a text in two can add
_ANY_DAY = datetime(2025, 7, 15, 12)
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
        sampling: Mapping[str, object] | None = None,
    ) -> None:
        """`rows` are those of the model's embedding, which may lack some added tokens.

        `sampling` is what the model's makers advise.
        """
        self.sampling = usable_sampling(sampling or {})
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
        tokenizer = load_tokenizer(bundle.file(text.tokenizer))
        return cls(tokenizer, template, text.stop_tokens, rows, text.sampling)

    @cached_property
    def undated(self) -> TextCodec:
        """Its template writes the same date on any day, so that an export can be repeated."""
        template = self.template
        if template is None or "strftime_now" not in template.source:
            return self
        template = ChatTemplate(template.source, template.special_tokens, _ANY_DAY)
        return TextCodec(self.tokenizer, template, self._listed_stops, self.rows, self.sampling)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """Fine-tunes often end a turn with a token that none of their files lists."""
        ends = [token for token in (self.chat.turn_ends if self.chat else ()) if token < self.rows]
        stops = dict.fromkeys([*self._listed_stops, *ends])
        # In harmony this ends a thought, and the turn goes on.
        within = self.tokenizer.encode(MESSAGE_END, False) if self.markers.is_harmony else ()
        return tuple(token for token in stops if token not in within)

    @property
    def markers(self) -> Markers:
        return self.chat.markers if self.chat else Markers()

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
        thinking: bool | None = None,
        arguments: Mapping[str, Any] | None = None,
        continues: bool = False,
        must_call: bool = False,
    ) -> list[int]:
        """A string is one user message, or with `raw` the very text to continue.

        A prompt that does not fit the `context` is refused before much of it has been read. If the
        answer `must_call` a tool, its grammar sees to that, so the template need not know tools.
        """
        if not raw:
            switch = {} if thinking is None else dict.fromkeys(_THINKING_VARIABLES, thinking)
            conversation = Conversation.checked(
                prompt, tools, {**(arguments or {}), **switch}, continues
            )
            tokens = self._encode_chat(conversation, context, not must_call)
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
        self.check_size(text, context)
        # Of the tokenizer's frame only the opening is wanted: an end token would close the prompt.
        framed, bare = (self.tokenizer.encode("a", flag) for flag in (True, False))
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        tokens = self.tokenizer.encode(text, False)
        return tokens if tokens[:start] == framed[:start] else framed[:start] + tokens

    def _encode_chat(
        self, conversation: Conversation, context: int | None, needs_tools: bool
    ) -> list[int]:
        if self.template is None or self.chat is None:
            raise UsageError(
                "this model has no chat template: use raw=True (--raw) to continue plain text"
            )
        conversation = shaped(conversation, self.markers, self.template.source)
        text = conversation.render(self.template)
        self.check_size(text, context)
        if conversation.tools and needs_tools and not self.chat.shows_tools(conversation, text):
            raise UsageError("this model's chat template does not support tools")
        if (shown := self.chat.all_shown(conversation)) != conversation:
            text = shown.render(self.template)
            self.check_size(text, context)
        return self.chat.encode(text, shown)

    def check_size(self, text: str, context: int | None) -> None:
        """Tokenizers take hundreds of bytes a character, so a long text is counted in pieces."""
        check_length(text)
        check_unicode(text)
        if context is None or len(text) <= max(context, _COUNTED_CHARACTERS):
            return
        least = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            piece = text[start : start + _COUNTED_CHARACTERS]
            least += len(self.tokenizer.encode(piece, False)) - _TOKENS_A_CUT
            if least > context:
                raise PromptTooLong(f"over {least}", context)


def usable_sampling(given: Mapping[str, object]) -> dict[str, float]:
    """Advice that is out of range is passed over, since the model runs well without it."""
    return {
        name: int(value) if name == "top_k" else round(float(value), 6)
        for name, (least, most) in SAMPLING_DEFAULTS.items()
        if isinstance(value := given.get(name), int | float) and least <= value <= most
    }


def latest_turns(codec: TextCodec, opening: Messages, turns: Messages, tokens: int) -> Messages:
    """As many of the last exchanges as fit after the opening. The last question always stays."""
    starts = range(0, len(turns) - 1, 2)
    dropped = bisect_left(starts, True, key=lambda i: codec.fits(opening + turns[i:], tokens))
    return turns[2 * dropped :]
