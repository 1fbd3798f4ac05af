"""Describes a tokenizer.json in GGUF metadata: byte-level BPE, or BPE after SentencePiece."""

from pathlib import Path
from typing import Any

import gguf

from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf import keys as our_keys
from edgespec.gguf.header import GgufHeader
from edgespec.gguf.vocabulary import (
    LINES,
    NEVER_STRIPPING,
    ORIGINALS,
    PRE_TOKENIZERS,
    SAMPLING_KEYS,
    SPACE,
    STRIPPING_NAME,
    WORDS,
    tokenizer_file,
)
from edgespec.text.contract import FALLBACK_BYTE, Tokenizer
from edgespec.text.description import read_description
from edgespec.text.markers import ANSWER_TAGS
from edgespec.text.tokenizer import load_tokenizer

_GEMMA4_TURN = "<|turn>"
_SPECIAL_KEYS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def describe_tokenizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """None if llama.cpp would split text differently."""
    description = read_description(checkpoint.tokenizer_file)
    model = description["model"]
    if model.get("type") != "BPE" or not model["merges"]:  # llama.cpp loads none without merges
        return None
    tokens, types = _vocabulary(description, checkpoint.architecture.vocabulary)
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    keys: dict[str, Any]
    if name := _pre_tokenizer_name(description):
        keys = {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in merges]}
    elif (space_first := _sentencepiece_adds_space(description)) is None:
        return None
    elif not space_first and _GEMMA4_TURN in tokens:
        keys = {"model": "gemma4", "merges": [" ".join(pair) for pair in merges]}
        keys["add_space_prefix"] = False
        # llama.cpp's server reads thoughts and calls only from tokens that it shows.
        shown = gguf.TokenType.USER_DEFINED.value
        types = [
            shown if t in ANSWER_TAGS and kind == gguf.TokenType.CONTROL else kind
            for t, kind in zip(tokens, types, strict=True)
        ]
    else:
        # llama.cpp joins the pair whose result has the best score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        keys = {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": space_first,
        }

    ids, codec = {token: index for index, token in enumerate(tokens)}, checkpoint.codec
    special = {name: ids[text] for name, text in checkpoint.special_tokens.items() if text in ids}
    keys |= {
        f"{key}_token_id": special[name] for name, key in _SPECIAL_KEYS.items() if name in special
    }
    stops = list(dict.fromkeys([special.get("eos_token"), *codec.stop_tokens]))
    keys |= zip(
        ("eos_token_id", "eot_token_id", "eom_token_id"),
        [s for s in stops if s is not None],
        strict=False,
    )
    added_to_any_text = codec.tokenizer.encode("", True)
    opening = codec.tokenizer.encode("a", True)[:1]
    keys["add_bos_token"] = bool(opening) and opening == added_to_any_text[:1]
    if keys["add_bos_token"]:
        keys["bos_token_id"] = opening[0]
    keys |= {"tokens": tokens, "token_type": types}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if checkpoint.chat_template is not None:
        metadata["tokenizer.chat_template"] = checkpoint.chat_template
    metadata |= {SAMPLING_KEYS[name]: value for name, value in codec.sampling.items()}
    if codec.stop_tokens:  # llama.cpp has keys for only three
        metadata[our_keys.STOP_TOKENS] = list(codec.stop_tokens)
    # The model's name is the one way to tell llama.cpp that tokens strip the space after them.
    name = STRIPPING_NAME.sub("phi 3", Path(checkpoint.name).name)
    names = [Path(checkpoint.name).name, name, f"{name} (phi3 tokens)"]
    can_strip = ids.keys() >= {"</s>", *NEVER_STRIPPING}  # or llama.cpp fails to load it
    candidates = (
        metadata | {"general.name": name}
        for name in dict.fromkeys(names)
        if can_strip or not STRIPPING_NAME.search(name)
    )
    return next((each for each in candidates if _reads_back(checkpoint, each)), None)


def _reads_back(checkpoint: Checkpoint, metadata: dict[str, Any]) -> bool:
    """Whether llama.cpp's rules give the checkpoint's ids, above all beside control tokens."""
    rebuilt = load_tokenizer(tokenizer_file(GgufHeader(checkpoint.folder, metadata, {})))
    codec = checkpoint.codec
    framing = codec.chat.framing if codec.chat else frozenset()
    markers = [t.text for id, t in codec.tokenizer.added.items() if id in framing]
    texts = ["a b", " a", *(f"{m}a\n{m}\na {m} a" for m in markers)]

    def ids(tokenizer: Tokenizer) -> list[list[int]]:
        return [tokenizer.encode(text, False) for text in texts]

    return ids(rebuilt) == ids(codec.tokenizer)


def _pre_tokenizer_name(description: dict[str, Any]) -> str | None:
    # llama.cpp does not normalise, which for NFC matters only on text with combining marks.
    if description.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    steps = list(map(_as_listed, _steps(description.get("pre_tokenizer"), "pretokenizers")))
    rules = steps, bool(description["model"].get("ignore_merges"))
    named = [*PRE_TOKENIZERS.items(), *ORIGINALS.items()]
    return next((name for name, known in named if known == rules), None)


def _as_listed(step: dict[str, Any]) -> dict[str, Any]:
    match step:
        case {"type": "ByteLevel"}:
            return WORDS | step | {"trim_offsets": True}
        case {"type": "Split", "behavior": "Removed", "invert": True}:
            # It keeps only the matches, and each listed pattern matches all of a text.
            return step | {"behavior": "Isolated", "invert": False}
    return step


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
            case _ if step == LINES and _GEMMA4_TURN in description["model"]["vocab"]:
                pass  # as it is rebuilt from a GGUF file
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
