"""The start of a WebSocket connection: its first message and its key."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import Receive

from gestures.common.errors import InputError
from gestures.serving.backpressure import ACK
from gestures.serving.http.auth import AccessPolicy
from gestures.serving.limits import Limits
from gestures.serving.streaming import protocol
from gestures.serving.streaming.protocol import CloseCode, Start, StreamClosedError


class ClientDisconnectedError(Exception):
    pass


class HandshakeReader:
    def __init__(self, access: AccessPolicy, limits: Limits):
        self._access, self._limits = access, limits
        self._pending_timeouts: dict[asyncio.Timeout, None] = {}  # The oldest first.

    async def receive_start(self, receive: Receive, headers: Headers) -> Start:
        """Return the `start` message of an authorized client, or raise `Closing`."""
        first_message = await self._receive_first_message(receive)
        try:
            start = (
                protocol.decode_message(first_message) if isinstance(first_message, str) else None
            )
        except InputError as error:
            raise StreamClosedError(CloseCode.MALFORMED, str(error)) from None
        if not isinstance(start, Start):
            raise StreamClosedError(
                CloseCode.MALFORMED, 'the first message must be {"type": "start"}'
            )
        if not self._access.is_authorized(headers, start.key):
            raise StreamClosedError(
                CloseCode.UNAUTHORIZED, "send the API key as `key` in the start message"
            )
        return start

    async def _receive_first_message(self, receive: Receive) -> str | bytes | None:
        """At the limit, evict the oldest pending socket, so that idle sockets block no client."""
        if len(self._pending_timeouts) >= self._limits.unstarted:
            del self._pending_timeouts[oldest := next(iter(self._pending_timeouts))]
            oldest.reschedule(0)
        try:
            async with asyncio.timeout(None) as timeout:
                self._pending_timeouts[timeout] = None
                try:
                    return await receive_message(receive, self._limits.start_seconds)
                finally:
                    self._pending_timeouts.pop(timeout, None)
        except TimeoutError:
            detail = f"over {self._limits.unstarted} sockets have not sent start; try again"
            raise StreamClosedError(CloseCode.OVERLOADED, detail) from None


async def receive_message(receive: Receive, timeout_seconds: float) -> str | bytes | None:
    """Return the next text or binary message, or None for an acknowledgement from the proxy."""
    try:
        async with asyncio.timeout(timeout_seconds):
            message = await receive()
    except TimeoutError:
        raise StreamClosedError(
            CloseCode.TIMEOUT, f"nothing was sent for {timeout_seconds:g} s"
        ) from None
    if message["type"] == ACK:
        return None
    if message["type"] != "websocket.receive":
        raise ClientDisconnectedError
    return message["bytes"] if message.get("text") is None else message["text"]
