"""The HTTP API in front of every model. Streams do not pass through it."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Mapping
from typing import Annotated, Any, Protocol

from fastapi import (
    Depends,
    FastAPI,
    Form,
    HTTPException,
    Request,
    Response,
    WebSocket,
    WebSocketDisconnect,
)
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gestures.pipeline.output import MEDIA_TYPES
from gestures.serving import metrics
from gestures.serving.http.auth import DOCS_ASSETS_PATH, AccessPolicy, AuthMiddleware, render_error
from gestures.serving.http.form import (
    MAX_TEXT_FIELD_BYTES,
    GenerateRequest,
    GenerationJob,
    GenerationResponse,
    check_form_parts,
)
from gestures.serving.limits import CLIENT_DISCONNECTED, ErrorResponse, Limits
from gestures.serving.streaming import protocol
from gestures.serving.streaming.handshake import ClientDisconnectedError, HandshakeReader
from gestures.serving.streaming.protocol import CloseCode, StreamClosedError

_MAX_BUFFERED_BYTES = 1 << 30  # The total size of all buffered uploads.
# The minimum size charged per request, which bounds the request count while a model is down.
_MIN_REQUEST_BYTES = 2 << 20
_BACKEND_TIMEOUT_SECONDS = 5
_MAX_WARNINGS = 4  # They must fit in a response header.
_DRAIN_POLL_SECONDS = 0.05


class UnavailableError(Exception):
    """A model has no replica that can handle the request."""


class Backend(Protocol):
    """A `Replica`, or a handle to a model's replicas."""

    async def get_info(self) -> dict[str, Any]: ...

    async def generate(self, job: GenerationJob) -> GenerationResponse | ErrorResponse: ...

    async def get_rest_glb(self) -> bytes: ...

    async def collect_metrics(self) -> list[Metric]: ...


def get_stream_path(name: str) -> str:
    return f"/v1/models/{name}/stream"


class Gateway:
    def __init__(self, models: Mapping[str, Backend], access: AccessPolicy):
        self._models, self._access = models, access
        self._metrics, self._buffered_bytes = metrics.Metrics(""), 0
        self._handshake_reader = HandshakeReader(access, Limits())
        self._is_draining, self._active_request_count = False, 0

    async def drain(self) -> None:
        """Answer new HTTP requests with 503, and return when the active ones have finished."""
        self._is_draining = True
        while self._active_request_count:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _track_requests(self, app: ASGIApp) -> ASGIApp:
        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
            elif self._is_draining:
                await render_error(ErrorResponse(503, "the server is shutting down"))(
                    scope, receive, send
                )
            else:
                self._active_request_count += 1
                try:
                    await app(scope, receive, send)
                finally:
                    self._active_request_count -= 1

        return handle_request

    def build_app(self) -> FastAPI:
        app = FastAPIOffline(
            title="gestures",
            summary="Speech in, 3D body animation out.",
            description=f"Live audio goes to the WebSocket at `{get_stream_path('{name}')}`.",
            redoc_url=None,
            static_url=DOCS_ASSETS_PATH,
            form_limits={"max_part_size": MAX_TEXT_FIELD_BYTES},
        )
        app.add_middleware(self._track_requests)
        app.add_middleware(AuthMiddleware, access=self._access, metrics=self._metrics)
        # With a key, any origin is safe, because a browser never sends the key automatically.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=["*"] if self._access.key_digest else self._access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
            expose_headers=["Gestures-Words", "Gestures-Notes", "Retry-After"],
        )
        for error_class in (RequestValidationError, StarletteHTTPException, UnavailableError):
            app.exception_handler(error_class)(_handle_error)
        app.get("/", include_in_schema=False)(self.get_playground)
        app.get("/v1/models")(self.list_models)
        app.post(
            "/v1/models/{name}/generate",
            response_class=Response,
            dependencies=[Depends(check_form_parts)],
        )(self.generate)
        app.get("/v1/models/{name}/rest.glb", response_class=Response)(self.get_rest_glb)
        app.get("/metrics", response_class=Response)(self.get_metrics)
        app.websocket(get_stream_path("{name}"))(self._reject_stream)
        return app

    def get_playground(self) -> HTMLResponse:
        from gestures.viewer.playground import build_playground_html

        return HTMLResponse(build_playground_html(), headers={"X-Frame-Options": "DENY"})

    async def list_models(self) -> dict[str, Any]:
        """List the models. The status is 503 until every model is loaded and warmed up."""
        models = []
        for name, model in self._models.items():
            try:
                models.append(
                    {"name": name}
                    | await asyncio.wait_for(model.get_info(), _BACKEND_TIMEOUT_SECONDS)
                )
            except TimeoutError:
                raise UnavailableError(f"{name} is not ready") from None
        return {"models": models}

    async def generate(
        self,
        name: str,
        request: Request,
        form: Annotated[GenerateRequest, Form(media_type="multipart/form-data")],
    ) -> Response:
        """Generate motion for one recording. `Gestures-Words` counts the words that were used."""
        model, sizes = self._get_backend(name), form.get_upload_sizes()
        size = max(sum(sizes.values()), _MIN_REQUEST_BYTES)
        if self._buffered_bytes + size > _MAX_BUFFERED_BYTES:
            raise UnavailableError("too many uploads are waiting")
        self._buffered_bytes += size
        try:
            result = await _cancel_on_disconnect(request, model.generate(await form.to_job()))
        finally:
            self._buffered_bytes -= size
        if isinstance(result, ErrorResponse):
            return render_error(result)
        headers = {
            # `result.format` is validated and the JSON is ASCII, so both are safe in a header.
            "Content-Disposition": f'attachment; filename="motion.{result.format}"',
            "X-Content-Type-Options": "nosniff",
            "Gestures-Words": str(result.word_count),
            "Gestures-Notes": json.dumps(
                [warning[:250] for warning in result.warnings[:_MAX_WARNINGS]]
            ),
        }
        return Response(result.data, headers=headers, media_type=MEDIA_TYPES[result.format])

    async def get_rest_glb(self, name: str) -> Response:
        """Return a skinned figure on the model's skeleton, in its rest pose."""
        return Response(await self._get_backend(name).get_rest_glb(), media_type=MEDIA_TYPES["glb"])

    async def get_metrics(self) -> Response:
        """Return every replica's metrics in the Prometheus text format."""
        calls = (
            asyncio.wait_for(model.collect_metrics(), _BACKEND_TIMEOUT_SECONDS)
            for model in self._models.values()
        )
        families = [
            family for family in self._metrics.collect_families() if family.type == "counter"
        ]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            families += result if isinstance(result, list) else []
        return Response(metrics.render_metrics(families), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _reject_stream(self, name: str, socket: WebSocket) -> None:
        """Close a WebSocket whose path matched no model application's route."""
        if self._access.is_cross_site(socket.headers):
            await socket.close()
            return
        close_error = StreamClosedError(
            CloseCode.MODEL_NOT_FOUND, f"there is no model named {name}"
        )
        if name in self._models:
            close_error = StreamClosedError(CloseCode.OVERLOADED, f"{name} is not ready; try again")
        await socket.accept()
        with contextlib.suppress(ClientDisconnectedError, WebSocketDisconnect):
            # Otherwise the close code would reveal model names.
            if not self._access.is_authorized(socket.headers):
                try:
                    await self._handshake_reader.receive_start(socket.receive, socket.headers)
                except StreamClosedError as rejection:
                    close_error = rejection
            self._metrics.errors.labels(int(close_error.code)).inc()
            await protocol.send_close(socket.send, close_error)

    def _get_backend(self, name: str) -> Backend:
        if name not in self._models:
            model_names = ", ".join(self._models)
            raise HTTPException(404, f"there is no model named {name}; choose from {model_names}")
        return self._models[name]


async def _cancel_on_disconnect[Value](
    request: Request, awaitable: Awaitable[Value]
) -> Value | ErrorResponse:
    """Await `awaitable`, and cancel it if the client disconnects. The body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work_task = asyncio.ensure_future(awaitable)
    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        return work_task.result() if work_task.done() else CLIENT_DISCONNECTED
    finally:
        work_task.cancel()
        disconnect_task.cancel()


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = (
            f"{details['loc'][:2][-1]}: {_describe_validation_error(details)}"
            for details in error.errors()
        )
        return render_error(ErrorResponse(422, "; ".join(messages)))
    if isinstance(error, StarletteHTTPException):
        if " exceeded maximum size " in error.detail:  # Starlette's form parsers report 400.
            limit = f"{MAX_TEXT_FIELD_BYTES >> 20} MiB"
            return render_error(
                ErrorResponse(413, f"a text field is larger than the limit of {limit}")
            )
        return render_error(ErrorResponse(error.status_code, error.detail))
    return render_error(ErrorResponse(503, f"{error}; try again"))


def _describe_validation_error(details: dict[str, Any]) -> str:
    if details["type"] == "extra_forbidden":
        return "unknown field"
    return "must be an uploaded file" if "UploadFile" in details["msg"] else details["msg"]
