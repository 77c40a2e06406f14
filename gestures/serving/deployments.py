"""The Ray Serve applications: one per model, and one for the HTTP API.

A model's application owns its WebSocket route, so Ray's proxy connects a stream directly to the
replica that holds its state, and no packet needs a call between deployments.
"""

import asyncio
import contextlib
import gc
import sys
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from pydantic import Field, NonNegativeFloat, PositiveFloat
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.routing import Router

from gestures.common.errors import InputError, add_error_context
from gestures.common.settings import Settings
from gestures.ray_utils import compat
from gestures.serving.environment import check_proxy_limits
from gestures.serving.http.auth import AccessPolicy, render_error
from gestures.serving.http.form import GenerationJob, GenerationResponse
from gestures.serving.http.gateway import Gateway, UnavailableError
from gestures.serving.limits import ErrorResponse, Limits

API_APPLICATION = "gestures"  # A model's application is named `gestures-NAME`.
MODEL_DEPLOYMENT = "model"  # The only deployment in a model's application.

# Ray returns 500 for a WebSocket beyond this limit, so `Limits` must be reached first.
_MAX_ONGOING_REQUESTS = 100_000
_AUTOSCALING = {
    "min_replicas": 1,
    "max_replicas": 8,
    "target_ongoing_requests": 8,  # Open streams and requests together.
    "upscale_delay_s": 10,
    "downscale_delay_s": 300,
    "look_back_period_s": 15,
}
SHUTDOWN_SECONDS = 300  # Lets long requests finish. Streams close after `Limits.drain_seconds`.
_SHUTDOWN_POLL_SECONDS = 0.25
_GC_DELAY_SECONDS = 1


class _AccessArguments(Settings):
    no_auth: bool = False
    allow_origins: tuple[str, ...] = ()

    def create_policy(self) -> AccessPolicy:
        """Return the policy for the host that this cluster's proxies are bound to."""
        http_options = compat.get_http_options()
        host = http_options.host if http_options else None
        return AccessPolicy.from_host(host or "0.0.0.0", self.no_auth, self.allow_origins)


class ApiArguments(_AccessArguments):
    models: tuple[str, ...] = Field(min_length=1)


class ModelArguments(_AccessArguments):
    run: str
    cpus: PositiveFloat = 1  # Per replica.
    gpus: NonNegativeFloat = 0
    autoscaling: dict[str, Any] = {}  # Overrides for Ray Serve's `autoscaling_config`.
    limits: Limits = Limits()


def api(arguments: dict[str, Any]) -> serve.Application:
    """Build the API application. This and `model` are `import_path`s for Serve configs."""
    config = ApiArguments.parse(arguments)
    check_proxy_limits()
    deployment = serve.deployment(
        serve.ingress()(Api),
        name="api",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=SHUTDOWN_SECONDS,
        graceful_shutdown_wait_loop_s=_SHUTDOWN_POLL_SECONDS,
        max_surge_percent=100,
    )
    return deployment.bind(config.models, config.create_policy())


def model(arguments: dict[str, Any]) -> serve.Application:
    config = ModelArguments.parse(arguments)
    check_proxy_limits()
    cpus = int(config.cpus) or config.cpus
    deployment = serve.deployment(
        serve.ingress()(ModelDeployment),
        name=MODEL_DEPLOYMENT,
        ray_actor_options={"num_cpus": cpus, "num_gpus": config.gpus},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        autoscaling_config=_AUTOSCALING | config.autoscaling,
        graceful_shutdown_timeout_s=SHUTDOWN_SECONDS,
        graceful_shutdown_wait_loop_s=_SHUTDOWN_POLL_SECONDS,
        # A surge that cannot be scheduled would never finish. Without one, Serve stops an old
        # replica first, and requests wait in its router for the new one.
        max_surge_percent=100 if _has_free_resources(cpus, config.gpus) else 0,
        health_check_period_s=2,
        max_constructor_retry_count=3,
    )
    return deployment.bind(config, config.create_policy())


def _has_free_resources(cpus: float, gpus: float) -> bool:
    return any(
        node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus
        for node in compat.get_free_resources_by_node()
    )


def get_application_name(name: str) -> str:
    return f"{API_APPLICATION}-{name}"


class ModelDeployment:
    def __init__(self, config: ModelArguments, access: AccessPolicy):
        # Imported here, so that the API and Serve's controller never load PyTorch.
        from gestures.common.devices import resolve_device
        from gestures.inference.model import load
        from gestures.serving.replica import Replica
        from gestures.serving.streaming.endpoint import StreamEndpoint
        from gestures.serving.threads import run_in_background

        name = serve.get_replica_context().app_name.removeprefix(get_application_name(""))
        core_count, device = max(int(config.cpus), 1), "cuda" if config.gpus else "cpu"
        try:
            resolve_device(device)
        except InputError as error:
            raise InputError(f"{error}, or `gpus: 0` in a Serve config") from None
        loaded_model = run_in_background(core_count, lambda: load(config.run, device, fast=False))
        # Serve routes no traffic to this replica until the warm-up has finished.
        with add_error_context(config.run):
            self._replica = Replica(name, loaded_model, core_count, config.limits)
        self._endpoint = StreamEndpoint(self._replica.scheduler, access)
        self._access = access
        self._shutdown_watcher: asyncio.Task[None] | None = None
        # With the default interval, a background thread could hold the GIL for 5 ms at a time.
        sys.setswitchinterval(0.001)
        # A full garbage collection of the loaded objects would pause every stream for over 0.1 s.
        gc.collect()
        gc.freeze()

    def __serve_build_asgi_app__(self) -> Any:
        fallback_router = Router()  # Handles lifespan events, and returns 404 for every request.

        async def handle_connection(scope: Any, receive: Any, send: Any) -> None:
            if scope["type"] == "http" and (
                rejection := self._access.check_headers(Headers(scope=scope))
            ):
                # Match the API's response for unknown names, so that the status reveals no model.
                return await render_error(rejection)(scope, receive, send)
            if scope["type"] != "websocket":
                return await fallback_router(scope, receive, send)
            self._shutdown_watcher = self._shutdown_watcher or asyncio.create_task(
                self._drain_on_shutdown()
            )
            return await self._endpoint(scope, receive, send)

        return handle_connection

    async def _drain_on_shutdown(self) -> None:
        """Poll, because Serve has no public shutdown hook and drops the sockets at its timeout."""
        while not compat.is_replica_stopping():
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        await self._replica.drain_streams()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._replica, method)(*arguments)


class _ModelBackend:
    """Implements the gateway's `Backend` by calling a model's replicas."""

    def __init__(self, name: str):
        self._name = name
        self._handle: DeploymentHandle | None = None
        self._next_gc_time = 0.0

    async def get_info(self) -> dict[str, Any]:
        return await self._call("get_info")

    async def generate(self, job: GenerationJob) -> GenerationResponse | ErrorResponse:
        return await self._call("generate", job)

    async def get_rest_glb(self) -> bytes:
        return await self._call("get_rest_glb")

    async def collect_metrics(self) -> list[Metric]:
        calls = (await self._get_handle()).broadcast("call", "collect_metrics")
        results = await calls.results_async(return_exceptions=True)
        return [family for result in results if isinstance(result, list) for family in result]

    async def drain_streams(self) -> None:
        with contextlib.suppress(UnavailableError, RayServeException):
            calls = (await self._get_handle()).broadcast("call", "drain_streams")
            await calls.results_async(return_exceptions=True)

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Calls are idempotent, so one is retried once if its replica dies."""
        for _ in range(2):
            try:
                response = (await self._get_handle()).call.remote(method, *arguments)
                try:
                    return await response
                except asyncio.CancelledError:
                    response.cancel()
                    self._schedule_gc()
                    raise
            except RayActorError:
                continue
            except RayServeException:
                break
        raise UnavailableError(f"{self._name} has no replica that responds")

    def _schedule_gc(self) -> None:
        """Serve keeps a cancelled call's upload in a reference cycle, which is rarely collected."""
        loop = asyncio.get_running_loop()
        if self._next_gc_time < loop.time() + _GC_DELAY_SECONDS / 2:
            self._next_gc_time = loop.time() + _GC_DELAY_SECONDS
            loop.call_at(self._next_gc_time, gc.collect)

    async def _get_handle(self) -> DeploymentHandle:
        if self._handle is None:
            try:
                self._handle = await asyncio.to_thread(
                    serve.get_deployment_handle, MODEL_DEPLOYMENT, get_application_name(self._name)
                )
            except KeyError:
                raise UnavailableError(
                    f"no application is named {get_application_name(self._name)}"
                ) from None
        return self._handle


class Api:
    def __init__(self, models: tuple[str, ...], access: AccessPolicy):
        self._models = {name: _ModelBackend(name) for name in models}
        self._gateway = Gateway(self._models, access)
        gc.freeze()

    async def drain(self) -> None:
        """Refuse new work, and return when every request has finished and every stream closed."""
        streams = (backend.drain_streams() for backend in self._models.values())
        await asyncio.gather(self._gateway.drain(), *streams)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._gateway.build_app()
