"""Authentication, cross-site checks and the request size limit."""

import hashlib
import hmac
import ipaddress
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gestures.common.errors import InputError
from gestures.serving.backpressure import REQUEST_BODY, has_extension
from gestures.serving.limits import MAX_DETAIL_CHARACTERS, ErrorResponse
from gestures.serving.metrics import Metrics

KEY_VARIABLE = "GESTURES_API_KEY"
MAX_UPLOAD_BYTES = 400 << 20
DOCS_ASSETS_PATH = "/docs/files"

_TOO_LARGE_DETAIL = f"the request is larger than the limit of {MAX_UPLOAD_BYTES >> 20} MiB"
# A browser loads these before the user can enter a key.
_PUBLIC_PATHS = ("/", "/docs", "/openapi.json")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def hash_key(key: str) -> str:
    return hashlib.sha256(key.strip().encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class AccessPolicy:
    is_local: bool  # Whether the server listens on loopback only.
    key_digest: str | None  # The key itself never enters Ray's stored configuration.
    origins: tuple[str, ...] = ()  # Cross-site origins that need no key.

    @classmethod
    def from_host(
        cls, host: str, no_auth: bool = False, origins: Iterable[str] = ()
    ) -> AccessPolicy:
        """Return the policy for a server on `host`, with the key from `GESTURES_API_KEY`."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (is_loopback(host) or key or no_auth):
            raise InputError(
                f"other machines could reach this server: set {KEY_VARIABLE}, "
                "or opt out with --no-auth (`no_auth: true` in a config)"
            )
        origins = tuple(origin.rstrip("/").lower() for origin in origins)
        if invalid_origins := [origin for origin in origins if "://" not in origin]:
            raise InputError(
                f"'{invalid_origins[0]}' is not an origin such as http://localhost:5173"
            )
        return cls(is_loopback(host), hash_key(key) if key else None, origins)

    def is_authorized(self, headers: Headers, key: str | None = None) -> bool:
        if not self.key_digest:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        client_key = key or (bearer if scheme.lower() == "bearer" else "")
        return hmac.compare_digest(hash_key(client_key), self.key_digest)

    def is_cross_site(self, headers: Headers) -> bool:
        """Return whether a request to a server with no key may come from another site.

        Any web page could otherwise post to the server, or read its responses through DNS
        rebinding.
        """
        if self.key_digest:
            return False
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            if (
                origin is not None
                and origin not in self.origins
                and urlsplit(origin).netloc != host
            ):
                return True
            return self.is_local and not is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            return True

    def check_headers(self, headers: Headers) -> ErrorResponse | None:
        if not self.is_authorized(headers):
            return ErrorResponse(401, "send the API key as `Authorization: Bearer KEY`")
        if self.is_cross_site(headers):
            return ErrorResponse(
                403, f"other sites and host names need {KEY_VARIABLE} or --allow-origin"
            )
        return None


def render_error(rejection: ErrorResponse) -> Response:
    # Escape to ASCII, because `detail` may quote lone surrogates.
    body = json.dumps({"detail": rejection.detail[:MAX_DETAIL_CHARACTERS]})
    headers = {"Retry-After": "2"} if rejection.status == 503 else None
    return Response(body, rejection.status, headers, "application/json")


class HideRoutesMiddleware:
    """Answers Ray's `/-/routes`, which lists the models without a key, as `/-/healthz`.

    Both have the same status, so a load balancer can probe either.
    """

    def __init__(self, app: ASGIApp):
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root_path = scope.get("root_path", "")
        if scope.get("path", "")[len(root_path) :] == "/-/routes":
            scope = {**scope, "path": f"{root_path}/-/healthz"}
        await self.app(scope, receive, send)


class AuthMiddleware:
    """Rejects an unauthorized or oversized request before its body is stored."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, metrics: Metrics):
        self.app, self.access, self.error_counter = app, access, metrics.errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers, received_bytes, is_body_deferred = (
            Headers(scope=scope),
            0,
            has_extension(scope, REQUEST_BODY),
        )

        async def receive_with_limit() -> Message:
            nonlocal received_bytes, is_body_deferred
            if is_body_deferred:
                is_body_deferred = False
                await send({"type": REQUEST_BODY})
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_UPLOAD_BYTES:
                raise HTTPException(413, _TOO_LARGE_DETAIL)
            return message

        async def send_and_count_errors(message: Message) -> None:
            if message.get("status", 0) >= 400:
                self.error_counter.labels(message["status"]).inc()
            await send(message)

        is_public = scope["path"] in _PUBLIC_PATHS or scope["path"].startswith(
            f"{DOCS_ASSETS_PATH}/"
        )
        rejection = None if is_public else self.access.check_headers(headers)
        if not rejection and int(headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            rejection = ErrorResponse(413, _TOO_LARGE_DETAIL)
        try:
            await (render_error(rejection) if rejection else self.app)(
                scope, receive_with_limit, send_and_count_errors
            )
        except Exception:
            self.error_counter.labels(500).inc()
            raise
