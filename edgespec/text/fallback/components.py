"""The components that a tokenizer.json lists, and the refusal of those we lack."""

from typing import Any

Component = dict[str, Any]


class Unsupported(Exception):
    """Names a component or a setting that only the `tokenizers` package implements."""


def flatten(component: Component | None, members: str) -> list[Component]:
    """The steps of a stage in order. `members` is the key under which a Sequence holds them."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for member in component[members] for step in flatten(member, members)]
