"""Small tokenizer.json files of the two kinds that language models use."""

import json
from pathlib import Path

BEGIN, END, TOOL = 0, 1, 2
ADDED = ["<s>", "</s>", "<tool_call>"]


def write_byte_level(folder: Path, **overrides) -> Path:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(byte) for byte in printable] + [chr(256 + n) for n in range(68)]
    merges = [("Ġ", "a"), ("a", "b"), ("Ġa", "b"), ("Ã", "©"), ("b", "Ã"), ('"', ":"), ("{", '"')]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    parts = {"pre_tokenizer": step, "decoder": step} | overrides
    return _write(folder / "byte-level.json", letters, merges, False, parts)


def write_sentencepiece(folder: Path) -> Path:
    letters = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abc")
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    parts = {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }
    return _write(folder / "sentencepiece.json", letters, merges, True, parts)


def _write(path: Path, letters: list[str], merges: list, fallback: bool, parts: dict) -> Path:
    names = ADDED + letters + [left + right for left, right in merges]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    begin = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    description = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "normalizer": None,
        "pre_tokenizer": None,
        "added_tokens": [
            {"id": id, "content": name, "special": True, **flags} for id, name in enumerate(ADDED)
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, first],
            "pair": [begin, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": fallback,
            "vocab": {name: id for id, name in enumerate(names)},
            "merges": merges,
        },
    }
    path.write_text(json.dumps(description | parts))
    return path
