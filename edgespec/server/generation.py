"""Sends one job's answer to its client."""

from __future__ import annotations

import asyncio
import json

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgespec.server.failures import client_left, describe, error_response
from edgespec.server.jobs import Body
from edgespec.server.replies import Reply
from edgespec.server.worker import Answer, Worker


class GenerationResponse(Response):
    """A response that stops its job when the client leaves, streaming or not."""

    def __init__(self, worker: Worker, reply: Reply) -> None:
        super().__init__()
        self._worker = worker
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._worker.submit(self._reply.job) as answer:
                watcher = asyncio.create_task(_abort_on_disconnect(receive, answer))
                try:
                    if self._reply.job.stream:
                        return await self._stream(answer, send)
                    body = json.dumps(await self._whole(answer))
                finally:
                    watcher.cancel()
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _whole(self, answer: Answer) -> Body:
        while (result := (await answer.next_chunk()).result) is None:
            pass
        return self._reply.whole(result)

    async def _stream(self, answer: Answer, send: Send) -> None:
        chunk = await answer.next_chunk()  # before the headers, so a bad request gets its status
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while True:
                body = b"".join(map(_event, self._reply.events(chunk)))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                if chunk.result is not None:
                    break
                await asyncio.sleep(0)  # or a backlog is written to a client that has left
                chunk = await answer.next_chunk()
            last = b"data: [DONE]\n\n"
        except Exception as error:
            last = _event(describe(error)[1])
        await send({"type": "http.response.body", "body": last})


def _event(body: Body) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


async def _abort_on_disconnect(receive: Receive, answer: Answer) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    answer.abort(client_left())
