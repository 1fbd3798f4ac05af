"""What a checkpoint says about text: its tokenizer, special and stop tokens, and chat template."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edgespec.errors import MALFORMED, EdgespecError
from edgespec.export.hf.settings import Settings, read_json, read_text
from edgespec.text.codec import TextCodec, usable_sampling
from edgespec.text.description import (
    LARGE_VOCABULARY,
    Description,
    InMemory,
    TokenizerFile,
    join_merges,
    read_description,
    rewritten,
)
from edgespec.text.markers import MESSAGE_END, is_harmony
from edgespec.text.template import with_tool_template

# Several chat models end a turn with one of these and list only the end of text as a stop.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<turn|>")
# These end an answer that waits for a tool's result, in Gemma 4 and in harmony.
_CALL_ENDS = ("<|tool_response>", "<|call|>")

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")


def read_tokenizer_file(folder: Path) -> TokenizerFile:
    """tokenizer.json, with the tokens that transformers adds to it from the files beside it."""
    path = folder / "tokenizer.json"
    saved = InMemory(path, read_text(path).encode())
    as_saved, description = read_json(path), read_description(saved)
    try:
        _add_tokens(description, _listed_tokens(folder))
        if "merges" in (model := description["model"]) and len(model["vocab"]) > LARGE_VOCABULARY:
            join_merges(description)
    except MALFORMED as error:
        raise EdgespecError(f"{path} or tokenizer_config.json has unreadable tokens") from error
    return saved if description == as_saved else rewritten(saved, description)


def _listed_tokens(folder: Path) -> Iterator[dict[str, Any]]:
    """In the order in which transformers numbers those that are new."""
    decoder = Settings.of_optional(folder / "tokenizer_config.json").section("added_tokens_decoder")
    yield from (decoder.values[id] for id in sorted(decoder.values, key=int))
    if not decoder.values:
        older = Settings.of_optional(folder / "added_tokens.json").values
        yield from ({"content": text} for text in sorted(older, key=older.__getitem__))
    named = list(read_special_tokens(folder).values())
    for config in (Settings.of_optional(folder / name).values for name in _CONFIGS):
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = config.get(key) or []
            named += map(_text_of, more.values() if isinstance(more, dict) else more)
    yield from ({"content": text, "special": True, "named": True} for text in named)


def _add_tokens(description: Description, listed: Iterable[dict[str, Any]]) -> None:
    known = _vocabulary(description)
    added = {token["content"]: token for token in description.get("added_tokens") or ()}
    size = max([*known.values(), *(token["id"] for token in added.values())]) + 1
    for token in (token for token in listed if token["content"]):
        text = token["content"]
        # Being named changes no token that is there: a pad token may be a word that answers need.
        if token.get("named") and (text in added or (text in known and text[0] not in "<[")):
            continue
        if text not in added:
            added[text] = {"id": known.get(text, size), "content": text}
            added[text] |= dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")}
            size += text not in known
        added[text] |= {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
    description["added_tokens"] = list(added.values())


def _vocabulary(description: Description) -> dict[str, int]:
    listed = description["model"]["vocab"]
    if isinstance(listed, list):  # Unigram: [token, score] in order of id
        return {token: index for index, (token, _) in enumerate(listed)}
    return dict(listed)


def read_token_ids(file: TokenizerFile, vocabulary: int) -> dict[str, int]:
    """Token -> id, but for added tokens that the model has no row for (Gemma 3's image token)."""
    description = read_description(file)
    try:
        listed = _vocabulary(description)
        highest = max(listed.values())
        added = {entry["content"]: entry["id"] for entry in description.get("added_tokens") or ()}
        ids = {token: index for token, index in (listed | added).items() if index < vocabulary}
    except MALFORMED as error:
        raise EdgespecError(f"{file.path} has no readable vocabulary") from error
    if highest >= vocabulary:
        raise EdgespecError(f"{file.path} has ids up to {highest}, but vocab_size is {vocabulary}")
    return ids


def check_rows(codec: TextCodec, vocabulary: int, end_token: str | None, where: object) -> None:
    """A special token that no prompt or answer needs may lack its row, as pad tokens often do."""
    framing = codec.chat.framing if codec.chat else frozenset()
    for id, (text, special) in sorted(codec.tokenizer.added.items()):
        if id >= vocabulary and (not special or id in framing or text == end_token):
            raise EdgespecError(
                f"{where}: the added token {text!r:.60} has the id {id}, but the embedding has "
                f"only {vocabulary} rows; was resize_token_embeddings left out?"
            )


def read_special_tokens(folder: Path) -> dict[str, str]:
    tokens = {}
    for name in _CONFIGS:
        for key, value in Settings.of_optional(folder / name).values.items():
            if key.endswith("_token") and isinstance(text := _text_of(value), str):
                tokens[key] = text
    return dict(sorted(tokens.items()))


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def read_chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        tool_use = read_text(folder / TOOL_TEMPLATE) if (folder / TOOL_TEMPLATE).exists() else None
        return with_tool_template(read_text(folder / "chat_template.jinja"), tool_use)
    for name in ("tokenizer_config.json", "chat_template.json"):
        settings = Settings.of_optional(folder / name)
        if not settings.has("chat_template"):
            continue
        given = settings.values["chat_template"]
        named = {"default": given}
        if isinstance(given, list):
            named = {str(e.get("name")): e.get("template") for e in given if isinstance(e, dict)}
        default, tool_use = named.get("default"), named.get("tool_use")
        if not isinstance(default, str) or not isinstance(tool_use, str | None):
            raise settings.refusal("chat_template", "it must be text, or list one named default")
        return with_tool_template(default, tool_use)
    return None


def read_sampling(folder: Path) -> dict[str, float]:
    given = Settings.of_optional(folder / "generation_config.json").values
    greedy = {"temperature": 0} if given.get("do_sample") is False else {}
    return usable_sampling({**given, **greedy})


def read_stop_tokens(
    folder: Path, configs: Iterable[Settings], ids: dict[str, int], vocabulary: int
) -> tuple[int, ...]:
    stops: list[int] = []
    for settings in (Settings.of_optional(folder / "generation_config.json"), *configs):
        if settings.has("eos_token_id"):
            value = settings.values["eos_token_id"]
            listed = value if isinstance(value, list) else [value]
            if any(type(token) is not int or not 0 <= token < vocabulary for token in listed):
                raise settings.refusal("eos_token_id", f"ids must be below {vocabulary}")
            stops += listed
    template = read_chat_template(folder) or ""
    texts = [read_special_tokens(folder).get("eos_token")]
    texts += [text for text in (*TURN_ENDS, *_CALL_ENDS) if text in template]
    stops += [ids[text] for text in texts if text in ids]
    within = ids.get(MESSAGE_END) if is_harmony(ids) else None  # the turn goes on after it
    return tuple(token for token in dict.fromkeys(stops) if token != within)
