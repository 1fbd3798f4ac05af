"""Reading prompt files: JSON Lines, a JSON array, or plain text."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edgespec.errors import UsageError
from edgespec.files import read_text

MAX_FILE_BYTES = 64 << 20
DEFAULT_CATEGORY = "general"

# Spec-Bench reports its eight MT-bench categories as one.
_CHAT_CATEGORIES = frozenset(
    {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with cat keep their byte order marks
_JSON_START = re.compile(r'\{\s*"|\[\s*[\[{"\]]')


@dataclass(frozen=True)
class Prompt:
    """Either `messages`, for the chat template, or `text`, to be taken as it is."""

    messages: tuple[dict[str, Any], ...] | None = None
    text: str | None = None
    category: str = DEFAULT_CATEGORY
    reference: str | None = None


class _LineError(Exception):
    def __init__(self, text: str, position: int, cause: str) -> None:
        line = text.count("\n", 0, position) + 1
        super().__init__(f"line {line}: {cause}")


def builtin_prompts(name: Literal["calibration", "benchmark"]) -> list[Prompt]:
    if name not in ("calibration", "benchmark"):
        raise UsageError(f'the built-in prompts are "calibration" and "benchmark", not {name!r}')
    return read_prompts(Path(__file__).with_name(f"{name}.jsonl"))


def read_prompts(path: str | Path) -> list[Prompt]:
    """The prompts of a file. In plain text, blank lines divide one prompt from the next."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            # Ctrl-Z is the end-of-file mark of old Windows tools.
            text = read_text(file, str(path), MAX_FILE_BYTES).removesuffix("\x1a")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    try:
        if binary := _BINARY.search(text):
            raise _LineError(text, binary.start(), "this is binary data; save it as UTF-8 text")
        named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if named_json or _JSON_START.match(text, _skip_blank(text, 0)):
            prompts = list(_json_prompts(text))
        else:
            paragraphs = (part.strip() for part in re.split(r"\n[^\S\n]*\n", text))
            prompts = [Prompt(text=paragraph) for paragraph in paragraphs if paragraph]
    except _LineError as error:
        raise UsageError(f"{path}, {error}") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompts")
    return prompts


def _skip_blank(text: str, position: int) -> int:
    blank = _BLANK.match(text, position)
    return blank.end() if blank else position


def _json_prompts(text: str) -> Iterator[Prompt]:
    """Walks the rows one by one, also inside an array, so that an error can name its line."""
    decoder = json.JSONDecoder()
    position = _skip_blank(text, 0)
    in_array = text.startswith("[", position)
    position = _skip_blank(text, position + in_array)
    while position < len(text) and not (in_array and text[position] == "]"):
        try:
            row, end = decoder.raw_decode(text, position)
            yield _prompt_of(row)
        except json.JSONDecodeError as error:
            # A row that is cut short fails on the next line, so name where it began.
            raise _LineError(text, position, f"this row is not JSON: {error}") from None
        except RecursionError:
            raise _LineError(text, position, "this row is nested too deeply") from None
        except ValueError as error:
            raise _LineError(text, position, str(error)) from None
        position = _skip_blank(text, end)
        position = _skip_blank(text, position + text.startswith(",", position))
    if in_array and text[position:].strip() != "]":
        raise _LineError(text, position, "the array must close with ] at the end of the file")


def _prompt_of(row: object) -> Prompt:
    if not isinstance(row, dict):
        raise ValueError('a row must be an object, such as {"prompt": "..."}')
    category = row.get("category")
    if not isinstance(category, str | int | None):
        raise ValueError('"category" must be a string')
    category = ("" if category is None else str(category).strip()) or DEFAULT_CATEGORY
    _refuse_surrogates(category, "category")
    reference = _reference_of(row.get("reference"))
    if (turns := row.get("turns")) is not None:
        if not isinstance(turns, list) or not turns:
            raise ValueError('"turns" must be a list of strings')
        category = "chat" if category in _CHAT_CATEGORIES else category
        return Prompt(_user_says(turns[0], "turns"), None, category, reference)
    if row.get("messages") is not None:
        return Prompt(_messages_of(row["messages"]), None, category, reference)
    if isinstance(row.get("prompt"), list):  # as in preference and instruction data sets
        return Prompt(_messages_of(row["prompt"]), None, category, reference)
    if row.get("prompt") is not None:
        return Prompt(_user_says(row["prompt"], "prompt"), None, category, reference)
    if "prompt" in row and row.get("text") is None:
        raise ValueError('"prompt" is null')
    if row.get("text") is not None:
        return Prompt(None, _text_of(row["text"], "text"), category, reference)
    found = ", ".join(ascii(key[:30]) for key in list(row)[:8]) or "none"
    raise ValueError(f'a row needs "turns", "messages", "prompt" or "text"; its keys are {found}')


def _reference_of(value: object) -> str | None:
    while isinstance(value, list) and value:  # one for each turn, each perhaps with alternatives
        value = value[0]
    if not isinstance(value, str | int | float):
        return None
    _refuse_surrogates(str(value), "reference")
    return str(value) or None


def _user_says(value: object, key: str) -> tuple[dict[str, Any], ...]:
    return ({"role": "user", "content": _text_of(value, key)},)


def _messages_of(value: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(value, list) or not value:
        raise ValueError('"messages" must be a list of {"role", "content"} objects')
    for message in value:
        match message:
            case {"role": str(), "content": str() | list()} | {"role": str(), "tool_calls": list()}:
                _refuse_surrogates(json.dumps(message, ensure_ascii=False), "messages")
            case _:
                raise ValueError('every message needs a "role" and a "content" that is text')
    return tuple(value)


def _text_of(value: object, key: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'"{key}" must hold text, and not be empty')
    _refuse_surrogates(value, key)
    return value


def _refuse_surrogates(text: str, key: str) -> None:
    if _SURROGATE.search(text):
        raise ValueError(f'"{key}" is not valid Unicode: it holds a lone surrogate')


def even_sample(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    """Up to `limit` prompts, with the categories taking turns in their order of appearance.

    Each category's share is evenly spaced through it. None keeps every prompt.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"the prompt limit must be at least 1, not {limit}")
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.category, []).append(prompt)
    every_turn = [(turn, name) for name, group in groups.items() for turn in range(len(group))]
    turns = sorted(every_turn, key=lambda entry: entry[0])[:limit]
    shares = Counter(name for _, name in turns)
    # The middle of each of a category's equal stretches.
    return [
        groups[name][(2 * turn + 1) * len(groups[name]) // (2 * shares[name])]
        for turn, name in turns
    ]
