"""Runs jobs on the model one at a time, in their order of arrival, off the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from starlette.exceptions import HTTPException

from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk
from edgespec.server.jobs import Job


class Answer:
    """One job's chunks. The model never waits for the reader, so a slow client delays no other."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.events: asyncio.Queue[Chunk | Exception] = asyncio.Queue()

    async def next_chunk(self) -> Chunk:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        return event

    def abort(self, reason: Exception) -> None:
        self.events.put_nowait(reason)
        self.cancelled.set()


class Worker:
    def __init__(self, model: Model, max_queue: int) -> None:
        self._model = model
        self._capacity = max_queue + 1
        self._thread = ThreadPoolExecutor(1, "edgespec-server")
        # Jobs wait here and not in the executor, where a cancelled one would keep its place.
        self._turn = asyncio.Lock()
        self._unfinished: set[Answer] = set()

    @contextmanager
    def submit(self, job: Job) -> Iterator[Answer]:
        """Leaving the block stops the job, whether it is waiting or running."""
        if len(self._unfinished) >= self._capacity:
            raise HTTPException(429, "too many requests are waiting", {"Retry-After": "1"})
        answer = Answer()
        self._unfinished.add(answer)
        task = asyncio.create_task(self._take_turn(job, answer))
        task.add_done_callback(lambda _: self._unfinished.discard(answer))
        try:
            yield answer
        finally:
            answer.cancelled.set()
            task.cancel()
            self._unfinished.discard(answer)

    def abort_all(self) -> None:
        for answer in self._unfinished:
            answer.abort(HTTPException(503, "the server is shutting down"))

    async def close(self) -> None:
        """Returns once the model is no longer in use."""
        self.abort_all()
        await asyncio.to_thread(self._thread.shutdown)

    async def _take_turn(self, job: Job, answer: Answer) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with self._turn:
                await loop.run_in_executor(self._thread, self._generate, job, answer, loop)
        except Exception as error:
            answer.abort(error)

    def _generate(self, job: Job, answer: Answer, loop: asyncio.AbstractEventLoop) -> None:
        if answer.cancelled.is_set():
            return
        chunks = self._model.stream(job.prompt, cancel=answer.cancelled, **job.keywords)
        with closing(chunks):
            for chunk in chunks:
                loop.call_soon_threadsafe(answer.events.put_nowait, chunk)
