"""How fast guessing goes, all overheads counted, and whether it beats plain decoding."""

_MEMORY = 0.9
_ALLOWED_LOSS = 1.0  # in plain passes
_MOST_CREDIT = 6.0
_FIRST_REST, _LONGEST_REST = 32, 512  # rounds


class Pace:
    def __init__(self, prompt_seconds: float) -> None:
        self.elapsed = prompt_seconds
        self.saved = 0.0  # seconds, against plain decoding
        self._tokens, self._passes = 1.5, 1.0  # recent; time is counted in plain passes
        self._credit = 0.0
        self._resting, self._next_rest = 0, _FIRST_REST

    def tokens_a_second(self, plain_seconds: float) -> float:
        return max(self._tokens / self._passes, 1) / plain_seconds

    def should_guess(self) -> bool:
        self._resting = max(self._resting - 1, 0)
        return not self._resting

    def record(self, expected: float, gained: int, seconds: float, plain_seconds: float) -> None:
        self.elapsed += seconds
        self.saved += gained * plain_seconds - seconds
        # The calibrated expectation is far less noisy than one round's luck.
        tokens, passes = 0.75 * expected + 0.25 * gained, seconds / plain_seconds
        self._tokens = _MEMORY * self._tokens + tokens
        self._passes = _MEMORY * self._passes + passes
        self._credit = min(self._credit + tokens - passes, _MOST_CREDIT)
        if self._credit == _MOST_CREDIT:
            self._next_rest = _FIRST_REST
        elif self._credit < -_ALLOWED_LOSS:
            self._credit, self._resting = 0.0, self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
