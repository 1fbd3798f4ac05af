"""Decides when a pass of the draft model, or its prefill, repays its time."""

from edgespec.backends.contract import Backend
from edgespec.runtime.speculate.costs import costs_of

_UNKNOWN_AGREEMENT = 0.55
_AGREEMENT_OF_FREE_DRAFTERS = 0.2  # a draft that does no better adds nothing
_PRIOR_UNCERTAINTY = 4.0  # how much experience the starting estimate counts for
_HOPEFUL_PRIOR = 1.5
_MEMORY = 0.98  # by round. As experience fades, a draft that was dropped gets another try.
_UNSEEN_TOKENS = 3
_SHORT_ANSWER = 12  # tokens
_UNEVEN_TRUST = 0.35  # of the expected gain: on other engines, far less of it comes true
_USUAL_ROW, _USELESS_ROW = 0.2, 0.43  # of a plain pass. Between them, the prior gain fades
_RISKED_SHARE = 0.015  # of a request's time, on a draft that has yet to prove itself


class DraftBudget:
    """Learns how many tokens a draft pass gains for each unit of a tree's uncertainty.

    That is the probability that the target leaves the tree at a node that the draft has not seen.
    """

    def __init__(self, backend: Backend, relative_cost: float, agreement: float | None) -> None:
        """Of a draft pass against the target's, and with the target, where export measured it."""
        self.backend, self.costs = backend, costs_of(backend)
        self.relative_cost, self._is_proven = relative_cost, agreement is not None
        agreement = _UNKNOWN_AGREEMENT if agreement is None else agreement
        self._discount = 1.0
        self._prior = 1.3 * max(agreement - _AGREEMENT_OF_FREE_DRAFTERS, 0)
        self.reset()

    def reset(self) -> None:
        self._gained = self._uncertainty = 0.0

    @property
    def promising(self) -> bool:
        return self._prior > self.relative_cost

    def end_round(self) -> None:
        self._gained *= _MEMORY
        self._uncertainty *= _MEMORY

    def record(self, uncertainty: float, gained_tokens: float) -> None:
        self._uncertainty += uncertainty
        self._gained += gained_tokens

    def note_row_costs(self, target_seconds: list[float]) -> None:
        """A good draft token is worth less where the row that checks it costs more."""
        row = (target_seconds[3] / target_seconds[0] - 1) / 3
        self._discount = min(max((_USELESS_ROW - row) / (_USELESS_ROW - _USUAL_ROW), 0), 1)

    def gain(self, uncertainty: float, hopeful: bool = False) -> float:
        """Expected tokens. Hope tries even a draft whose figures say that it cannot pay."""
        prior = max(self._prior, _HOPEFUL_PRIOR if hopeful else 0) * self._discount
        return (
            uncertainty
            * (self._gained + prior * _PRIOR_UNCERTAINTY)
            / (self._uncertainty + _PRIOR_UNCERTAINTY)
        )

    def seconds_by_rows(self, context: int, target_seconds: list[float]) -> list[float]:
        if self.costs.measured:
            return self.costs.by_rows(context)
        return [seconds * self.relative_cost for seconds in target_seconds]

    def repays_prefill(
        self, cost: float, forgone: float, *, written: int, room: int, elapsed: float, saved: float
    ) -> bool:
        """`forgone` is the seconds that the draft would have saved in this answer so far."""
        if not self._is_proven and cost > saved + _RISKED_SHARE * elapsed:
            return False
        # An answer's length is unknown, but one that has gone on tends to go on.
        remaining = min(room, 40 + 3 * written)
        if self.costs.uneven:  # gains are thin there, and an early end would lose to plain decoding
            trusted = int(_UNEVEN_TRUST * remaining) if saved > cost else 0
            remaining = max(min(room, _SHORT_ANSWER), trusted)
        # One round of uncertainty says little, so the first few count for less.
        return forgone / (written + _UNSEEN_TOKENS) * remaining > cost
