"""Translates a tokenizer's Oniguruma patterns for `re`, which has no Unicode properties."""

import functools
import itertools
import re
import sys
import unicodedata

from edgespec.text.fallback.components import Component, Unsupported

# Unicode's White_Space. Python's own idea of it adds U+001C to U+001F.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)

_ELEMENT = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^?|&&|\}\+|\(\?[a-z-]+|.", re.DOTALL)
_SHARED_ESCAPES = "rntfv"


def read_pattern(pattern: Component) -> re.Pattern[str]:
    if "String" in pattern:
        return re.compile(re.escape(pattern["String"]))
    return compile_pattern(pattern["Regex"])


@functools.cache
def compile_pattern(source: str) -> re.Pattern[str]:
    translated, in_class = [], False
    for element in _ELEMENT.findall(source):
        if _means_something_else(element, in_class):
            raise Unsupported(f"{element} in the pattern {source:.200}")
        if element.startswith("\\") and element[1:2] in ("p", "P", "s", "S"):
            members = WHITESPACE if element[1] in "sS" else _category_ranges(element[3:-1])
            negation = "^" if element[1].isupper() else ""
            translated.append(members if in_class else f"[{negation}{members}]")
        else:
            in_class = element.startswith("[") or (in_class and element != "]")
            translated.append(element)
    return re.compile("".join(translated), re.MULTILINE)


def _means_something_else(element: str, in_class: bool) -> bool:
    """Whether `re` would read this otherwise than Oniguruma does, with no translation here."""
    if element.startswith("\\") and element[1:2].isalnum():
        return element[1] not in _SHARED_ESCAPES + ("psd" if in_class else "pPsSdD")
    if in_class:
        return element in ("[", "[^", "&&")
    return element == "}+" or (element.startswith("(?") and element != "(?i")


@functools.cache
def _category_ranges(name: str) -> str:
    ranges = [span for category, span in _category_runs() if name in (category, category[0])]
    if not ranges:
        raise Unsupported(f"the Unicode property {name:.40}")
    return "".join(ranges)


@functools.cache
def _category_runs() -> list[tuple[str, str]]:
    runs, first = [], 0
    categories = map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))
    for category, run in itertools.groupby(categories):
        end = first + len(list(run))
        runs.append((category, f"\\U{first:08x}-\\U{end - 1:08x}"))
        first = end
    return runs
