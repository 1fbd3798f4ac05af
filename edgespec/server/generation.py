"""Runs jobs on the model, together, and sends each one's answer to its client."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgespec.runtime.model import Model
from edgespec.runtime.results import Chunk, Result
from edgespec.server.bodies import Body
from edgespec.server.failures import client_left, describe, error_response
from edgespec.server.jobs import Job
from edgespec.server.replies import Reply

_Inbox = asyncio.Queue[tuple[int, Chunk] | Exception]  # a chunk comes with its choice


class Jobs:
    """Those that are running, or waiting for one of the model's places."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self._model, self._capacity = model, max_queue + model.scheduler.places
        self.unfinished: set[_Inbox] = set()

    @contextmanager
    def submit(self, job: Job) -> Iterator[_Inbox]:
        """Leaving the block stops the job."""
        if len(self.unfinished) >= self._capacity:
            raise HTTPException(429, "too many requests are waiting", {"Retry-After": "1"})
        self.unfinished.add(inbox := _Inbox())
        tasks = [asyncio.create_task(self._answer(job, i, inbox)) for i in range(job.choices)]
        try:
            yield inbox
        finally:
            self.unfinished.discard(inbox)
            for task in tasks:
                task.cancel()

    def abort_all(self) -> None:
        for inbox in self.unfinished:
            inbox.put_nowait(HTTPException(503, "the server is shutting down"))

    async def _answer(self, job: Job, choice: int, inbox: _Inbox) -> None:
        try:
            async with aclosing(
                self._model.astream(job.prompt, **job.keywords_of(choice))
            ) as chunks:
                async for chunk in chunks:
                    inbox.put_nowait((choice, chunk))
        except Exception as error:
            inbox.put_nowait(error)


class GenerationResponse(Response):
    """A response that stops its job when the client leaves, streaming or not."""

    def __init__(self, jobs: Jobs, reply: Reply) -> None:
        super().__init__()
        self._jobs, self._reply = jobs, reply
        self._results: dict[int, Result] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._jobs.submit(self._reply.job) as inbox:
                watcher = asyncio.create_task(_abort_on_disconnect(receive, inbox))
                try:
                    if self._reply.job.stream:
                        return await self._stream(inbox, send)
                    body = json.dumps(await self._whole(inbox))
                finally:
                    watcher.cancel()
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _next(self, inbox: _Inbox) -> tuple[int, Chunk] | None:
        if len(self._results) == self._reply.job.choices:
            return None
        if isinstance(news := await inbox.get(), Exception):
            raise news
        if result := news[1].result:
            self._results[news[0]] = result
        return news

    async def _whole(self, inbox: _Inbox) -> Body:
        while await self._next(inbox):
            pass
        return self._reply.whole([self._results[i] for i in sorted(self._results)])

    async def _stream(self, inbox: _Inbox, send: Send) -> None:
        reply, news = self._reply, await self._next(inbox)  # first, so a bad request has its status
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while news:
                body = b"".join(map(reply.framed, reply.events(*news)))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                await asyncio.sleep(0)  # or a backlog is written to a client that has left
                news = await self._next(inbox)
            last = reply.ending
        except Exception as error:
            last = reply.framed(describe(error)[1])
        await send({"type": "http.response.body", "body": last})


async def _abort_on_disconnect(receive: Receive, inbox: _Inbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.put_nowait(client_left())
