"""uvicorn's HTTP protocol with the limits that it lacks: header and write timeouts, and header sizes.

Request bodies are limited by the application, in `inlier.service.bodies`.
"""

import asyncio
from operator import attrgetter

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 60.0
MAX_HEADER_BYTES = 64 * 2**10
MAX_HEADER_COUNT = 100
MAX_PIPELINED_REQUESTS = 16


class BoundedHttpProtocol(HttpToolsProtocol):
    """Bounds the time and the memory that a connection can hold outside the application.

    An exception in a parser callback makes the base class close the connection, after a 400 response unless
    requests are pipelined.
    """

    # Runs whenever no request is in progress, so it also covers the unread body of a refused request.
    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _header_byte_count = 0  # received since the last complete header section or body chunk
    _idle_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.limit_concurrency is not None and len(self.connections) >= self.limit_concurrency:
            self._evict_idle_connection()
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._header_timer)
        _cancel_timer(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request headers exceed {MAX_HEADER_BYTES:,} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADER_COUNT:
            raise ValueError(f"The request has more than {MAX_HEADER_COUNT} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ValueError(f"More than {MAX_PIPELINED_REQUESTS} requests are pipelined.")
        super().on_headers_complete()
        _cancel_timer(self._header_timer)
        self._header_byte_count = 0

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.flow.write_paused:
            self._start_header_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel_timer(self._write_timer)
        if self.cycle.response_complete:
            self._start_header_timer()

    @property
    def _is_idle(self) -> bool:
        return self._header_timer is not None and not self._header_timer.cancelled()

    def _start_header_timer(self) -> None:
        _cancel_timer(self._header_timer)
        self._idle_since = self.loop.time()
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _evict_idle_connection(self) -> None:
        """Close the connection that has been idle longest, so that idle clients cannot lock out others."""
        idle_connections = (
            connection
            for connection in self.connections
            if isinstance(connection, BoundedHttpProtocol) and connection._is_idle
        )
        if oldest := min(idle_connections, key=attrgetter("_idle_since"), default=None):
            self.connections.discard(oldest)
            oldest.transport.abort()


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
