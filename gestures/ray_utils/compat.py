"""Every use of Ray's private API.

If Ray changes one, a test fails: the one in `tests/serving` that the function's docstring names, or
else one in `tests/ray_utils/test_compat.py`. `ray.serve` is slow to import, so it is imported
lazily.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray._private import ray_constants, services, state
from ray.exceptions import GetTimeoutError, RayActorError

if TYPE_CHECKING:
    from ray.serve.config import HTTPOptions

_CLOSED_PORT_URL = "http://127.0.0.1:9"
_PROXY_TIMEOUT_SECONDS = 30
_SCHEDULER_PERIOD_SECONDS = 0.1  # Ray Data's own wait while tasks are running.


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make `ray.init` in this block bind to 127.0.0.1 and query no cloud metadata service."""
    start_api_server = services.start_api_server

    def start_api_server_offline(*args: Any, **kwargs: Any) -> Any:
        # The API server queries cloud metadata even with usage reports off. It needs no other
        # host, so it gets a proxy that refuses connections.
        variables = dict.fromkeys(["http_proxy", "https_proxy"], _CLOSED_PORT_URL)
        variables["no_proxy"] = "127.0.0.1,localhost"
        with mock.patch.dict(os.environ, variables | {k.upper(): v for k, v in variables.items()}):
            return start_api_server(*args, **kwargs)

    # Despite its name, this variable also makes the node's address 127.0.0.1 on Linux.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    with mock.patch.object(services, "start_api_server", start_api_server_offline):
        yield


def has_pending_nodes() -> bool:
    """Return whether an autoscaler, of version 1 or 2, is launching nodes."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(str(ray.get_runtime_context().gcs_address), timeout=5)
        return bool(status.pending_launches or status.pending_nodes)
    debug_status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    report = debug_status.get("autoscaler_report") or {}
    return bool(report.get("pending_launches") or report.get("pending_nodes"))


def throttle_scheduler(dataset: Any) -> None:
    """Limit the Ray Data scheduler of `dataset` to ten iterations a second.

    It busy-waits while its output buffer is full, which takes a CPU core away from training.
    """
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class ThrottleCallback(ExecutionCallback):
        next_step_time = 0.0

        def on_execution_step(self, executor: Any) -> None:
            time.sleep(max(self.next_step_time - time.monotonic(), 0))
            self.next_step_time = time.monotonic() + _SCHEDULER_PERIOD_SECONDS

    dataset.context.custom_execution_callback_classes = [ThrottleCallback]


def get_free_resources_by_node() -> list[dict[str, float]]:
    """Tested by `test_an_update_starts_the_new_replica_first_and_fails_no_request`."""
    return list(state.available_resources_per_node().values()) if ray.is_initialized() else []


def mute_ray_messages() -> None:
    """Stop this driver from printing the cluster's messages, which `log_to_driver` does not."""
    ray._private.worker._worker_logs_enabled = False


def _get_serve_client() -> Any:
    from ray.serve.context import _get_global_client

    if not ray.is_initialized():
        return None
    return _get_global_client(raise_if_no_controller_running=False)


def get_http_options() -> HTTPOptions | None:
    """Return the options that Serve was started with, or None if it is not running.

    Tested by `test_models_are_listed_under_their_directory_names`, whose server has no key.
    """
    client = _get_serve_client()
    return client.http_config if client else None


def call_in_proxies[Value](function: Callable[[], Value]) -> list[Value]:
    """Return the result of `function` in each proxy process that responds.

    Tested by `test_a_proxy_without_the_limits_is_refused`.
    """
    client = _get_serve_client()
    proxies = ray.get(client._controller.get_proxies.remote()) if client else {}
    calls = [proxy.__ray_call__.remote(lambda _: function()) for proxy in proxies.values()]
    results = []
    for call in calls:
        with suppress(RayActorError, GetTimeoutError):
            results.append(ray.get(call, timeout=_PROXY_TIMEOUT_SECONDS))
    return results


def is_replica_stopping() -> bool:
    """Return whether Serve has started the graceful shutdown of the calling replica.

    Tested by `test_an_update_tells_streams_to_reconnect`.
    """
    worker = ray._private.worker.global_worker
    return worker.actors[worker.actor_id]._replica_impl._shutting_down


def start_deleting_application(name: str) -> None:
    """Do not wait, because a blocking `serve.delete` raises after 60 s of draining.

    Tested by `test_ctrl_c_drains_requests_and_streams`.
    """
    from ray import serve

    serve.delete(name, _blocking=False)
