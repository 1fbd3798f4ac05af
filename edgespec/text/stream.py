"""Turns generated tokens into text that is safe to show at once."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from itertools import accumulate

from edgespec.errors import UsageError
from edgespec.text.contract import Tokenizer, as_opening

Symbol = str | int  # a letter, or a control token


class TextStream:
    """Holds back half characters, and text that may yet turn out to begin a stop string.

    The answer ends at the first stop string to complete; of several that complete on the same
    character, the longest. With `continuation` the tokens carry on a raw prompt, so the first one
    keeps its leading space. A stop string may spell out control tokens, which are never shown.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, continuation: bool = False
    ) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise UsageError("stop must be a string or a list of strings, none of them empty")
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._opening = not continuation
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        longest_first = sorted(set(stops), key=len, reverse=True)
        spelt = {stop: _with_controls(stop, tokenizer) for stop in longest_first}
        self._of_controls = [_StopMatcher(s, stop) for stop, s in spelt.items() if s]
        self._matchers = [*self._of_controls, *(_StopMatcher(stop, stop) for stop in longest_first)]
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int) -> str:
        """The text that `token` makes safe to show, which may be none."""
        if self.stopped:
            return ""
        if token in self._tokenizer.special_ids:
            return self._release("", token)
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

    def _release(self, new: str, control: int | None = None) -> str:
        if not self._matchers:
            return new
        text = self._held + new
        steps: list[tuple[int, Symbol]] = list(enumerate(new, len(self._held) + 1))
        for end, symbol in steps if control is None else [(len(text), control)]:
            for matcher in self._matchers if control is None else self._of_controls:
                if matcher.completes_with(symbol):
                    self.stopped_by, self._held = matcher.text, ""
                    return text[: end - matcher.letters]
        safe = len(text) - max(matcher.letters for matcher in self._matchers)
        self._held = text[safe:]
        return text[:safe]


def _with_controls(stop: str, tokenizer: Tokenizer) -> list[Symbol]:
    """The stop string's letters and control tokens, or nothing if it has none of those."""
    hidden = ((tokenizer.added[id].text, id) for id in tokenizer.special_ids)
    ids = {text: id for text, id in hidden if text and text in stop}
    if not ids:
        return []
    pattern = "|".join([*map(re.escape, sorted(ids, key=len, reverse=True)), "."])
    return [ids.get(piece, piece) for piece in re.findall(pattern, stop, re.DOTALL)]


class _StopMatcher:
    """Knuth-Morris-Pratt: the start of the stop string that ends the text seen so far."""

    def __init__(self, stop: Sequence[Symbol], text: str) -> None:
        self._stop, self._matched, self.text = stop, 0, text
        self._letters = list(accumulate((isinstance(s, str) for s in stop), initial=0))
        self._borders = [0, 0]  # by prefix length, its longest proper suffix that is also a prefix
        for symbol in stop[1:]:
            self._borders.append(self._extend(self._borders[-1], symbol))

    @property
    def letters(self) -> int:
        return self._letters[self._matched]

    def completes_with(self, symbol: Symbol) -> bool:
        self._matched = self._extend(self._matched, symbol)
        return self._matched == len(self._stop)

    def _extend(self, matched: int, symbol: Symbol) -> int:
        while matched and self._stop[matched] != symbol:
            matched = self._borders[matched]
        return matched + (self._stop[matched] == symbol)
