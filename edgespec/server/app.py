"""The routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.model import Model
from edgespec.server.failures import error_response
from edgespec.server.generation import GenerationResponse
from edgespec.server.guard import Guard, check_key
from edgespec.server.jobs import chat_job, completion_job, read_body
from edgespec.server.replies import ChatReply, CompletionReply
from edgespec.server.worker import Worker

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(
    model: Model,
    *,
    api_key: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_queue: int = 32,
    max_body_bytes: int = 4 << 20,
) -> Starlette:
    """An ASGI application over `model`, which stays the caller's to close.

    `allowed_hosts` are the names, beside localhost and IP addresses, that clients may call it by.
    `max_queue` requests may wait behind the one being answered.
    """
    check_key(api_key)
    if max_queue < 0 or max_body_bytes < 1:
        raise UsageError("max_queue must be at least 0, and max_body_bytes at least 1")
    worker = Worker(model, max_queue)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    card["context_length"] = model.context

    async def chat(request: Request) -> Response:
        job = chat_job(await read_body(request, max_body_bytes), model.context)
        return GenerationResponse(worker, ChatReply(model, job))

    async def complete(request: Request) -> Response:
        job = completion_job(await read_body(request, max_body_bytes))
        return GenerationResponse(worker, CompletionReply(model, job))

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != model.name:
            raise HTTPException(404, f"this server's only model is {model.name!r}")
        return JSONResponse(card)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await worker.close()

    app = Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", complete, methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            *(_page_route(path, *file) for path, file in _PAGE.items()),
        ],
        middleware=[Middleware(Guard, api_key, tuple(allowed_hosts), _PAGE)],
        exception_handlers={HTTPException: _report, EdgespecError: _report},
        lifespan=lifespan,
    )
    app.state.worker = worker
    return app


def _page_route(path: str, name: str, media_type: str) -> Route:
    content = (Path(__file__).parent / "page" / name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route(path, endpoint)


async def _report(_: Request, error: Exception) -> Response:
    return error_response(error)
