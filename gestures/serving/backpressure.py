"""Backpressure for Ray's proxy, whose own queues are unbounded in both directions.

The middleware provides two ASGI extensions. The service also works without them, and other
applications behind the same proxy are unaffected.
"""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Each is a key in a scope's `extensions`, and the type of a message.
REQUEST_BODY = "gestures.go_ahead"  # From the application: start reading the request body.
ACK = "gestures.receipt"  # To the application: a message with this key was sent to the client.

_MODELS_PATH = "/v1/models/"
_BODY_CHUNK_BYTES = 4 << 20
# For the client to read the queued messages after the replica has closed the socket.
_FLUSH_TIMEOUT_SECONDS = 30


def has_extension(scope: Scope, extension: str) -> bool:
    return extension in scope.get("extensions", {})


def _add_extension(scope: Scope, extension: str) -> Scope:
    return {**scope, "extensions": {**scope.get("extensions", {}), extension: {}}}


class UploadBackpressureMiddleware:
    """Reads a large body only after the application has admitted its request.

    It also coalesces the body into large chunks, because each chunk costs an actor call.
    """

    def __init__(self, app: ASGIApp):
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(_MODELS_PATH):
            await self.app(scope, receive, send)
            return
        headers, admitted_event = Headers(scope=scope), asyncio.Event()
        if (
            "transfer-encoding" in headers
            or int(headers.get("content-length", 0)) > _BODY_CHUNK_BYTES
        ):
            scope = _add_extension(scope, REQUEST_BODY)
        else:
            admitted_event.set()

        async def receive_coalesced() -> Message:
            await admitted_event.wait()
            body = bytearray()
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) >= _BODY_CHUNK_BYTES or not message.get("more_body"):
                    return {**message, "body": bytes(body)}
            return message

        async def send_or_admit(message: Message) -> None:
            if message["type"] == REQUEST_BODY:
                admitted_event.set()
            else:
                await send(message)

        await self.app(scope, receive_coalesced, send_or_admit)


class AckMiddleware:
    """Acknowledges messages that were sent to the client, so that a replica can pause its output.

    The proxy never blocks on the client. Otherwise it would miss the replica's close, and would
    keep queueing audio that is never consumed.
    """

    def __init__(self, app: ASGIApp):
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket" or not scope["path"].startswith(_MODELS_PATH):
            await self.app(scope, receive, send)
            return
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        send_queue: asyncio.Queue[Message | None] = asyncio.Queue()
        is_app_running = True

        async def read_messages() -> None:
            while True:
                message = await receive()
                if is_app_running:
                    incoming.put_nowait(message)
                if message["type"] == "websocket.disconnect":
                    return

        async def write_messages() -> None:
            try:
                while message := await send_queue.get():
                    needs_ack = message.pop(ACK, False)
                    await send(message)
                    if needs_ack:
                        incoming.put_nowait({"type": ACK})
            finally:
                incoming.put_nowait({"type": "websocket.disconnect", "code": 1006})

        read_task, write_task = (
            asyncio.create_task(read_messages()),
            asyncio.create_task(write_messages()),
        )
        try:
            await self.app(_add_extension(scope, ACK), incoming.get, send_queue.put)
            # Keep reading, or a client that is blocked in a send would never see the close frame.
            is_app_running = False
            send_queue.put_nowait(None)
            with contextlib.suppress(OSError):  # A timeout or a disconnect.
                await asyncio.wait_for(write_task, _FLUSH_TIMEOUT_SECONDS)
        finally:
            read_task.cancel()
            write_task.cancel()
