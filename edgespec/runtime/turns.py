"""Lets threads share a model, one answer at a time."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

from edgespec.errors import UsageError

Outcome = TypeVar("Outcome")

_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.005


class Reentered(UsageError):
    """A signal handler called the model that its own thread was running."""


class Turns:
    """A stream keeps the model between its chunks, but not for ever.

    A plain lock would deadlock behind a stream that its reader has dropped. Here a stream that
    stands still, or whose own thread asks for something else, loses its turn. If it is read again,
    it runs its tokens again and goes on.

    Locks are taken only by `with`, which Ctrl-C cannot leave half done.
    """

    def __init__(self) -> None:
        self._gate, self._busy = threading.RLock(), threading.Lock()
        self._holder: object = None
        self._thread = 0
        self._idle_since = 0.0

    def step(
        self, holder: object, work: Callable[[bool], Outcome], give_up: Callable[[], bool] = bool
    ) -> Outcome | None:
        """`work` is told whether `holder` took the last step too. None if it gave up waiting."""
        while True:
            if not self._must_wait(holder):
                with self._gate:
                    if self._busy.locked():
                        raise Reentered("this thread is already running the model")
                    if not self._must_wait(holder):
                        unbroken = self._holder is holder
                        self._holder, self._thread = holder, threading.get_ident()
                        try:
                            with self._busy:
                                return work(unbroken)
                        finally:
                            self._idle_since = time.monotonic()
            if give_up():
                return None
            time.sleep(_POLL_SECONDS)

    def finish(self, holder: object) -> None:
        if self._holder is holder:
            self._idle_since = -_PATIENCE_SECONDS

    def whole_turn(self, work: Callable[[], Outcome]) -> Outcome:
        holder = object()
        try:
            return cast(Outcome, self.step(holder, lambda _: work()))
        finally:
            self.finish(holder)

    def _must_wait(self, holder: object) -> bool:
        if self._thread == threading.get_ident():
            return False
        if self._busy.locked():
            return True
        waited = time.monotonic() - self._idle_since
        return self._holder not in (None, holder) and waited < _PATIENCE_SECONDS
