"""Connects to the Ray cluster at `RAY_ADDRESS`, or starts an embedded one on loopback."""

import atexit
import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray

from gestures.common.errors import InputError, StorageError
from gestures.ray_utils import compat

_FORWARDED_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_DEFAULT_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Train's controller polls every 2 s by default, which adds ten seconds to every stage.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Checkpoints are periodic, so the process that watches for preemption is not needed.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
_EMBEDDED_VARIABLES = {
    # Ray warns at four times this many processes, which its own actors soon exceed.
    "RAY_worker_maximum_startup_concurrency": str(max(os.cpu_count() or 0, 16)),
    **dict.fromkeys(
        ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
    ),
}


class TrainingCodeError(RuntimeError):
    """An exception that a restart would raise again. The message ends with the remote traceback."""


def connect_to_ray() -> None:
    """Initialize Ray, unless the caller already has."""
    import ray.data

    os.environ.update(_DEFAULT_VARIABLES | dict(os.environ))
    # Errors reach the user as exceptions, so Ray's logs stay in its session directory.
    is_verbose = bool(os.environ.get("GESTURES_VERBOSE"))
    if not ray.is_initialized():
        options: dict[str, Any] = {
            "logging_level": logging.INFO if is_verbose else logging.ERROR,
            "log_to_driver": is_verbose,
        }
        if address := os.environ.get("RAY_ADDRESS"):
            _join_cluster(address, options)
        else:
            _start_embedded_cluster(options)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True  # Its wrapper would discard an `InputError`.
    # The pinned Ray version has no other way to disable an actor's retries.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    for name in () if is_verbose else ("ray.data", "ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _start_embedded_cluster(options: dict[str, Any]) -> None:
    os.environ.update(_EMBEDDED_VARIABLES | dict(os.environ))
    other_children = set(psutil.Process().children())
    with compat.restrict_to_loopback():
        ray.init(address="local", include_dashboard=False, **options)
    atexit.register(_stop_embedded_cluster, set(psutil.Process().children()) - other_children)


def _stop_embedded_cluster(daemons: set[psutil.Process]) -> None:
    """Kill leftover workers. One that is exiting can hang forever if its raylet exits first."""
    workers = []
    for daemon in daemons:
        with suppress(psutil.Error):
            workers += daemon.children(recursive=True)
    ray.shutdown()
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()


def _join_cluster(address: str, options: dict[str, Any]) -> None:
    host, _, port = address.rpartition("//")[2].rpartition(":")
    try:
        if port.isdigit():  # `ray.init` would retry for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # Workers get the S3 endpoint from the driver, and credentials from their own node.
        # Ray rejects a variable that a submitted job's runtime environment already sets.
        job_config = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")
        variables = {
            name: os.environ[name]
            for name in _FORWARDED_VARIABLES
            if name in os.environ and f'"{name}"' not in job_config
        }
        runtime_env = {"env_vars": variables} if variables else None
        ray.init(address=address, runtime_env=runtime_env, **options)
    except OSError as error:
        raise InputError(f"RAY_ADDRESS={address}: no Ray cluster answers there ({error})") from None


def get_driver_node_options() -> dict[str, Any]:
    """Return actor options that schedule it on the driver's node, which is not preempted."""
    labels = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return {"num_cpus": 0, "label_selector": labels, "scheduling_strategy": "DEFAULT"}


@contextmanager
def unwrap_remote_errors() -> Iterator[None]:
    """Raise an `InputError` or `TrainingCodeError` from a remote process without Ray's wrapper."""
    try:
        yield
    except Exception as error:
        pending: list[BaseException | None] = [error]
        while pending:
            if (cause := pending.pop()) is None:
                continue
            if type(cause) in (InputError, StorageError, TrainingCodeError):
                raise type(cause)(str(cause)) from None
            pending += [
                cause.__cause__,
                getattr(cause, "cause", None),
                getattr(cause, "controller_failure", None),
                *getattr(cause, "worker_failures", {}).values(),
            ]
        raise
