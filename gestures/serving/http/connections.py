"""Connection timeouts for Ray's proxy. Uvicorn's own timeout covers only idle keep-alives.

They are below ASGI, because an incomplete header never reaches an application.
"""

import asyncio
import json
from enum import Enum, auto

import uvicorn.config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10.0
STALL_TIMEOUT_SECONDS = 30.0
MIN_BODY_PROGRESS_BYTES = 16 << 10  # A body must advance this much within each stall timeout.
_CHECK_INTERVAL_SECONDS = 0.5

_open_transports: set[asyncio.Transport] = set()


class _ReadState(Enum):
    IDLE = auto()
    HEADER = auto()
    BODY = auto()
    WEBSOCKET = auto()


class TimeoutProtocol(HttpToolsProtocol):
    """Closes a connection whose client stalls in a header, in a body or in reading a response."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        _open_transports.add(transport)
        self._has_partial_request = False
        self._unsent_bytes, self._last_write_time = 0, self.loop.time()
        self._set_read_state(_ReadState.HEADER)
        self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_timeouts)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._read_state is _ReadState.IDLE:  # Even a blank line cancels the keep-alive timer.
            self._set_read_state(_ReadState.HEADER)
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._has_partial_request = True
        if self._read_state is not _ReadState.HEADER:
            self._set_read_state(_ReadState.HEADER)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._set_read_state(_ReadState.BODY)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._body_bytes += len(body)
        if self._body_bytes >= MIN_BODY_PROGRESS_BYTES:
            self._set_read_state(_ReadState.BODY)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._has_partial_request = False
        # If the response was sent before the body ended, no keep-alive timer is running.
        is_answered = self.cycle is not None and self.cycle.response_complete
        self._set_read_state(_ReadState.HEADER if is_answered else _ReadState.IDLE)

    def handle_websocket_upgrade(self) -> None:
        self._set_read_state(_ReadState.WEBSOCKET)
        super().handle_websocket_upgrade()

    def _set_read_state(self, state: _ReadState) -> None:
        self._read_state, self._read_start_time, self._body_bytes = state, self.loop.time(), 0

    def _check_timeouts(self) -> None:
        """Polls, because after a WebSocket upgrade this protocol receives no more callbacks."""
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            _open_transports.discard(self.transport)
            return
        self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_timeouts)
        self._check_write_timeout()
        if not self.transport.is_closing():
            self._check_read_timeout()

    def _check_write_timeout(self) -> None:
        unsent_bytes, now = self.transport.get_write_buffer_size(), self.loop.time()
        # An open stream has its own limit, `send_seconds`.
        is_stream = self._read_state is _ReadState.WEBSOCKET and not self.transport.is_closing()
        if is_stream or not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._last_write_time = unsent_bytes, now
        elif now - self._last_write_time > STALL_TIMEOUT_SECONDS:
            self.transport.abort()  # `close` would wait for the buffer to drain.

    def _check_read_timeout(self) -> None:
        if self._read_state not in (_ReadState.HEADER, _ReadState.BODY):
            return
        is_header = self._read_state is _ReadState.HEADER
        is_unanswered = self.cycle is not None and not self.cycle.response_complete
        if self.flow.read_paused or (
            is_unanswered and (is_header or self.cycle.waiting_for_100_continue)
        ):
            self._read_start_time = self.loop.time()  # The client is waiting for the server.
            return
        timeout = HEADER_TIMEOUT_SECONDS if is_header else STALL_TIMEOUT_SECONDS
        if self.loop.time() - self._read_start_time <= timeout:
            return
        if is_header and self._has_partial_request:
            self._write_timeout_response(f"the request header was incomplete after {timeout:g} s")
        elif not is_header and not self.cycle.response_started:
            progress = f"{MIN_BODY_PROGRESS_BYTES >> 10} KiB"
            self._write_timeout_response(f"under {progress} of the body arrived in {timeout:g} s")
        self.transport.close()

    def _write_timeout_response(self, detail: str) -> None:
        body = json.dumps({"detail": detail}).encode()
        self.transport.write(
            b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n"
            b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )


def install_timeouts() -> None:
    """Make `TimeoutProtocol` this process's default. Ray does not expose Uvicorn's `http`."""
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{TimeoutProtocol.__name__}"


def has_timeouts() -> bool:
    return uvicorn.config.HTTP_PROTOCOLS["auto"].startswith(__name__)


def count_unsent_bytes() -> int:
    """Return the size of the responses that this process would truncate if it exited now."""
    return sum(transport.get_write_buffer_size() for transport in list(_open_transports))
