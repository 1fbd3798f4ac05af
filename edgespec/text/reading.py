"""Divides what a model writes into its thought, its answer and its tool calls, as it comes.

The outcome does not depend on how the text is cut into chunks.
"""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from edgespec.text.markers import CALL_TAGS, MESSAGE, MESSAGE_END, Markers, Stage
from edgespec.text.tool_calls import Call, Functions, make_call, parse_calls

_OPENER = re.compile("|".join(map(re.escape, CALL_TAGS)))
_MOST_ENDS = 16  # that are tried for one call, whose arguments may hold its closing tag


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    tool_calls: list[Call] = field(default_factory=list)


class Reader(Protocol):
    def push(self, text: str, *, last: bool = False) -> Parts:
        """What has become certain."""


def reader(markers: Markers, stage: Stage, functions: Functions) -> Reader:
    if markers.is_harmony:
        return _HarmonyReader(stage, functions)
    return _TagReader(markers, stage, functions)


class _TagReader:
    def __init__(self, markers: Markers, stage: Stage, functions: Functions) -> None:
        (self._opener, self._closer), self._functions = markers.thought, functions
        self._thought_ends = markers.thought_ends if functions else (self._closer,)
        self._wrapper, self._trailers, self._tail = markers.wrapper, markers.trailers, ""
        self._state = {"start": self._start, "thought": self._thought, "answer": self._prose}[stage]
        self._held = ""
        self._has_reasoning = self._has_answer = False
        self._trims = False  # the space that follows a thought or a call is no part of the answer

    def push(self, text: str, *, last: bool = False) -> Parts:
        self._held += text
        self._parts, self._last = Parts(), last
        while self._state():
            pass
        if self._trailers:
            self._hold_trailer()
        return self._parts

    def _hold_trailer(self) -> None:
        text = self._tail + self._parts.answer
        whole = [len(text.rstrip()) - len(t) for t in self._trailers if text.rstrip().endswith(t)]
        cut = min(whole, default=len(text))
        if not self._last:
            cut = min(cut, _start_of_partial(text, self._trailers))
        if whole or not self._last:
            cut = len(text[:cut].rstrip())
        self._parts.answer, self._tail = text[:cut], text[cut:]

    # Each state takes what it can of the held text, and returns whether another state follows.

    def _start(self) -> bool:
        opening = self._held.lstrip()
        if opening.startswith(self._opener):
            self._held, self._state = opening.removeprefix(self._opener), self._thought
        elif self._opener.startswith(opening) and not self._last:
            return False
        else:
            self._state = self._prose
        return True

    def _thought(self) -> bool:
        end = re.search("|".join(map(re.escape, self._thought_ends)), self._held)
        thought = self._held[: end.start()] if end else self._held
        rest = self._held[len(thought) :].removeprefix(self._closer)
        if not end and not self._last:
            thought = thought[: _start_of_partial(thought, self._thought_ends)]
        thought = thought.rstrip()
        self._held = rest if end else self._held[len(thought) :]
        self._parts.reasoning += thought if self._has_reasoning else thought.lstrip()
        self._has_reasoning |= bool(thought)
        if end:
            self._state, self._trims = self._after_thought, True
        return bool(end)

    def _after_thought(self) -> bool:
        """A model whose thought was closed for it may close it once more."""
        opening = self._held.lstrip()
        if self._closer.startswith(opening) and not self._last:
            return False
        self._held, self._state = opening.removeprefix(self._closer), self._unwrap
        return True

    def _unwrap(self) -> bool:
        (opener, closer), opening = self._wrapper, self._held.lstrip()
        if opener and opening.startswith(opener):
            self._held, self._trailers = opening.removeprefix(opener), (closer,)
        elif opener and opener.startswith(opening) and not self._last:
            return False
        self._state = self._prose
        return True

    def _prose(self) -> bool:
        held = self._held
        if not self._functions:
            self._say(len(held))
            return False
        # Llama 3, and a model with no tags for calls, answers with the bare JSON of one.
        if not self._has_answer and held.lstrip().startswith("{"):
            self._state = self._bare_call
            return True
        if opener := _OPENER.search(held):
            self._say(len(held[: opener.start()].rstrip()))
            self._state = self._tagged_call
            return True
        certain = held[: _start_of_partial(held, CALL_TAGS)].rstrip()
        self._say(len(held) if self._last and (held.strip() or not self._trims) else len(certain))
        return False

    def _bare_call(self) -> bool:
        if self._last and (found := parse_calls(self._held, self._functions)):
            self._take(*found)
        elif self._last:
            self._say(self._held.index("{") + 1)
            self._state = self._prose
        return self._last

    def _tagged_call(self) -> bool:
        opener = _OPENER.search(self._held)
        assert opener
        body, closer = self._held[opener.end() :], CALL_TAGS[opener[0]]
        ends = [each.start() for each in re.finditer(re.escape(closer or opener[0]), body)]
        for end in [*ends[:_MOST_ENDS], *[len(body)] * self._last]:
            if found := parse_calls(body[:end], self._functions):
                self._take(found[0], found[1] + body[end + len(closer) :])
                return True
        if self._last:  # it was no call, but one may follow
            self._say(opener.end())
            self._state = self._prose
        return self._last

    def _take(self, calls: list[Call], rest: str) -> None:
        self._parts.tool_calls += calls
        self._held, self._state, self._trims = rest, self._prose, True

    def _say(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if self._trims and not self._has_answer:
            text = text.lstrip()
        self._parts.answer += text
        self._has_answer |= bool(text.strip())
        self._trims &= not text


class _HarmonyReader:
    def __init__(self, stage: Stage, functions: Functions) -> None:
        self._functions, self._held = functions, ""
        self._header = {"start": None, "thought": "analysis", "answer": "final"}[stage]

    def push(self, text: str, *, last: bool = False) -> Parts:
        self._held += text
        parts = Parts()
        while self._header is not None or MESSAGE in self._held:
            if self._header is None:
                self._header, _, self._held = self._held.partition(MESSAGE)
            body, end, rest = self._held.partition(MESSAGE_END)
            recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", self._header)
            if not end and not last:
                body = "" if recipient else body[: _start_of_partial(body, [MESSAGE_END])]
            self._held = rest if end else self._held[len(body) :]
            if recipient and body:
                with contextlib.suppress(ValueError, RecursionError):
                    parts.tool_calls.append(make_call(recipient[1], body, self._functions))
                    body = ""
            if "analysis" in self._header and not recipient:
                parts.reasoning += body
            else:
                parts.answer += body
            if not end:
                break
            self._header = None
        return parts


def _start_of_partial(text: str, tags: Collection[str]) -> int:
    """Where the text's end may be the start of a tag."""
    starts = range(max(len(text) - max(map(len, tags)), 0), len(text))
    return next((i for i in starts if any(tag.startswith(text[i:]) for tag in tags)), len(text))
