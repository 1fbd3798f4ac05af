"""Decides when a pass of the draft model, or catching it up on the prompt, repays its time."""

from edgespec.runtime.speculate.costs import costs_of
from edgespec.runtime.speculate.drafters.contract import Draft

_UNKNOWN_AGREEMENT = 0.55
_AGREEMENT_OF_FREE_DRAFTERS = 0.2  # a draft that does no better adds nothing
_PRIOR_DOUBT = 4.0  # how much experience the starting estimate counts for
_HOPEFUL_PRIOR = 1.5
_MEMORY = 0.98  # by round. As experience fades, a draft that was dropped gets another try.
_UNSEEN_TOKENS = 3
_SHORT_ANSWER = 12  # tokens
_UNEVEN_TRUST = 0.35  # of the expected gain: on other engines, far less of it comes true
_USUAL_ROW, _USELESS_ROW = 0.2, 0.43  # of a plain pass. Between them, the prior gain fades
_RISKED_SHARE = 0.015  # of a request's time, on a draft that has yet to prove itself


class DraftBudget:
    """A tree's doubt is the chance that the target leaves it at a node that the draft has not seen.

    The budget learns how many tokens a draft pass gains for each unit of doubt.
    """

    def __init__(self, draft: Draft) -> None:
        self.costs = costs_of(draft.backend)
        self._draft = draft
        agreement = _UNKNOWN_AGREEMENT if draft.agreement is None else draft.agreement
        self._discount = 1.0
        self._prior = self._sober_prior = 1.3 * max(agreement - _AGREEMENT_OF_FREE_DRAFTERS, 0)
        self.reset()

    def reset(self) -> None:
        self._gained = self._doubted = 0.0
        self._forgone = 0.0

    def begin(self, *, hopeful: bool = False) -> None:
        """A hopeful budget tries even a draft whose figures from export say that it cannot pay."""
        self._forgone = 0.0
        self._prior = max(self._sober_prior, _HOPEFUL_PRIOR if hopeful else 0)

    @property
    def promising(self) -> bool:
        return self._sober_prior > self._draft.relative_cost

    def end_round(self) -> None:
        self._gained *= _MEMORY
        self._doubted *= _MEMORY

    def record(self, doubt: float, gained_tokens: float) -> None:
        self._doubted += doubt
        self._gained += gained_tokens

    def note_row_costs(self, target_seconds: list[float]) -> None:
        """A good guess is worth less where the row that checks it costs more."""
        row = (target_seconds[3] / target_seconds[0] - 1) / 3
        self._discount = min(max((_USELESS_ROW - row) / (_USELESS_ROW - _USUAL_ROW), 0), 1)

    def gain(self, doubt: float) -> float:
        """Expected tokens."""
        prior = self._prior * self._discount
        return doubt * (self._gained + prior * _PRIOR_DOUBT) / (self._doubted + _PRIOR_DOUBT)

    def seconds_by_rows(self, context: int, target_seconds: list[float]) -> list[float]:
        if self.costs.measured:
            return self.costs.by_rows(context)
        return [seconds * self._draft.relative_cost for seconds in target_seconds]

    def repays_catching_up(
        self, cost: float, gain: float, *, written: int, room: int, elapsed: float, saved: float
    ) -> bool:
        """`gain` is the seconds that the draft would save in this round, had it caught up."""
        self._forgone += gain
        if self._draft.agreement is None and cost > saved + _RISKED_SHARE * elapsed:
            return False
        # An answer's length is unknown, but one that has gone on tends to go on.
        remaining = min(room, 40 + 3 * written)
        if self.costs.uneven:  # gains are thin there, and an early end would lose to plain decoding
            trusted = int(_UNEVEN_TRUST * remaining) if saved > cost else 0
            remaining = max(min(room, _SHORT_ANSWER), trusted)
        # One round of doubt says little, so the first few count for less.
        return self._forgone / (written + _UNSEEN_TOKENS) * remaining > cost
