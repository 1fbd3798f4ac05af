"""Runs the application on a socket."""

from __future__ import annotations

import ipaddress
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterable

import uvicorn
from starlette.applications import Starlette

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.model import Model
from edgespec.server.app import create_app
from edgespec.server.connections import MAX_CONNECTIONS, Connection

_log = logging.getLogger(__name__)


def serve(
    model: Model,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    *,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serves until interrupted. `on_ready` gets the chat page's URL; port 0 takes any free port.

    Where others can reach the port and no key is given, one is made, and logged as a warning.
    """
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        _log.info("serving %s at %s", model.name, url)
        if api_key is None and (_is_phone() or not ipaddress.ip_address(address).is_loopback):
            api_key = secrets.token_hex(16)
            url += f"/#key={api_key}"  # browsers never send this part
            _log.warning("others can reach this port, so it needs the API key %s", api_key)
        app = create_app(
            model,
            api_key=api_key,
            allowed_hosts=[host, *allowed_hosts],
            allowed_origins=allowed_origins,
        )
        if on_ready is not None:
            on_ready(url)
        Server(app).run([listener])


def _is_phone() -> bool:
    """There, every app can reach a loopback port."""
    on_android = hasattr(sys, "getandroidapilevel") or "TERMUX_VERSION" in os.environ
    return on_android or sys.platform in ("android", "ios")


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"the port must be from 0 to 65535, not {port}")
    if not host:
        raise UsageError("the host is empty; 0.0.0.0 listens on every network")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError, ValueError) as error:
        raise EdgespecError(f"cannot listen on {host} port {port}: {error}") from error
    # Connections inherit this. Without it small events wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Ends the answers under way when told to stop, where uvicorn would wait for them."""

    def __init__(self, app: Starlette) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,  # logging is the application's to set up
            http=Connection,
            ws="none",
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)
        self._jobs = app.state.jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.abort_all()
        await super().shutdown(sockets)
