"""Runs the answers that coroutines wait for, on one thread that lives while there are any.

It never waits for a reader, so a slow one delays no other.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator

from edgespec.runtime.answer import Answer, Caller
from edgespec.runtime.results import Chunk
from edgespec.runtime.scheduler import Scheduler

_Inbox = asyncio.Queue[Chunk | Exception | None]  # None is a step of the prefill


class Background:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._lock, self._is_running = scheduler, threading.Lock(), False
        self._waiting: dict[Answer, tuple[asyncio.AbstractEventLoop, _Inbox]] = {}

    async def chunks(self, answer: Answer) -> AsyncGenerator[Chunk, None]:
        inbox = _Inbox()
        try:
            with self._lock:
                self._waiting[answer] = asyncio.get_running_loop(), inbox
                if not self._is_running:
                    threading.Thread(target=self._run, name="edgespec", daemon=False).start()
                    self._is_running = True
            while True:
                if isinstance(news := await inbox.get(), Exception):
                    raise news
                answer.tell_progress()
                if news:
                    yield news
                    if news.result:
                        return
        finally:
            answer.caller.has_left = True

    def _run(self) -> None:
        stepper = Caller(lead=0)
        while answers := self._unfinished():
            running = answers[: self._scheduler.places]  # the others wait in order of arrival
            try:
                self._scheduler.advance(stepper, running)
            except Exception as error:
                for answer in running:
                    self._tell(answer, error)
                    answer.caller.has_left = True

    def _unfinished(self) -> list[Answer]:
        with self._lock:
            for answer in list(self._waiting):
                is_over = answer.is_over()
                if answer.is_prefilling:
                    self._tell(answer, None)
                for chunk in answer.chunks[answer.read :]:
                    answer.read += 1
                    self._tell(answer, chunk)
                if is_over:
                    if answer.error:
                        self._tell(answer, answer.error)
                    del self._waiting[answer]
            self._is_running = bool(self._waiting)
            return list(self._waiting)

    def _tell(self, answer: Answer, news: Chunk | Exception | None) -> None:
        loop, inbox = self._waiting[answer]
        try:
            loop.call_soon_threadsafe(inbox.put_nowait, news)
        except RuntimeError:  # the loop has closed
            answer.caller.has_left = True
