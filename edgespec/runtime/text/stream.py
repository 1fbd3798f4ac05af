"""Turns generated tokens into text that is safe to show at once."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from edgespec.errors import UsageError
from edgespec.runtime.text.tokenizer import Tokenizer, as_opening


class TextStream:
    """Holds back half characters, and text that may yet turn out to begin a stop string.

    The answer ends at the first stop string to complete; of several that complete on the same
    character, the longest. With `continuation` the tokens carry on a raw prompt, so the first one
    keeps its leading space.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, continuation: bool = False
    ) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise UsageError("stop must be a string or a list of strings, none of them empty")
        self.stopped = False
        self._tokenizer = tokenizer
        self._opening = not continuation
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._matchers = [_StopMatcher(s) for s in sorted(set(stops), key=len, reverse=True)]
        self._held = ""

    def push(self, token: int) -> str:
        """The text that `token` makes safe to show, which may be none."""
        if self.stopped or token in self._tokenizer.special_ids:
            return ""
        piece = self._tokenizer.token_bytes(token)
        if self._opening and piece:
            self._opening = False
            piece = as_opening(piece, self._tokenizer.decode([token]))
        return self._release(self._utf8.decode(piece))

    def flush(self) -> str:
        """The text still held when the answer ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._matchers:
            return new
        text = self._held + new
        for end, letter in enumerate(new, len(self._held) + 1):
            for matcher in self._matchers:
                if matcher.completes_with(letter):
                    self.stopped, self._held = True, ""
                    return text[: end - matcher.matched]
        safe = len(text) - max(matcher.matched for matcher in self._matchers)
        self._held = text[safe:]
        return text[:safe]


class _StopMatcher:
    """Knuth-Morris-Pratt: `matched` letters of the stop string end the text seen so far."""

    def __init__(self, stop: str) -> None:
        self.matched = 0
        self._stop = stop
        self._borders = [0, 0]  # by prefix length, its longest proper suffix that is also a prefix
        for letter in stop[1:]:
            self._borders.append(self._extend(self._borders[-1], letter))

    def completes_with(self, letter: str) -> bool:
        self.matched = self._extend(self.matched, letter)
        return self.matched == len(self._stop)

    def _extend(self, matched: int, letter: str) -> int:
        while matched and self._stop[matched] != letter:
            matched = self._borders[matched]
        return matched + (self._stop[matched] == letter)
