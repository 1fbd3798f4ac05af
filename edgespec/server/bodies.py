"""Reads a request's JSON within limits of size, time and depth."""

from __future__ import annotations

import asyncio
import json
from typing import NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from edgespec.errors import UsageError
from edgespec.server.failures import client_left
from edgespec.server.jobs import Body
from edgespec.text.codec import check_nesting

_UPLOAD_SECONDS = 30
_MAX_BRACKETS = 300_000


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
    if data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:  # each may become a Python object
        raise UsageError(f"the request has more than {_MAX_BRACKETS:,} opening brackets")
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise UsageError("the request must be a JSON object")
    check_nesting(body, "the request")
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
