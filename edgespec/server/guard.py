"""Who may call the server."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.errors import UsageError
from edgespec.server.failures import error_response

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key and all("!" <= c <= "~" for c in api_key)):
        raise UsageError("the API key must not be empty, and is ASCII with no spaces")


def checked_origins(origins: Iterable[str], *, has_key: bool) -> list[str]:
    checked = [origin.lower().removesuffix("/") for origin in origins]
    for origin in checked:
        if origin == "*" and not has_key:
            raise UsageError("to allow every origin, set an API key: any web page could call")
        if origin != "*" and not re.fullmatch(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}", origin):
            raise UsageError(f"an origin looks like http://localhost:5173, not {origin!r:.80}")
    return checked


class Guard:
    """Keeps out web pages from elsewhere, and callers without the key.

    A foreign page shows itself in Origin. One that has pointed its own domain at this machine
    shows itself in Host, which is why a name must be known while any IP address will do.
    """

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        hosts: Iterable[str],
        origins: Iterable[str],
        open_paths: Iterable[str],
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._origins, self._open_paths = frozenset(origins), frozenset(open_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._app if refusal is None else error_response(refusal))(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._knows(host):
            return HTTPException(403, f"unknown host {host!r}; name it with --allow-host")
        origin = headers.get("origin")
        known = {f"http://{host}", f"https://{host}", *self._origins}
        if origin is not None and known.isdisjoint((origin.lower(), "*")):
            return HTTPException(403, f"pages from {origin!r} need --allow-origin to call this")
        if self._api_key is None or scope["path"] in self._open_paths:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(hmac.compare_digest(key.strip().encode(), self._api_key.encode()) for key in keys):
            return None
        return HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    def _knows(self, host: str) -> bool:
        parts = _HOST.fullmatch(host)
        if parts is None:
            return False
        name = parts[1] or parts[2]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._hosts
        return True
