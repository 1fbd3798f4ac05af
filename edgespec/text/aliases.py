"""Encodes text in which control tokens' spellings are only text, with any tokenizer.json.

A second copy of the tokenizer knows those tokens by names that nobody can guess. The spaces that
they strip, and those that are added after them, so stay as they were.
"""

import secrets
from collections.abc import Callable, Sequence

from edgespec.text.contract import Tokenizer
from edgespec.text.description import TokenizerFile, read_description, rewritten


class Aliases:
    def __init__(self, file: TokenizerFile, load: Callable[[TokenizerFile], Tokenizer]) -> None:
        self._file, self._load = file, load
        self._secret = secrets.token_hex(16)
        self._copies: dict[frozenset[int], tuple[Tokenizer, dict[int, int]]] = {}

    def encode(
        self, original: Tokenizer, parts: Sequence[str | int], controls: frozenset[int]
    ) -> list[int]:
        if controls not in self._copies:
            self._copies[controls] = self._copy(original, controls)
        copy, real_ids = self._copies[controls]
        text = "".join(part if isinstance(part, str) else self._name(part) for part in parts)
        ids = []
        for id in copy.encode(text, False):
            if (
                id in controls
                and id not in real_ids
                and (spelling := original.added[id].text) in text
            ):
                # The vocabulary has the spelling as a word too, so it goes in letter by letter.
                ids += [each for letter in spelling for each in copy.encode(letter, False)]
            else:
                ids.append(real_ids.get(id, id))
        return ids

    def _name(self, id: int) -> str:
        return f"<{self._secret}:{id}>"

    def _copy(
        self, original: Tokenizer, controls: frozenset[int]
    ) -> tuple[Tokenizer, dict[int, int]]:
        description = read_description(self._file)
        description["post_processor"] = None
        ids = {token.text: id for id, token in original.added.items()}
        for token in description["added_tokens"]:
            if (id := ids.get(token["content"])) in controls:
                token.update(content=self._name(id), normalized=False, single_word=False)
                ids[self._name(id)] = id
        # The library numbers added tokens afresh where the vocabulary lacks their names.
        first, vocabulary = len(description["model"]["vocab"]), description["model"]["vocab"]
        fresh = [t for t in description["added_tokens"] if t["content"] not in vocabulary]
        for place, token in enumerate(fresh, first):
            token["id"] = place
        copy = self._load(rewritten(self._file, description))
        return copy, {id: ids[token.text] for id, token in copy.added.items()}
