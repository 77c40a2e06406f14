"""Checks that a cluster has the resources and storage for a job, which Ray would await forever."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from upath import UPath

from gestures.common import storage
from gestures.common.devices import DeviceOption
from gestures.common.errors import InputError
from gestures.ray_utils import compat

LONG_TIMEOUT_SECONDS = 900.0  # For an autoscaler to start nodes and pull their image.
SHORT_TIMEOUT_SECONDS = 11.0  # Two autoscaler cycles, after which it reports any pending nodes.
_MAX_CPUS_PER_WORKER = 8  # More threads do not make one worker faster.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """The workers that a job requests."""

    workers: int = 1
    device: DeviceOption = "auto"
    timeout: float | None = None  # Seconds to wait for resources.
    group_count: int = 1  # Concurrent worker groups that divide the cluster's CPUs.
    # In a sweep, the timeout does not run while this returns True.
    is_other_trial_active: Callable[[], bool] | None = None

    def resolve_device(self) -> Placement:
        """Replace `auto`, so that losing the last GPU never moves a run to CPUs."""
        if self.device != "auto":
            return self
        return replace(self, device="gpu" if ray.cluster_resources().get("GPU") else "cpu")


@dataclass(frozen=True)
class WorkerResources:
    """`count` workers, each of which reserves `cpus` and `gpus`."""

    count: int
    cpus: float
    gpus: float = 0

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def fits_in(self, supply: dict[str, float]) -> bool:
        return all(supply.get(key, 0) >= amount * self.count for key, amount in self.bundle.items())

    def describe_shortfall(self, supply: dict[str, float]) -> str:
        required = " and ".join(f"{n * self.count:g} {key}" for key, n in self.bundle.items())
        available = " and ".join(f"{supply.get(key, 0):g} {key}" for key in self.bundle)
        subject = f"{self.count} workers need" if self.count > 1 else "1 worker needs"
        return f"{subject} {required}, and the cluster has {available}"


def _list_live_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]


def count_worker_groups(placement: Placement) -> int:
    """Return how many groups of `placement.workers` the cluster can run at once, at least one."""
    supply = ray.cluster_resources()
    use_gpu = placement.resolve_device().device == "gpu"
    worker_count = supply.get("GPU", 0) if use_gpu else supply.get("CPU", 0) / _MAX_CPUS_PER_WORKER
    return max(int(worker_count // placement.workers), 1)


def compute_cpus_per_worker(worker_count: int, max_cpus: int = _MAX_CPUS_PER_WORKER) -> int:
    """Return the largest CPU count that each worker can have, when none may span two nodes."""
    node_cpus = [node["Resources"].get("CPU", 0) for node in _list_live_nodes()]
    return max(
        (n for n in range(1, max_cpus + 1) if sum(cpus // n for cpus in node_cpus) >= worker_count),
        default=1,
    )


def plan_workers(placement: Placement) -> WorkerResources:
    if placement.resolve_device().device == "gpu":
        return WorkerResources(placement.workers, cpus=1, gpus=1)
    return WorkerResources(
        placement.workers, compute_cpus_per_worker(placement.workers * placement.group_count)
    )


def wait_for_workers(placement: Placement) -> WorkerResources:
    """Return the planned workers once the cluster can start them."""
    workers = plan_workers(placement)
    # Trials need equal resources to be comparable, but a single run can use fewer CPUs.
    if workers.cpus > 1 and not placement.is_other_trial_active and not _can_reserve(workers, 5):
        while workers.cpus > 1 and not _can_reserve(workers, 0.5):
            workers = replace(workers, cpus=workers.cpus - 1)
        logger.info("the cluster is busy, so each worker gets %d CPU", workers.cpus)
    wait_for_resources(workers, placement.timeout, placement.is_other_trial_active)
    return workers


def _can_reserve(workers: WorkerResources, timeout: float) -> bool:
    group = placement_group([workers.bundle] * workers.count)
    try:
        return group.wait(timeout)
    finally:
        remove_placement_group(group)


def wait_for_resources(
    workers: WorkerResources,
    timeout: float | None = None,
    should_reset_timeout: Callable[[], bool] | None = None,
) -> None:
    """Reserve and release the resources. An autoscaler adds nodes for the pending reservation."""
    current_timeout = SHORT_TIMEOUT_SECONDS if timeout is None else timeout
    start_time, logged_timeout = time.monotonic(), None
    group = placement_group([workers.bundle] * workers.count)
    try:
        while not group.wait(1):
            if timeout is None and compat.has_pending_nodes():
                current_timeout = LONG_TIMEOUT_SECONDS
            if should_reset_timeout and should_reset_timeout():
                start_time = time.monotonic()
            supply = ray.cluster_resources()
            shortfall = workers.describe_shortfall(supply)
            if workers.fits_in(supply):
                shortfall = f"{workers.describe_shortfall(ray.available_resources())} free"
            if time.monotonic() - start_time > current_timeout:
                raise InputError(
                    f"{shortfall} after {current_timeout:g} s; request fewer, or increase --wait"
                )
            if current_timeout > SHORT_TIMEOUT_SECONDS and current_timeout != logged_timeout:
                logger.info("%s; waiting up to %g s", shortfall, current_timeout)
                logged_timeout = current_timeout
    finally:
        remove_placement_group(group)


def make_directory_not_shared_error(directory: UPath, node_address: str) -> InputError:
    return InputError(
        f"{directory}: node {node_address} cannot access this directory; "
        "on several nodes, use s3:// or a shared mount"
    )


def check_shared_directory(directory: UPath, sentinel_name: str = "") -> None:
    """Raise `InputError` if a local `directory`, or `sentinel_name` in it, is absent on a node."""
    nodes = _list_live_nodes()
    if len(nodes) < 2 or storage.is_remote(directory):
        return
    path = str(directory / sentinel_name)
    check_path = ray.remote(num_cpus=0)(lambda: os.path.exists(path))
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    results = ray.get([check_path.options(scheduling_strategy=s).remote() for s in strategies])
    if not all(results):
        raise make_directory_not_shared_error(
            directory, nodes[results.index(False)]["NodeManagerAddress"]
        )


def check_shared_output(directory: UPath) -> None:
    """Raise `InputError` unless every node sees a file that the driver writes in `directory`."""
    sentinel_path = directory / f".probe-{uuid.uuid4().hex}"
    storage.write_bytes(sentinel_path, b"")
    try:
        check_shared_directory(directory, sentinel_path.name)
    finally:
        storage.remove_file(sentinel_path)
