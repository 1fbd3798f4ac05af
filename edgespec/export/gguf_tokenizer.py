"""Describes a tokenizer.json in GGUF metadata: byte-level BPE, or BPE after SentencePiece."""

import json
from typing import Any

import gguf
from tokenizers import Tokenizer

from edgespec.export.checkpoint import Checkpoint
from edgespec.export.gguf_splitting import PRE_TOKENIZERS, SPACE, WORDS
from edgespec.runtime.text.spelling import FALLBACK_BYTE

_SPECIAL_KEYS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def describe_tokenizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """None if llama.cpp would split text differently."""
    description = json.loads(checkpoint.tokenizer_file.read_bytes())
    model = description["model"]
    if model.get("type") != "BPE" or not model["merges"]:  # llama.cpp loads none without merges
        return None
    tokens, types = _vocabulary(description, checkpoint.architecture.vocabulary)
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    keys: dict[str, Any]
    if name := _pre_tokenizer_name(description):
        keys = {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in merges]}
    elif (space_first := _sentencepiece_adds_space(description)) is not None:
        # llama.cpp joins the pair whose result has the best score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        keys = {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": space_first,
        }
    else:
        return None

    ids = {token: index for index, token in enumerate(tokens)}
    special = {name: ids[text] for name, text in checkpoint.special_tokens.items() if text in ids}
    keys |= {
        f"{key}_token_id": special[name] for name, key in _SPECIAL_KEYS.items() if name in special
    }
    stops = list(dict.fromkeys([special.get("eos_token"), *checkpoint.stop_tokens]))
    keys |= zip(
        ("eos_token_id", "eot_token_id", "eom_token_id"),
        [s for s in stops if s is not None],
        strict=False,
    )
    added_to_any_text = Tokenizer.from_file(str(checkpoint.tokenizer_file)).encode("").ids
    keys["add_bos_token"] = added_to_any_text[:1] == [special.get("bos_token")]
    keys |= {"tokens": tokens, "token_type": types}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if checkpoint.chat_template is not None:
        metadata["tokenizer.chat_template"] = checkpoint.chat_template
    return metadata


def _pre_tokenizer_name(description: dict[str, Any]) -> str | None:
    # llama.cpp does not normalise, which for NFC matters only on text with combining marks.
    if description.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    steps = [
        WORDS | step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step
        for step in _steps(description.get("pre_tokenizer"), "pretokenizers")
    ]
    rules = steps, bool(description["model"].get("ignore_merges"))
    return next((name for name, known in PRE_TOKENIZERS.items() if known == rules), None)


def _sentencepiece_adds_space(description: dict[str, Any]) -> bool | None:
    """None unless all that happens before the merges is that spaces are marked."""
    marked = adds_space = False
    steps = _steps(description.get("normalizer"), "normalizers")
    for step in steps + _steps(description.get("pre_tokenizer"), "pretokenizers"):
        match step:
            case {"type": "Prepend", "prepend": text} if text == SPACE:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": text} if text == SPACE:
                marked = True
            case {"type": "Metaspace", "split": False, "replacement": text} if text == SPACE:
                marked, adds_space = True, step.get("prepend_scheme") != "never"
            case {"type": "Split", "pattern": {"String": " "}} if marked:
                pass  # no space is left to split at
            case _:
                return None
    return adds_space if marked and description["model"].get("byte_fallback") else None


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(component.get(key, [component])) if component else []


def _vocabulary(description: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """A token and a type for every row of the head, which may be longer than the tokenizer."""
    tokens = [f"[PAD{index}]" for index in range(size)]
    types: list[int] = [gguf.TokenType.UNUSED] * size
    falls_back = description["model"].get("byte_fallback")
    for token, index in description["model"]["vocab"].items():
        is_byte = falls_back and FALLBACK_BYTE.fullmatch(token)
        tokens[index], types[index] = token, gguf.TokenType["BYTE" if is_byte else "NORMAL"]
    for added in description.get("added_tokens", []):
        # A user-defined token is spelt as it is written, which would show a marked space.
        if added["id"] < size and not (falls_back and SPACE in added["content"]):
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            tokens[added["id"]], types[added["id"]] = added["content"], kind
    return tokens, [int(kind) for kind in types]
