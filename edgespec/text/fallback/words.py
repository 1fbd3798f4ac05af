"""The pre-tokenizers, which cut text into the words that merges never cross."""

import itertools
import re
from collections.abc import Callable, Iterator

from edgespec.text.contract import ALPHABET, GPT2_WORDS
from edgespec.text.fallback.components import Component, Unsupported, flatten
from edgespec.text.fallback.patterns import compile_pattern, read_pattern

Splitter = Callable[[str, bool], list[str]]  # the flag: whether this text opens the document

_LETTER_OF_BYTE = {byte: letter for letter, byte in ALPHABET.items()}


def read_splitter(stage: Component | None) -> Splitter:
    steps = [_read_step(step) for step in flatten(stage, "pretokenizers")]

    def split(text: str, opens: bool) -> list[str]:
        words = [text]
        for step in steps:
            cut = (step(word, opens and place == 0) for place, word in enumerate(words))
            words = [part for parts in cut for part in parts if part]
        return words

    return split


def prepend_scheme(metaspace: Component) -> str:
    older = "always" if metaspace.get("add_prefix_space", True) else "never"
    return str(metaspace.get("prepend_scheme", older))


def _read_step(step: Component) -> Splitter:
    match step["type"]:
        case "ByteLevel":
            return _byte_level(step)
        case "Metaspace":
            return _metaspace(step)
        case "Digits":
            return _isolating(compile_pattern(r"\p{N}" if step["individual_digits"] else r"\p{N}+"))
        case "Split" if step.get("invert") and step["behavior"] == "Removed":
            pattern = read_pattern(step["pattern"])
            return lambda text, _: [found[0] for found in pattern.finditer(text)]
        case "Split" if step.get("invert"):
            raise Unsupported("the pre-tokenizer Split with invert")
        case "Split" if step["behavior"] == "Isolated":
            return _isolating(read_pattern(step["pattern"]))
        case "Split" if step["behavior"] == "MergedWithPrevious":
            pattern = read_pattern(step["pattern"])
            return lambda text, _: _cut(text, (found.end() for found in pattern.finditer(text)))
        case "Split":
            raise Unsupported(f"the pre-tokenizer Split with the behavior {step['behavior']}")
    raise Unsupported(f"the pre-tokenizer {step['type']}")


def _byte_level(step: Component) -> Splitter:
    words = _isolating(compile_pattern(GPT2_WORDS)) if step.get("use_regex", True) else None
    spaced = step["add_prefix_space"]

    def split(text: str, opens: bool) -> list[str]:
        if spaced and not text.startswith(" "):
            text = " " + text
        parts = words(text, opens) if words else [text]
        return [part.encode().decode("latin-1").translate(_LETTER_OF_BYTE) for part in parts]

    return split


def _metaspace(step: Component) -> Splitter:
    mark, scheme, splits = step["replacement"], prepend_scheme(step), step.get("split", True)
    marks = re.compile(re.escape(mark))

    def split(text: str, opens: bool) -> list[str]:
        text = text.replace(" ", mark)
        if (scheme == "always" or (scheme == "first" and opens)) and not text.startswith(mark):
            text = mark + text
        return _cut(text, (found.start() for found in marks.finditer(text))) if splits else [text]

    return split


def _isolating(pattern: re.Pattern[str]) -> Splitter:
    return lambda text, _: _cut(text, (edge for at in pattern.finditer(text) for edge in at.span()))


def _cut(text: str, places: Iterator[int]) -> list[str]:
    edges = [0, *places, len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges) if start < end]
