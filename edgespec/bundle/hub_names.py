"""The form of a name on the Hugging Face hub. No other text is ever sent there."""

import os
import re
from dataclasses import dataclass

_STEPS = r"\w[\w.+-]{0,199}(?:/\w[\w.+-]{0,199}){0,7}"  # never "..", as these become paths
_FORM = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    rf"(?:@(?P<early>{_STEPS}))?(?::(?P<tag>{_STEPS}))?(?(early)|(?:@(?P<late>{_STEPS}))?)",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None  # None is the main branch
    tag: str | None = None

    def __str__(self) -> str:
        marked = (("", self.repo), ("@", self.revision), (":", self.tag))
        return "".join(mark + part for mark, part in marked if part)


def parse_hub_name(text: str) -> HubName | None:
    if not (parts := _FORM.fullmatch(text)):
        return None
    revision = parts["early"] or parts["late"]
    return HubName(parts["repo"], None if revision == "main" else revision, parts["tag"])


def hub_name(source: object) -> HubName | None:
    """A path is always local, and so is text that names one, or that reads as folder/file.gguf."""
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    name = parse_hub_name(source)
    return None if name and name.repo == source and source.lower().endswith(".gguf") else name
