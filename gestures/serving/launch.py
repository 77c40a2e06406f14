"""Runs the service for `gestures serve`."""

import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ray
from ray import serve

from gestures.common import storage
from gestures.common.devices import DeviceOption, resolve_device
from gestures.common.errors import InputError
from gestures.inference.bundle import resolve_text_encoder
from gestures.models.serialization import MODEL_SUBDIRECTORY, find_model, load_generator
from gestures.ray_utils import cluster, compat, resources
from gestures.serving import deployments
from gestures.serving.environment import SERVE_ENVIRONMENT
from gestures.serving.http.auth import AccessPolicy
from gestures.serving.http.gateway import get_stream_path
from gestures.serving.shutdown import remove_service, wait_for_proxies_to_flush
from gestures.training.run_record import RUN_RECORD_FILE

_MAX_CPUS_PER_REPLICA, _MAX_GPUS_PER_REPLICA = 2, 0.25


def map_model_names(runs: Sequence[storage.Location]) -> dict[str, str]:
    """Map each model's name, which is its directory's name, to its location."""
    locations: dict[str, str] = {}
    for path in map(storage.resolve_path, runs):
        name = (
            path.parent.name
            if path.name == MODEL_SUBDIRECTORY and storage.exists(path.parent / RUN_RECORD_FILE)
            else path.name
        )
        if set(name) & set("{}#?"):
            raise InputError(f"{path}: a served model's name cannot contain {{, }}, # or ?")
        if locations.setdefault(name, str(path)) != str(path):
            raise InputError(
                f"{locations[name]} and {path} would both be served as {name}; rename one"
            )
    return locations


@contextmanager
def run_service(
    runs: Sequence[storage.Location],
    host: str,
    port: int,
    no_auth: bool = False,
    wait: float | None = None,
    origins: Sequence[str] = (),
    cpus: float | None = None,
    device: DeviceOption = "auto",
    process_exits: bool = False,
) -> Iterator[list[str]]:
    """Serve `runs`, and yield their names once all are warmed up. Exiting drains the service.

    `process_exits` means that the caller exits next, which stops an embedded cluster anyway.
    """
    AccessPolicy.from_host(host, no_auth, origins)
    models = map_model_names(runs)
    # Load each model here first, because in a replica a load error causes a crash loop.
    for location in models.values():
        if encoder := load_generator(location)[1].text_encoder:
            resolve_text_encoder(find_model(location)[0], encoder).get_directory()
    environment = {name: os.environ.get(name, value) for name, value in SERVE_ENVIRONMENT.items()}
    is_embedded = not (ray.is_initialized() or os.environ.get("RAY_ADDRESS"))
    if not os.environ.get("RAY_ADDRESS"):
        _check_port(host, port)
    cluster.connect_to_ray()
    if threading.current_thread() is threading.main_thread():
        # Ray's own handler would abort with a stack dump, and skip the clean-up below.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    for location in models.values():
        resources.check_shared_directory(storage.resolve_path(location))
    replica_resources = _plan_replicas(len(models), cpus, device)
    resources.wait_for_resources(replica_resources, wait)
    if replica_resources.gpus:
        _check_gpu(replica_resources.gpus)
    existing_options = compat.get_http_options()
    if existing_options and (existing_options.host, existing_options.port) != (host, port):
        raise InputError(
            f"this cluster already serves on {existing_options.host}:{existing_options.port}; "
            "pass that --host and --port"
        )
    # Serve resets its logger's level at start-up, but keeps its filters.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    logging_config = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config=logging_config,
        # The proxy and the replicas inherit the controller's runtime environment.
        controller_options={"runtime_env": {"env_vars": environment}},
    )
    access_arguments = {"no_auth": no_auth, "allow_origins": origins}
    model_arguments = access_arguments | {
        "cpus": replica_resources.cpus,
        "gpus": replica_resources.gpus,
    }
    api_handle = None
    try:
        targets = [
            serve.RunTarget(
                deployments.model(model_arguments | {"run": location}),
                deployments.get_application_name(name),
                get_stream_path(name),
                logging_config,
            )
            for name, location in models.items()
        ]
        try:
            serve.run_many(targets)
        except RuntimeError as error:  # Its last line is the replica's error.
            raise InputError(f"a model failed to start: {_extract_last_line(error)}") from None
        api = deployments.api(access_arguments | {"models": list(models)})
        api_handle = serve.run(api, name=deployments.API_APPLICATION, logging_config=logging_config)
        yield list(models)
    finally:
        remove_service(list(models), api_handle)
        if existing_options is None:  # Otherwise Serve was already running, and stays.
            wait_for_proxies_to_flush()
            if process_exits:  # Ray reports the exit of Serve's controller as failed tasks.
                compat.mute_ray_messages()
            if not (process_exits and is_embedded):
                serve.shutdown()


def _extract_last_line(error: Exception) -> str:
    return (
        str(error).strip().rpartition("\n")[2].removeprefix("gestures.common.errors.InputError: ")
    )


def _plan_replicas(
    model_count: int, cpus: float | None, device: DeviceOption
) -> resources.WorkerResources:
    """Plan one replica per model, with fractional CPUs and GPUs if there are too few."""

    def compute_fraction(resource: str) -> float:
        total = ray.cluster_resources().get(resource, 0)
        return total and math.floor(100 / math.ceil(model_count / total)) / 100

    cpu_fraction = compute_fraction("CPU") or 1
    cpus = cpus or cpu_fraction * resources.compute_cpus_per_worker(
        model_count, _MAX_CPUS_PER_REPLICA
    )
    gpus = 0 if device == "cpu" else min(compute_fraction("GPU"), _MAX_GPUS_PER_REPLICA)
    if device == "gpu" and not gpus:  # An autoscaler may add a GPU later.
        gpus = _MAX_GPUS_PER_REPLICA
    return resources.WorkerResources(model_count, cpus, gpus)


def _check_gpu(gpus: float) -> None:
    """Probe a GPU once, in a task that reserves it. Serve would restart a replica that failed."""
    probe = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=1)(lambda: str(resolve_device("gpu")))
    with cluster.unwrap_remote_errors():
        ray.get(probe.remote())


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror})") from None
