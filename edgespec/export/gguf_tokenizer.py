"""Describes a byte-level BPE tokenizer.json in GGUF metadata."""

import json
from typing import Any

import gguf
from tokenizers import Tokenizer

from edgespec.export.checkpoint import Checkpoint


def _split_pattern(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# llama.cpp has its splitting rules built in, and a file names one. Each name stands for these
# steps, and for whether a word that is a token already skips the merges.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_split_pattern(r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_split_pattern(r"\p{N}"), "bytes"), False): "qwen2",
}


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> bool:
    """Adds nothing and returns False if llama.cpp would split text differently."""
    description = json.loads(checkpoint.tokenizer_file.read_bytes())
    pre_tokenizer = _pre_tokenizer_name(description)
    if pre_tokenizer is None:
        return False
    tokens, types = _vocabulary(description, checkpoint.architecture.vocabulary)
    merges = description["model"]["merges"]  # each "a b" or ["a", "b"]
    if not merges:  # llama.cpp loads no such tokenizer
        return False
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])

    ids = {token: index for index, token in enumerate(tokens)}
    special = {name: ids[text] for name, text in checkpoint.special_tokens.items() if text in ids}
    for name, add in (
        ("bos_token", writer.add_bos_token_id),
        ("eos_token", writer.add_eos_token_id),
        ("unk_token", writer.add_unk_token_id),
        ("pad_token", writer.add_pad_token_id),
    ):
        if name in special:
            add(special[name])
    other_stops = [stop for stop in checkpoint.stop_tokens if stop != special.get("eos_token")]
    for add, stop in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False
    ):
        add(stop)
    added_to_any_text = Tokenizer.from_file(str(checkpoint.tokenizer_file)).encode("").ids
    writer.add_add_bos_token(added_to_any_text[:1] == [special.get("bos_token")])
    if checkpoint.chat_template is not None:
        writer.add_chat_template(checkpoint.chat_template)
    return True


def _pre_tokenizer_name(description: dict[str, Any]) -> str | None:
    model, pre_tokenizer = description["model"], description.get("pre_tokenizer")
    # llama.cpp does not normalise, which for NFC matters only on text with combining marks.
    is_plain = description.get("normalizer") in (None, {"type": "NFC"})
    if model.get("type") != "BPE" or not pre_tokenizer or not is_plain:
        return None
    steps = tuple(_step_name(step) for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]))
    return _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))


def _step_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"


def _vocabulary(description: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """A token and a type for every row of the head, which may be longer than the tokenizer."""
    tokens = [f"[PAD{index}]" for index in range(size)]
    types: list[int] = [gguf.TokenType.UNUSED] * size
    for token, index in description["model"]["vocab"].items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for added in description.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    return tokens, types
