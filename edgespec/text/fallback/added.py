"""Finds added tokens, which are matched in the text and never built by merges."""

import re
from collections.abc import Iterator, Mapping

from edgespec.text.fallback.components import Component, Unsupported
from edgespec.text.fallback.patterns import WHITESPACE


class AddedTokens:
    def __init__(self, by_text: Mapping[str, Component]) -> None:
        self._by_text = {text: token for text, token in by_text.items() if text}
        for text, token in self._by_text.items():
            if token.get("single_word"):
                raise Unsupported(f"single_word on the added token {text:.40}")
        self._lengths = sorted({len(text) for text in self._by_text}, reverse=True)
        initials = "".join({re.escape(text[0]) for text in self._by_text})
        self._initials = re.compile(f"[{initials}]" if initials else "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the leftmost, longest matches, and the non-empty text between them."""
        done = 0
        for start, found in self._matches(text):
            token, gap = self._by_text[found], text[done:start]
            if gap := gap.rstrip(WHITESPACE) if token.get("lstrip") else gap:
                yield gap
            yield int(token["id"])
            done = start + len(found)
            while token.get("rstrip") and done < len(text) and text[done] in WHITESPACE:
                done += 1
        if done < len(text):
            yield text[done:]

    def _matches(self, text: str) -> Iterator[tuple[int, str]]:
        place = 0
        while initial := self._initials.search(text, place):
            start = initial.start()
            candidates = (text[start : start + length] for length in self._lengths)
            found = next(filter(self._by_text.__contains__, candidates), "")
            if found:
                yield start, found
            place = start + max(len(found), 1)
