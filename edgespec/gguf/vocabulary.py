"""Rebuilds a tokenizer.json from GGUF metadata, with llama.cpp's rules for splitting text."""

import re
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.gguf import keys
from edgespec.gguf.header import GgufHeader
from edgespec.text.codec import usable_sampling
from edgespec.text.description import TokenizerFile, as_json, can_stay_joined
from edgespec.text.template import with_tool_template

TokenType = IntEnum("TokenType", "NORMAL UNKNOWN CONTROL USER_DEFINED UNUSED BYTE")

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_VARIABLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_LONGEST_PIECE = 256  # characters; every split of a piece is tried

# llama.cpp ends an answer at these whatever a file's keys say, and takes them for control tokens.
_ENDS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "</s>"}
    | {"<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "[e~["}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>"}
    | {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
# But not at these, in a vocabulary with such others. In harmony one ends only a message, and in
# Gemma 4 the other is HTML.
_NO_END_BESIDE = {
    "<|end|>": ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"}),
    "</s>": ({"<|tool_response>"},),
}
# It also ends one at a token of each of these kinds, which it knows by name if no key gives it.
_ENDS_BY_KEY = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# In a model with such a name, added tokens but these strip the space after them.
STRIPPING_NAME = re.compile("phi-?3", re.IGNORECASE)
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def end_tokens(header: GgufHeader) -> tuple[int, ...]:
    """llama.cpp's, and any more that edgespec listed."""
    tokens, wanted = token_list(header), _ENDS.union(*_ENDS_BY_KEY.values())
    ids = {token: index for index, token in enumerate(tokens) if token in wanted}
    is_sentencepiece = header.get("tokenizer.ggml.model", str) == "llama"
    ends = [token_id(header, "eos", 2 if is_sentencepiece else -1)]
    for kind, names in _ENDS_BY_KEY.items():
        ends.append(token_id(header, kind, next((ids[n] for n in names if n in ids), -1)))
    ends += sorted(ids[name] for name in _ENDS & ids.keys())
    spared = _ENDS - _named_ends(tokens)
    kept = [token for token in ends if token is not None and tokens[token] not in spared]
    return tuple(dict.fromkeys([*kept, *header.token_ids(keys.STOP_TOKENS)]))


def _named_ends(tokens: list[str]) -> frozenset[str]:
    found = _ENDS.intersection(tokens)
    return found - {end for end, signs in _NO_END_BESIDE.items() if any(s <= found for s in signs)}


def special_tokens(header: GgufHeader) -> dict[str, str]:
    """The chat template's variables."""
    tokens, is_sentencepiece = (
        token_list(header),
        header.get("tokenizer.ggml.model", str) == "llama",
    )
    usual = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    ids = {each: token_id(header, key, usual.get(key, -1)) for each, key in _VARIABLES.items()}
    return {variable: tokens[index] for variable, index in ids.items() if index is not None}


def chat_template(header: GgufHeader) -> str | None:
    names = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    return with_tool_template(*(header.get(name, str, "") or None for name in names))


def sampling(header: GgufHeader) -> dict[str, float]:
    return usable_sampling({name: header.metadata.get(key) for name, key in SAMPLING_KEYS.items()})


def check_rules(header: GgufHeader) -> None:
    """Refuse a tokenizer that cannot be rebuilt."""
    if (kind := header.get("tokenizer.ggml.model", str)) not in ("gpt2", "llama", "gemma4"):
        raise EdgespecError(f"{header.path} has the tokenizer {kind!r:.40}, which edgespec lacks")
    name = header.get("tokenizer.ggml.pre", str, "default")
    if kind == "gpt2" and name not in PRE_TOKENIZERS:
        raise EdgespecError(
            f"{header.path} splits text by the rules {name!r:.40}, which edgespec lacks"
        )


def tokenizer_file(header: GgufHeader) -> TokenizerFile:
    check_rules(header)
    return _Rebuilt(header)


@dataclass(frozen=True)
class _Rebuilt:
    """Made anew for each of its few readers, since a large one is too much to keep."""

    header: GgufHeader

    @property
    def path(self) -> Path:
        return self.header.path

    def read(self) -> bytes:
        return as_json(rebuild_tokenizer(self.header))


def token_list(header: GgufHeader) -> list[str]:
    return _listed(header, "tokens", str)


def token_id(header: GgufHeader, name: str, default: int = -1) -> int | None:
    index = header.get(f"tokenizer.ggml.{name}_token_id", int, default)
    if index >= len(header.get("tokenizer.ggml.tokens", list)):
        raise header.damage(f"its {name} token, {index}, is past the vocabulary")
    return None if index < 0 else index


def rebuild_tokenizer(header: GgufHeader) -> dict[str, Any]:
    check_rules(header)
    kind, tokens = header.get("tokenizer.ggml.model", str), token_list(header)
    types = _listed(header, "token_type", int, len(tokens))
    # Padding rows at the end have no token.
    size = max((i + 1 for i, each in enumerate(types) if each != TokenType.UNUSED), default=0)
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens[:size]):
        vocabulary[f"[DUPLICATE{index}]" if token in vocabulary or not token else token] = index
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    ends = _named_ends(tokens)
    strips = bool(STRIPPING_NAME.search(header.get("general.name", str, "")))
    added = [
        {
            "id": index,
            "content": token,
            "special": types[index] != TokenType.USER_DEFINED or token in ends,
            "rstrip": strips and token not in NEVER_STRIPPING,
            **flags,
        }
        for token, index in vocabulary.items()
        if types[index] in _ADDED or token in ends
    ]
    if kind == "gemma4":
        parts, model = _gemma4(header)
    elif kind == "gpt2":
        parts, model = _byte_level(header)
    else:
        parts, model = _sentencepiece(header, vocabulary, types)
    begin = token_id(header, "bos", 1 if kind == "llama" else -1)
    usually = kind == "llama" or model.get("ignore_merges", False)
    # llama.cpp gives Gemma 4 its begin token whatever a file says.
    begins = kind == "gemma4" or header.get("tokenizer.ggml.add_bos_token", bool, usually)
    if begin is not None and begins:
        parts["post_processor"] = _beginning_with(tokens[begin], begin)
    blank = dict.fromkeys(
        ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")
    )
    model |= {"type": "BPE", "vocab": vocabulary}
    return {"version": "1.0", **blank, **parts, "added_tokens": added, "model": model}


def _byte_level(header: GgufHeader) -> tuple[dict[str, Any], dict[str, Any]]:
    steps, ignore_merges = PRE_TOKENIZERS[header.get("tokenizer.ggml.pre", str)]
    parts = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": WORDS}
    return parts, {"merges": _merges(header), "ignore_merges": ignore_merges}


def _gemma4(header: GgufHeader) -> tuple[dict[str, Any], dict[str, Any]]:
    """SentencePiece's letters, but the file lists its merges, which never cross a line's end."""
    parts = _marked_spaces(space_first=False) | {"pre_tokenizer": LINES}
    return parts, {"merges": _merges(header), "byte_fallback": True}


def _merges(header: GgufHeader) -> list[Any]:
    merges = _listed(header, "merges", str)
    return merges if can_stay_joined(merges) else [merge.split(" ") for merge in merges]


def _sentencepiece(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Any two pieces that spell a third are joined, the best score first."""
    scores = _listed(header, "scores", float, len(types))
    pieces = [piece for piece, index in vocabulary.items() if types[index] == TokenType.NORMAL]
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    parts = _marked_spaces(header.get("tokenizer.ggml.add_space_prefix", bool, True))
    return parts, {"merges": merges, "byte_fallback": True}


def _marked_spaces(space_first: bool) -> dict[str, Any]:
    marking: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    ]
    spelling: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    ]
    spelling += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_first:
        marking.insert(0, {"type": "Prepend", "prepend": SPACE})
        spelling.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "decoder": {"type": "Sequence", "decoders": spelling},
    }


def _beginning_with(token: str, index: int) -> dict[str, Any]:
    begin = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [begin, first],
        "pair": [begin, first, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def _listed(header: GgufHeader, key: str, kind: type, count: int | None = None) -> list[Any]:
    values = header.get(f"tokenizer.ggml.{key}", list)
    if not all(type(value) is kind for value in values[:1]) or count not in (None, len(values)):
        raise header.damage(f"tokenizer.ggml.{key} has the wrong type or length")
    return values


# llama.cpp has its rules for splitting text built in, and a GGUF file names one.
SPACE = "▁"  # SentencePiece's


_SHORTENED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _isolated(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _split(
    digits: str, words: str = rf"{_SHORTENED}|{_LEAD}\p{{L}}+", slash: str = "", marks: str = ""
) -> dict[str, Any]:
    rest = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return _isolated(f"{words}|{digits}|{rest}")


def _by_case(upper: str, lower: str) -> dict[str, dict[str, Any]]:
    """Words that end where lower case turns to upper."""

    def words(ending: str) -> str:
        return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"

    return {
        "tekken": _split(r"\p{N}", words(""), "/"),
        "gpt-4o": _split(r"\p{N}{1,3}", words(f"{_SHORTENED}?"), "/"),
    }


# llama.cpp knows the case of ASCII alone. The checkpoints know Unicode's.
_ASCII_CASE = _by_case(*(rf"(?:(?![{other}])[\p{{L}}\p{{M}}])" for other in ("a-z", "A-Z")))
_UNICODE_CASE = _by_case(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
_MARKED_WORDS = rf"{_SHORTENED}|{_LEAD}[\p{{L}}\p{{M}}]+"
WORDS = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_BYTES = WORDS | {"use_regex": False}
LINES = _isolated(r"\n+")
_DIGITS = {"type": "Digits", "individual_digits": True}

# Each name stands for these steps of a tokenizer.json, and for whether a word that is a token
# already skips the merges.
PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([WORDS], False),
    "smollm": ([_DIGITS, WORDS], False),
    "llama-bpe": ([_split(r"\p{N}{1,3}"), _BYTES], True),
    "smaug-bpe": ([_split(r"\p{N}{1,3}"), _BYTES], False),
    "qwen2": ([_split(r"\p{N}"), _BYTES], False),
    "qwen35": ([_split(r"\p{N}", _MARKED_WORDS, marks=r"\p{M}"), _BYTES], False),
    "tekken": ([_ASCII_CASE["tekken"], _BYTES], True),
    "gpt-4o": ([_ASCII_CASE["gpt-4o"], _BYTES], False),
}
# What the checkpoints have, for which llama.cpp's rules of these names stand in.
ORIGINALS = {name: ([split, _BYTES], True) for name, split in _UNICODE_CASE.items()}
_ALSO_CALLED = {
    "smollm": ("starcoder", "refact", "minerva-7b"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "lfm2"),
    "smaug-bpe": ("dbrx",),
    "qwen2": ("deepseek-r1-qwen", "megrez"),
    "tekken": ("pixtral",),
}
PRE_TOKENIZERS |= {
    alias: PRE_TOKENIZERS[name] for name, aliases in _ALSO_CALLED.items() for alias in aliases
}
