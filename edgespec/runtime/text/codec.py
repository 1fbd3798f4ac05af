"""From a user's prompt to the tokens that a model reads."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from edgespec.bundle.manifest import Bundle
from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.text.template import ChatTemplate
from edgespec.runtime.text.tokenizer import Tokenizer, check_unicode, load_tokenizer


class TextCodec:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, stop_tokens: Iterable[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.stop_tokens = tuple(stop_tokens)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> TextCodec:
        text = bundle.manifest.text
        template = None
        if text.chat_template is not None:
            path = bundle.folder / text.chat_template
            try:
                template = ChatTemplate(path.read_text(encoding="utf-8-sig"), text.special_tokens)
            except (OSError, UnicodeError) as error:
                raise EdgespecError(f"cannot read the chat template {path}: {error}") from error
        return cls(load_tokenizer(bundle.folder / text.tokenizer), template, text.stop_tokens)

    def encode_prompt(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """A string is one user message, or with `raw` the very text to continue."""
        if not raw:
            tokens = self._encode_chat(prompt, tools)
        elif not isinstance(prompt, str):
            raise UsageError("a raw prompt must be a string, not a list of messages")
        elif tools:
            raise UsageError("tools need the chat template, so they cannot go with a raw prompt")
        else:
            tokens = self._encode_raw(prompt)
        if not tokens:
            raise UsageError("the prompt is empty")
        return tokens

    def _encode_raw(self, text: str) -> list[int]:
        check_unicode(text)
        tokens = self.tokenizer.encode(text, True)
        doubled = len(tokens) > 1 and tokens[0] == tokens[1]
        if doubled and self.tokenizer.encode("", True)[:1] == tokens[:1]:
            del tokens[0]  # the text already began with the begin token
        return tokens

    def _encode_chat(self, prompt: object, tools: object) -> list[int]:
        messages = _checked_messages(prompt)
        if self.template is None:
            raise UsageError(
                "this model has no chat template: use raw=True (--raw) to continue plain text"
            )
        definitions = _plain_objects(tools, "tools") if tools else None
        text = self.template.render(messages, definitions)
        if definitions and not _shows_tools(self.template, messages, text):
            raise UsageError("this model's chat template does not support tools")
        check_unicode(text)
        # The template writes the begin token itself, where the model wants one.
        return self.tokenizer.encode(text, False)


def _shows_tools(template: ChatTemplate, messages: list[dict[str, Any]], rendered: str) -> bool:
    try:
        return template.render(messages) != rendered
    except EdgespecError:
        return True  # it cannot do without them


def _checked_messages(prompt: object) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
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
    try:
        plain: list[dict[str, Any]] = json.loads(json.dumps([dict(item) for item in value]))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} must hold only JSON values: {error}") from error
    return plain
