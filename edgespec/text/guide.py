"""Leads one answer through its thought, its tool calls and its text, a token at a time.

A thought is free, up to its budget. Grammars bind only what follows it.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import UsageError
from edgespec.text.contract import Tokenizer
from edgespec.text.grammar import Grammar
from edgespec.text.markers import Markers, Stage

_TAIL_BYTES = 64


class Phase(Enum):
    START = auto()
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    CHOICE = auto()  # between a call and the answer
    ANSWER = auto()  # under its grammar
    PROSE = auto()  # under none
    CALL = auto()
    AFTER_CALL = auto()


Route = tuple[Sequence[int], Phase]  # tokens, and where they lead


@dataclass(frozen=True, eq=False)
class Rules:
    markers: Markers
    tokenizer: Tokenizer
    vocabulary: int
    stop_tokens: frozenset[int]
    budget: int | None = None  # of the thought, in tokens
    answer: Grammar | None = None
    call: Grammar | None = None  # of what stands between the tags
    must_call: bool = False
    has_tools: bool = False

    @property
    def is_bound(self) -> bool:
        return self.must_call or self.answer is not None

    @cached_property
    def unending(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.vocabulary), list(self.stop_tokens), invert=True)

    @cached_property
    def closer(self) -> Sequence[int]:
        return self.route(self.markers.thought[1], Phase.AFTER_THOUGHT)[0]

    def route(self, text: str, phase: Phase) -> Route:
        return [t for t in self.tokenizer.encode(text, False) if t < self.vocabulary], phase


class Guide:
    """The next token begins one of its routes, or fits its grammar. With neither, it is free."""

    _routes: list[Route]
    _grammar: Grammar | None

    def __init__(self, rules: Rules, stage: Stage) -> None:
        self._rules, self._thought_tokens = rules, 0
        phases = {"start": Phase.START, "thought": Phase.THOUGHT, "answer": Phase.CHOICE}
        begun = stage == "answer" and rules.markers.is_harmony and rules.answer
        self._enter(Phase.ANSWER if begun else phases[stage])

    def copy(self) -> Guide:
        twin = copy.copy(self)
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def allowed(self) -> NDArray[np.bool_] | None:
        """[vocabulary], or None for all."""
        rules = self._rules
        if not self._routes and not self._grammar:
            return rules.unending if rules.is_bound and len(rules.closer) > 1 else None
        mask = self._grammar.allowed() if self._grammar else np.zeros(rules.vocabulary, np.bool_)
        mask[[tokens[0] for tokens, _ in self._routes]] = True
        return mask

    def in_place_of(self, token: int) -> int:
        """A model that ended inside its thought would give no answer. It ends the thought."""
        rules = self._rules
        is_early = self._phase is Phase.THOUGHT and token in rules.stop_tokens
        return rules.closer[0] if is_early and len(rules.closer) == 1 else token

    def advance(self, token: int) -> None:
        routes = [(tokens[1:], phase) for tokens, phase in self._routes if tokens[0] == token]
        if self._grammar and (not routes or self._grammar.filter((), [token])):
            self._routes = []
            self._grammar.advance(token)
            if self._phase is Phase.CALL and self._grammar.is_complete:
                self._follow(self._rules.route(self._rules.markers.call[1], Phase.AFTER_CALL))
        elif routes:
            self._follow(*routes)
        elif self._routes:
            raise UsageError(f"token {token} cannot come next")
        else:
            self._watch(token)

    def filter(self, path: Sequence[int], candidates: Sequence[int]) -> list[int]:
        """For drafting: the candidates that may follow `path`."""
        if self._grammar and not self._routes:
            return self._grammar.filter(path, candidates)
        if not (after := self._after(path)):
            return []
        if not after._routes and not after._grammar:
            return list(candidates)
        legal = after._grammar.filter((), candidates) if after._grammar else []
        legal += [tokens[0] for tokens, _ in after._routes]
        return [token for token in candidates if token in legal]

    def forced(self, path: Sequence[int]) -> Sequence[int]:
        """For drafting: the tokens after `path` in which there is no choice."""
        if self._grammar and not self._routes:
            return self._grammar.forced(path)
        if not (after := self._after(path)):
            return ()
        if after._grammar:
            return () if after._routes else after._grammar.forced(())
        return after._routes[0][0] if len(after._routes) == 1 else ()

    def _after(self, path: Sequence[int]) -> Guide | None:
        twin = self.copy() if path else self
        try:
            for token in path:
                twin.advance(token)
        except UsageError:
            return None
        return twin

    def _follow(self, *routes: Route) -> None:
        self._routes, self._grammar = list(routes), None
        for tokens, phase in routes:
            if not tokens:
                return self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        rules = self._rules
        # In harmony, nothing follows a call.
        is_bound = rules.is_bound or (phase is Phase.AFTER_CALL and rules.markers.is_harmony)
        if not is_bound and phase not in (Phase.START, Phase.THOUGHT, Phase.CALL):
            phase = Phase.PROSE
        self._phase, self._tail = phase, b""
        self._routes, self._grammar = [], None
        if phase is Phase.THOUGHT:
            self._close_at_budget()
        elif phase in (Phase.CALL, Phase.ANSWER):
            grammar = rules.call if phase is Phase.CALL else rules.answer
            self._grammar = grammar and grammar.copy()
        elif is_bound:
            self._routes = [route for route in self._openings(phase) if route[0]]
            if rules.answer and phase is not Phase.AFTER_CALL and not rules.markers.is_harmony:
                self._grammar = rules.answer.copy()

    def _openings(self, phase: Phase) -> list[Route]:
        rules, markers = self._rules, self._rules.markers
        calling, routes = markers.call_header + markers.call[0], list[Route]()
        if phase is Phase.AFTER_CALL:
            routes += [([token], phase) for token in sorted(rules.stop_tokens)]
            if rules.must_call or markers.is_harmony:
                return routes
            return [*routes, *(rules.route(gap + calling, Phase.CALL) for gap in ("", "\n"))]
        if phase is Phase.AFTER_THOUGHT:
            if markers.is_harmony:
                return [rules.route(markers.next_message, Phase.CHOICE)]
            routes += [rules.route(gap, Phase.CHOICE) for gap in ("\n", "\n\n")]
        if phase is Phase.START and markers.thinks:
            routes.append(rules.route(markers.thought[0], Phase.THOUGHT))
        if rules.call:
            routes.append(rules.route(calling, Phase.CALL))
        if rules.answer and markers.is_harmony:
            routes.append(rules.route(markers.answer_header, Phase.ANSWER))
        return routes

    def _watch(self, token: int) -> None:
        """Tags are found by their text, as the reader finds them, however they are spelt."""
        rules, (opener, closer) = self._rules, self._rules.markers.thought
        self._tail = (self._tail + rules.tokenizer.token_bytes(token))[-_TAIL_BYTES:]
        if self._phase is Phase.START:
            if self._tail.lstrip().startswith(opener.encode()):
                return self._enter(Phase.THOUGHT)
            if not opener.encode().startswith(self._tail.lstrip()):
                self._phase = Phase.PROSE
        if self._phase is Phase.THOUGHT:
            self._thought_tokens += 1
            calls = rules.markers.thought_ends[1:] if rules.has_tools else ()
            ends = {closer: Phase.AFTER_THOUGHT}
            ends |= dict.fromkeys(calls, Phase.CALL if rules.call else Phase.PROSE)
            if not any(self._meets(tag, phase) for tag, phase in ends.items()):
                self._close_at_budget()
        elif self._phase is Phase.PROSE and rules.call:
            self._meets(rules.markers.call[0], Phase.CALL)

    def _meets(self, tag: str, phase: Phase) -> bool:
        """A tag in pieces is finished here, or its last token could hold what no grammar allows."""
        if tag.encode() in self._tail:
            self._enter(phase)
        elif self._tail.endswith(tag[:-1].encode()):
            tokens = self._rules.tokenizer.encode(tag[-1], False)[-1:]
            if b"".join(map(self._rules.tokenizer.token_bytes, tokens)) != tag[-1].encode():
                return False
            self._follow((tokens, phase))
        else:
            return False
        return True

    def _close_at_budget(self) -> None:
        rules = self._rules
        if rules.budget is not None and self._thought_tokens >= rules.budget:
            gap = "" if rules.markers.is_harmony else "\n"
            self._follow(rules.route(gap + rules.markers.thought[1], Phase.AFTER_THOUGHT))
