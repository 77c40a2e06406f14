"""Middleware for Ray's proxy that coalesces audio packets until they can produce a frame.

Each message from the proxy to a replica is an actor call, which costs more than a model step. A
replica therefore attaches to its frames the amount of audio that the next frames require, and the
proxy buffers audio up to that amount. This delays no frame, and the service also works without it.
"""

import gc
from collections import deque

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gestures.serving.backpressure import AckMiddleware, UploadBackpressureMiddleware
from gestures.serving.http.auth import HideRoutesMiddleware
from gestures.serving.http.connections import install_timeouts

# An ASGI message key. Its value counts audio bytes from the start of the connection.
REQUIRED_BYTES = "gestures.wanted"


class PacketCoalescingMiddleware:
    def __init__(self, app: ASGIApp):
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            await self.app(scope, receive, send)
            return
        required_bytes = received_bytes = 0
        pending_messages: deque[Message] = deque()

        async def receive_coalesced() -> Message:
            nonlocal received_bytes
            buffer = bytearray()
            while not pending_messages:
                message = await receive()
                if (audio := message.get("bytes")) is None:
                    pending_messages.append(message)
                elif (received_bytes := received_bytes + len(audio)) < required_bytes or buffer:
                    buffer += audio
                else:
                    return message
                if buffer and (pending_messages or received_bytes >= required_bytes):
                    return {"type": "websocket.receive", "bytes": bytes(buffer)}
            return pending_messages.popleft()

        async def send_and_track(message: Message) -> None:
            nonlocal required_bytes
            required_bytes = message.pop(REQUIRED_BYTES, 0)
            await send(message)

        await self.app(scope, receive_coalesced, send_and_track)


# Each wraps the one before it.
MIDDLEWARE_CLASSES = (
    AckMiddleware,
    PacketCoalescingMiddleware,
    UploadBackpressureMiddleware,
    HideRoutesMiddleware,
)


def middleware() -> list[Middleware]:
    """Configure the proxy. `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` names this function."""
    install_timeouts()
    gc.freeze()  # A full garbage collection of Ray's modules would pause every stream.
    return [Middleware(middleware_class) for middleware_class in MIDDLEWARE_CLASSES]
