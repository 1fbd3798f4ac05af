"""How a tokenizer.json names bytes, and which of its tokens belong in an answer."""

import re

# Some models mark these as control tokens, but a tool call cannot be found without them.
TOOL_TAGS = frozenset({"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"})
# A model writes these in its own answers, so they are tokens again when an answer is sent back.
ANSWER_TAGS = TOOL_TAGS | {"<think>", "</think>"}

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 upwards."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    alphabet = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return alphabet | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}


ALPHABET = _byte_level_alphabet()
