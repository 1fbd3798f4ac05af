"""The routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.model import Model
from edgespec.server import pages
from edgespec.server.bodies import Body, read_body
from edgespec.server.failures import error_response
from edgespec.server.generation import GenerationResponse, Jobs
from edgespec.server.guard import Guard, check_key, checked_origins
from edgespec.server.protocols import tokens
from edgespec.server.protocols.chat import ChatReply
from edgespec.server.protocols.completions import CompletionReply
from edgespec.server.protocols.messages import MessagesReply
from edgespec.server.protocols.responses import KeptResponses, ResponsesReply
from edgespec.server.replies import Reply


def create_app(
    model: Model,
    *,
    api_key: str | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    max_queue: int = 256,
    max_body_bytes: int = 4 << 20,
) -> Starlette:
    """An ASGI application over `model`, which stays the caller's to close.

    `allowed_hosts` are the names, beside localhost and IP addresses, that clients may call it by.
    Web pages from `allowed_origins` may call it too. `max_queue` requests may wait behind those
    being answered.
    """
    check_key(api_key)
    if max_queue < 0 or max_body_bytes < 1:
        raise UsageError("max_queue must be at least 0, and max_body_bytes at least 1")
    origins = checked_origins(allowed_origins, has_key=api_key is not None)
    jobs, lookups = Jobs(model, max_queue), asyncio.Semaphore()
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    card["context_length"] = model.context

    def generating(path: str, reply: Callable[[Model, Body], Reply]) -> Route:
        async def endpoint(request: Request) -> Response:
            return GenerationResponse(jobs, reply(model, await read_body(request, max_body_bytes)))

        return Route(path, endpoint, methods=["POST"])

    def looking_up(path: str, answer: Callable[[Body], Body]) -> Route:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, max_body_bytes)
            async with lookups:  # one at a time, which bounds their memory
                found = await asyncio.to_thread(answer, body)
            return Response(json.dumps(found), media_type="application/json")

        return Route(path, endpoint, methods=["POST"])

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != model.name:
            raise HTTPException(404, f"this server's only model is {model.name!r}")
        return JSONResponse(card)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        jobs.abort_all()

    middleware = [
        Middleware(Guard, api_key, tuple(allowed_hosts), origins, [*pages.FILES, "/health"])
    ]
    if origins:  # outermost, since a browser's preflight carries no key
        cors = Middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
        middleware.insert(0, cors)
    app = Starlette(
        routes=[
            generating("/v1/chat/completions", ChatReply),
            generating("/v1/completions", CompletionReply),
            generating("/v1/responses", partial(ResponsesReply, kept=KeptResponses())),
            generating("/v1/messages", MessagesReply),
            looking_up("/v1/messages/count_tokens", partial(tokens.count_tokens, model)),
            looking_up("/tokenize", partial(tokens.tokenize, model)),
            looking_up("/detokenize", partial(tokens.detokenize, model)),
            looking_up("/markdown", pages.markdown),
            Route("/health", health),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            *pages.routes(),
        ],
        middleware=middleware,
        exception_handlers={HTTPException: _report, EdgespecError: _report},
        lifespan=lifespan,
    )
    app.state.jobs = jobs
    return app


async def _report(_: Request, error: Exception) -> Response:
    return error_response(error)
