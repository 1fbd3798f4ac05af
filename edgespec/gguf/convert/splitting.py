"""llama.cpp has its rules for splitting text built in, and a GGUF file names one."""

from typing import Any

SPACE = "▁"  # SentencePiece's


def _split(digits: str) -> dict[str, Any]:
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


WORDS = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_BYTES = WORDS | {"use_regex": False}
_DIGITS = {"type": "Digits", "individual_digits": True}

# Each name stands for these steps of a tokenizer.json, and for whether a word that is a token
# already skips the merges.
PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([WORDS], False),
    "smollm": ([_DIGITS, WORDS], False),
    "llama-bpe": ([_split(r"\p{N}{1,3}"), _BYTES], True),
    "smaug-bpe": ([_split(r"\p{N}{1,3}"), _BYTES], False),
    "qwen2": ([_split(r"\p{N}"), _BYTES], False),
}
PRE_TOKENIZERS |= dict.fromkeys(("llama3", "llama-v3", "falcon3"), PRE_TOKENIZERS["llama-bpe"])
PRE_TOKENIZERS["deepseek-r1-qwen"] = PRE_TOKENIZERS["qwen2"]
