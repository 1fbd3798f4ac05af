"""Reads a tokenizer.json into version 1.0 of its layout, which every reader knows.

The tokenizers package saves version 2.0 from its release 1.0 on. Older releases, llguidance and our
own reader and GGUF writer know only the first.
"""

import ctypes
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from edgespec.errors import MALFORMED, EdgespecError
from edgespec.text.contract import GPT2_WORDS

Description = dict[str, Any]

LARGE_VOCABULARY = 190_000  # tokens, as in Gemma, Qwen3.5 and gpt-oss


class TokenizerFile(Protocol):
    @property
    def path(self) -> Path: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True)
class InMemory:
    path: Path  # what it was made from
    content: bytes = field(repr=False)

    def read(self) -> bytes:
        return self.content


def read_description(file: TokenizerFile) -> Description:
    """Without padding and truncation, which are left over from training."""
    try:
        description: Description = json.loads(file.read())
        if description.get("version") == "2.0":
            description = _first_version(description)
        model = description["model"]
        if "merges" in model and model.get("continuing_subword_prefix"):
            # No family has one, and the library aborts if a merge does not begin with it.
            raise ValueError("edgespec does not take BPE with a continuing_subword_prefix")
        return description | {"truncation": None, "padding": None}
    except MALFORMED as error:
        raise unreadable(file, error) from error


def rewritten(file: TokenizerFile, description: Description) -> InMemory:
    return InMemory(file.path, as_json(description))


def as_json(description: Description) -> bytes:
    return json.dumps(description, separators=(",", ":")).encode()


def join_merges(description: Description) -> None:
    """As pairs, Gemma 4's merges take twice as much memory to read as they do as strings."""
    merges = description["model"]["merges"]
    joined = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    if can_stay_joined(joined):
        description["model"]["merges"] = joined


def can_stay_joined(merges: list[str]) -> bool:
    """The library takes one that begins with #version for the heading of a merges.txt."""
    return all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges)


def release_freed_memory() -> None:
    """Reading takes several times the memory that is kept, and glibc would hold on to the rest."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def unreadable(file: TokenizerFile, error: BaseException) -> EdgespecError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return EdgespecError(f"cannot read the tokenizer {file.path}: {cause:.200}")


def _first_version(new: Description) -> Description:
    model = dict(new["model"])
    steps = _steps(_spelt_as_before(new.get("pre_tokenizer")))
    piece, spaced = new.get("piece_normalizer"), False
    match piece:
        case None:
            pass
        case {"type": "PrefixSpace"} if steps in ([], [_split({"Regex": GPT2_WORDS})]):
            spaced = True
        case {"type": "Metaspace", "replacement": mark, "whitespace_match": "only_space"}:
            splits = steps[:1] == [_split({"String": mark}, "MergedWithNext")]
            settings = {"replacement": mark, "prepend_scheme": piece["prepend"], "split": splits}
            steps[: int(splits)] = [{"type": "Metaspace", **settings}]
        case _:
            raise ValueError(f"edgespec does not know its piece_normalizer, {json.dumps(piece)}")
    if model.pop("byte_level", False):
        words = steps[-1:] == [_split({"Regex": GPT2_WORDS})]
        settings = {"add_prefix_space": spaced, "trim_offsets": True, "use_regex": words}
        steps[len(steps) - words :] = [{"type": "ByteLevel", **settings}]
    elif spaced:
        raise ValueError("edgespec knows PrefixSpace only on byte-level tokenizers")
    added = [dict(token) for token in new.get("added_tokens") or ()]
    for token in added:
        token["special"] = token.pop("control", False) or token["special"]
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": _spelt_as_before(new.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
        "post_processor": _frame(new.get("post_processor")),
        "decoder": _spelt_as_before(new.get("decoder")),
        "model": model,
    }


def _split(pattern: Description, behavior: str = "Isolated") -> Description:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _steps(stage: Description | None) -> list[Description]:
    if stage and stage["type"] == "Sequence":
        return [step for member in stage["pretokenizers"] for step in _steps(member)]
    return [stage] if stage else []


def _spelt_as_before(part: Any) -> Any:
    match part:
        case list():
            return [_spelt_as_before(member) for member in part]
        case {"Regex": {"pattern": pattern}}:
            return {"Regex": pattern}
        case dict():
            usual = _split({}) if part.get("type") == "Split" else {}
            return usual | {key: _spelt_as_before(value) for key, value in part.items()}
    return part


def _frame(stage: Description | None) -> Description | None:
    if stage is None or stage["type"] != "TemplateProcessing":
        return stage
    special: Description = {}

    def item(new: Description) -> Description:
        if "seq" in new:
            return {"Sequence": {"id": new["seq"], "type_id": new.get("type_id", 0)}}
        name = str(new["ids"])
        special[name] = {"id": name, "ids": new["ids"], "tokens": [name] * len(new["ids"])}
        return {"SpecialToken": {"id": name, "type_id": new.get("type_id", 0)}}

    forms = {form: [item(each) for each in stage[form]] for form in ("single", "pair")}
    return {"type": "TemplateProcessing", **forms, "special_tokens": special}
