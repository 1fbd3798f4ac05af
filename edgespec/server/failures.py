"""Errors as OpenAI's and Anthropic's clients expect them."""

from __future__ import annotations

import json
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgespec.errors import EdgespecError, UsageError
from edgespec.text.codec import PromptTooLong

_log = logging.getLogger(__name__)
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body for an error."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EdgespecError):
        status, message = 400 if isinstance(error, UsageError) else 500, str(error)
    else:
        _log.error("a request failed", exc_info=error)
        status, message = 500, "the server failed; its log has the cause"
    kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    described = {"message": message, "type": kind, "param": None, "code": code}
    return status, {"type": "error", "error": described}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(json.dumps(body), status, headers, "application/json")


def client_left() -> HTTPException:
    """Ends a request quietly. Nobody is there to receive its status."""
    return HTTPException(499, "the client left")
