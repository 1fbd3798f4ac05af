"""Closes connections that hold a place and do nothing. uvicorn would keep them for ever."""

import asyncio
import math

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 256
HEADER_SECONDS = 10.0  # for a request's headers to arrive
UNREAD_SECONDS = 60.0  # for a client to take any of its answer


class Connection(H11Protocol):
    _waiting_since = math.inf
    _silence: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        others = [c for c in self.connections if isinstance(c, Connection)]
        others = [c for c in others if not c.transport.is_closing()]
        idle = [c for c in others if c._is_idle]
        if idle and len(others) + 1 >= MAX_CONNECTIONS:
            min(idle, key=lambda c: c._waiting_since).transport.abort()
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._silence, self._stall)):
            timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
        super().resume_writing()

    @property
    def _is_idle(self) -> bool:
        answered = self.cycle is None or self.cycle.response_complete
        return answered and not self.transport.get_write_buffer_size()

    def _await_request(self) -> None:
        if self._silence:
            self._silence.cancel()
        self._waiting_since = self.loop.time()
        self._silence = self.loop.call_later(HEADER_SECONDS, self._close_if_silent)

    def _close_if_silent(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
