"""Reads a request's JSON within limits of size, time and depth."""

from __future__ import annotations

import asyncio
import json
from itertools import chain
from typing import Any, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from edgespec.errors import UsageError
from edgespec.server.failures import client_left
from edgespec.server.jobs import Body

_UPLOAD_SECONDS = 30
_MAX_DEPTH = 100


async def read_body(request: Request, limit: int) -> Body:
    data = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise HTTPException(413, f"the request is larger than {limit:,} bytes")
    except TimeoutError:
        raise HTTPException(408, f"the request took over {_UPLOAD_SECONDS} s to arrive") from None
    except ClientDisconnect:
        raise client_left() from None
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise UsageError("the request must be a JSON object")
    _check_depth(body)
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _check_depth(body: Body) -> None:
    """Once here, so that no code that walks a schema or a message can run out of stack."""
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]
    if level:
        raise UsageError(f"the request is nested more than {_MAX_DEPTH} deep")
