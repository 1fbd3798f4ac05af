"""What is done to text before it is cut into words."""

import unicodedata
from collections.abc import Callable
from functools import partial

from edgespec.text.fallback.components import Component, Unsupported, flatten
from edgespec.text.fallback.patterns import read_pattern

Normalizer = Callable[[str], str]


def read_normalizer(stage: Component | None) -> Normalizer:
    steps = [_read_step(step) for step in flatten(stage, "normalizers")]

    def normalize(text: str) -> str:
        for step in steps:
            text = step(text)
        return text

    return normalize


def _read_step(step: Component) -> Normalizer:
    match step["type"]:
        case "NFC" | "NFD" | "NFKC" | "NFKD":
            return partial(unicodedata.normalize, step["type"])
        case "Prepend":
            prefix = str(step["prepend"])
            return lambda text: text and prefix + text
        case "Replace":
            return partial(read_pattern(step["pattern"]).sub, step["content"].replace("\\", r"\\"))
    raise Unsupported(f"the normalizer {step['type']}")
