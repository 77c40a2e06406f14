"""The WebSocket endpoint of a model, as a plain ASGI application."""

import asyncio
import contextlib
import itertools

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from gestures.common.errors import InputError
from gestures.serving.backpressure import ACK, has_extension
from gestures.serving.http.auth import AccessPolicy
from gestures.serving.packets import REQUIRED_BYTES
from gestures.serving.streaming import protocol
from gestures.serving.streaming.handshake import (
    ClientDisconnectedError,
    HandshakeReader,
    receive_message,
)
from gestures.serving.streaming.protocol import CloseCode, Start, StreamClosedError
from gestures.serving.streaming.queues import StreamQueues
from gestures.serving.streaming.scheduler import StreamScheduler

_MESSAGES_PER_YIELD = 64
_ACK_INTERVAL_BYTES, _MAX_PENDING_ACKS = 256 << 10, 4  # The proxy buffers about 1 MiB.


class StreamEndpoint:
    def __init__(self, scheduler: StreamScheduler, access: AccessPolicy):
        self._scheduler, self._access, self._limits = scheduler, access, scheduler.limits
        self._handshake_reader = HandshakeReader(access, scheduler.limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        await receive()
        if self._access.is_cross_site(headers):
            self._scheduler.metrics.errors.labels(403).inc()
            await send({"type": "websocket.close", "code": 1008})  # Before `accept`, this is a 403.
            return
        await send({"type": "websocket.accept"})
        # ASGI servers raise OSError for a closed socket.
        with contextlib.suppress(ClientDisconnectedError, OSError):
            try:
                start = await self._handshake_reader.receive_start(receive, headers)
                await self._run_stream(start, receive, send, has_extension(scope, ACK))
            except StreamClosedError as close_error:
                if close_error.code != CloseCode.RESTART:
                    self._scheduler.metrics.errors.labels(int(close_error.code)).inc()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._limits.send_seconds):
                        await protocol.send_close(send, close_error)

    async def _run_stream(self, start: Start, receive: Receive, send: Send, has_acks: bool) -> None:
        queues, ack_window = (
            self._scheduler.open_stream(start),
            asyncio.Semaphore(_MAX_PENDING_ACKS),
        )
        tasks = [
            asyncio.create_task(self._read_messages(queues, receive, ack_window)),
            asyncio.create_task(
                self._write_messages(queues, send, ack_window if has_acks else None)
            ),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            raise next(filter(None, [task.exception() for task in done]))
        finally:
            for task in tasks:
                task.cancel()
            self._scheduler.remove_stream(queues)

    async def _read_messages(
        self, queues: StreamQueues, receive: Receive, ack_window: asyncio.Semaphore
    ) -> None:
        """Never block on the model, because Ray's proxy would then queue without limit."""
        for message_count in itertools.count(1):
            message = await receive_message(receive, self._limits.idle_seconds)
            try:
                if message is None:
                    ack_window.release()
                elif isinstance(message, bytes):
                    queues.put_audio(message)
                else:
                    queues.put_message(protocol.decode_message(message), len(message))
            except InputError as error:
                raise StreamClosedError(CloseCode.MALFORMED, str(error)) from None
            self._scheduler.schedule(queues)
            if isinstance(message, str) or not message_count % _MESSAGES_PER_YIELD:
                # Yield, so that buffered messages cannot starve the event loop.
                await asyncio.sleep(0)

    async def _write_messages(
        self, queues: StreamQueues, send: Send, ack_window: asyncio.Semaphore | None
    ) -> None:
        """Ray's `send` never blocks on the client, so the proxy's acks provide backpressure."""
        bytes_since_ack = 0
        while True:
            data = await queues.get_output()
            payload_key, bytes_since_ack = (
                "bytes" if isinstance(data, bytes) else "text",
                bytes_since_ack + len(data),
            )
            message: dict[str, object] = {"type": "websocket.send", payload_key: data}
            try:
                async with asyncio.timeout(self._limits.send_seconds):
                    if ack_window and bytes_since_ack >= _ACK_INTERVAL_BYTES:
                        await ack_window.acquire()
                        message, bytes_since_ack = message | {ACK: True}, 0
                    await send(message | {REQUIRED_BYTES: queues.required_audio_bytes})
            except TimeoutError:
                raise StreamClosedError(
                    CloseCode.TIMEOUT, "the client is not reading its frames"
                ) from None
            self._scheduler.schedule(queues)
