"""Graceful shutdown for `gestures serve`. `serve.shutdown` alone stops the proxy immediately."""

import contextlib
import time
from collections.abc import Callable, Sequence

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from gestures.ray_utils import compat
from gestures.serving import deployments
from gestures.serving.http import connections

_POLL_SECONDS = 0.1


def remove_service(model_names: Sequence[str], api: DeploymentHandle | None) -> None:
    """Drain the service for up to `SHUTDOWN_SECONDS`, and delete its applications.

    `api` is None if the service never became ready. A `KeyboardInterrupt` ends the drain early.
    """
    deadline = time.monotonic() + deployments.SHUTDOWN_SECONDS
    try:
        if api:
            with contextlib.suppress(TimeoutError, RayError, RayServeException):
                api.drain.remote().result(timeout_s=deployments.SHUTDOWN_SECONDS)
    finally:
        names = {deployments.API_APPLICATION, *map(deployments.get_application_name, model_names)}
        for name in names:
            compat.start_deleting_application(name)
    # A replica stops only after the proxy has received its last messages.
    _wait_until(lambda: not names & serve.status().applications.keys(), deadline)


def wait_for_proxies_to_flush() -> None:
    """Wait for up to `SHUTDOWN_SECONDS` until clients have received every buffered response."""
    deadline = time.monotonic() + deployments.SHUTDOWN_SECONDS
    _wait_until(lambda: not any(compat.call_in_proxies(connections.count_unsent_bytes)), deadline)


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
