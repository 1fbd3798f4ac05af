"""Reads a request's JSON, within limits of size, time and depth, and checks its fields."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from edgespec.errors import UsageError
from edgespec.server.failures import client_left
from edgespec.text.conversation import check_count, check_nesting

Body = dict[str, Any]

_UPLOAD_SECONDS = 30
_MAX_BRACKETS = 300_000


def field(body: Body, name: str, kind: Any, default: Any = None) -> Any:
    """Null counts as absent."""
    return default if body.get(name) is None else checked(name, body[name], kind)


def objects(body: Body, name: str) -> list[Body]:
    check_count(found := field(body, name, list[Body], []), name)
    return list(found)


def checked(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:  # a ValidationError, or a lone surrogate that msgspec cannot encode
        raise UsageError(f"{name} is not valid: {error}".replace("`$", f"`{name}")) from None


def refuse_unless_neutral(body: Body, neutral_values: Mapping[str, object]) -> None:
    for name, neutral in neutral_values.items():
        if body.get(name) not in (None, neutral):
            raise UsageError(f"{name} is not supported, except as {json.dumps(neutral)}")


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
