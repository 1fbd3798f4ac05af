"""Encodes text in which control tokens' spellings are only text, with any tokenizer.json.

A twin of the tokenizer knows those tokens by names that nobody can guess. The spaces that they
strip, and those that are added after them, so stay as they were.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence

from edgespec.text.contract import Tokenizer

Encode = Callable[[str], list[int]]
Twin = tuple[Encode, Mapping[int, int]]  # with the original's id for each of its added tokens


class Aliases:
    def __init__(self) -> None:
        self._secret = secrets.token_hex(16)
        self._twins: dict[frozenset[int], Twin] = {}

    def encode(
        self,
        original: Tokenizer,
        twin_with: Callable[[Mapping[int, str]], Twin],
        parts: Sequence[str | int],
        controls: frozenset[int],
    ) -> list[int]:
        """`twin_with` gives added tokens new names, which are never normalized."""
        if controls not in self._twins:
            self._twins[controls] = twin_with({id: self._name(id) for id in controls})
        encode, real_ids = self._twins[controls]
        text = "".join(part if isinstance(part, str) else self._name(part) for part in parts)
        ids = []
        for id in encode(text):
            if (
                id in controls
                and id not in real_ids
                and (spelling := original.added[id].text) in text
            ):
                # The vocabulary has the spelling as a word too, so it goes in letter by letter.
                ids += [each for letter in spelling for each in encode(letter)]
            else:
                ids.append(real_ids.get(id, id))
        return ids

    def _name(self, id: int) -> str:
        return f"<{self._secret}:{id}>"
