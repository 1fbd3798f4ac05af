"""Choosing a few prompts that stand for many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from edgespec.errors import UsageError
from edgespec.prompts.files import Prompt


def even_sample(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    """Up to `limit` prompts, with the categories taking turns in their order of appearance.

    Each category's share is evenly spaced through it. None keeps every prompt.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"the prompt limit must be at least 1, not {limit}")
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.category, []).append(prompt)
    every_turn = [(turn, name) for name, group in groups.items() for turn in range(len(group))]
    turns = sorted(every_turn, key=lambda entry: entry[0])[:limit]
    shares = Counter(name for _, name in turns)
    # The middle of each of a category's equal stretches.
    return [
        groups[name][(2 * turn + 1) * len(groups[name]) // (2 * shares[name])]
        for turn, name in turns
    ]
