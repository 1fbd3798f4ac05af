"""What a checkpoint says about text: token ids, special and stop tokens, the chat template."""

from collections.abc import Iterable
from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.export.settings import Settings, read_json, read_text

# Several chat models end a turn with one of these and list only the end of text as a stop.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")


def read_token_ids(tokenizer_file: Path, vocabulary: int) -> dict[str, int]:
    """Token -> id, but for added tokens that the model has no row for (Gemma 3's image token)."""
    tokenizer = read_json(tokenizer_file)
    try:
        listed = tokenizer["model"]["vocab"]
        if isinstance(listed, list):  # Unigram: [token, score] in order of id
            listed = {token: index for index, (token, _) in enumerate(listed)}
        highest = max(listed.values())
        added = {entry["content"]: entry["id"] for entry in tokenizer.get("added_tokens") or ()}
        ids = {token: index for token, index in (listed | added).items() if index < vocabulary}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise EdgespecError(f"{tokenizer_file} has no readable vocabulary") from error
    if highest >= vocabulary:
        raise EdgespecError(
            f"{tokenizer_file} has ids up to {highest}, but vocab_size is {vocabulary}"
        )
    return ids


def read_special_tokens(folder: Path) -> dict[str, str]:
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in _optional(folder / name).values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return dict(sorted(tokens.items()))


def read_chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    for name in ("tokenizer_config.json", "chat_template.json"):
        settings = _optional(folder / name)
        if not settings.has("chat_template"):
            continue
        template = settings.values["chat_template"]
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((e.get("template") for e in named if e.get("name") == "default"), None)
        if not isinstance(template, str):
            raise settings.refusal("chat_template", "it must be text, or list one named default")
        return template
    return None


def read_stop_tokens(
    folder: Path, configs: Iterable[Settings], ids: dict[str, int], vocabulary: int
) -> tuple[int, ...]:
    stops: list[int] = []
    for settings in (_optional(folder / "generation_config.json"), *configs):
        if settings.has("eos_token_id"):
            value = settings.values["eos_token_id"]
            listed = value if isinstance(value, list) else [value]
            if any(type(token) is not int or not 0 <= token < vocabulary for token in listed):
                raise settings.refusal("eos_token_id", f"ids must be below {vocabulary}")
            stops += listed
    template = read_chat_template(folder) or ""
    texts = [read_special_tokens(folder).get("eos_token")]
    texts += [text for text in TURN_ENDS if text in template]
    stops += [ids[text] for text in texts if text in ids]
    return tuple(dict.fromkeys(stops))


def _optional(path: Path) -> Settings:
    return Settings(read_json(path) if path.exists() else {}, str(path))
