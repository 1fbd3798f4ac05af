"""Lets threads share a model, one answer at a time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 2.0


class Turns:
    """A stream keeps the model between its chunks, but not for ever.

    A plain lock would deadlock behind a stream that its reader has dropped. Here a stream that
    stands still, or whose own thread asks for something else, loses its turn. If it is read again,
    it runs its tokens again and goes on.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._thread = 0
        self._working = False
        self._idle_since = 0.0

    @contextlib.contextmanager
    def step(self, holder: object, give_up: Callable[[], bool] = bool) -> Iterator[bool | None]:
        """Yields whether `holder` took the last step too, or None if it gave up waiting."""
        with self._changed:
            while (blocked := self._must_wait(holder)) and not give_up():
                self._changed.wait(0.05)
            unbroken = self._holder is holder
            if not blocked:
                self._holder, self._thread, self._working = holder, threading.get_ident(), True
        if blocked:
            yield None
            return
        try:
            yield unbroken
        finally:
            with self._changed:
                self._working, self._idle_since = False, time.monotonic()

    def finish(self, holder: object) -> None:
        with self._changed:
            if self._holder is holder:
                self._holder = None
                self._changed.notify_all()

    @contextlib.contextmanager
    def whole_turn(self) -> Iterator[None]:
        holder = object()
        try:
            with self.step(holder):
                yield
        finally:
            self.finish(holder)

    def _must_wait(self, holder: object) -> bool:
        if self._working:
            return True
        if self._holder in (None, holder) or self._thread == threading.get_ident():
            return False
        return time.monotonic() - self._idle_since < _PATIENCE_SECONDS
