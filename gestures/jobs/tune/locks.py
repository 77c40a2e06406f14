"""A Ray actor that provides named locks to Tune trials."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from gestures.ray_utils import cluster

_LEASE_SECONDS = 60  # A killed holder cannot release its lock, so a lease expires unless renewed.


class _LeaseTable:
    def __init__(self) -> None:
        self.leases: dict[str, tuple[str, float]] = {}  # The holder and expiry time, by name.

    def acquire(self, name: str, holder: str, seconds: float) -> bool:
        current_holder, expiry_time = self.leases.get(name, (holder, 0))
        if current_holder != holder and expiry_time > time.monotonic():
            return False
        self.leases[name] = holder, time.monotonic() + seconds
        return True

    def is_held(self, name: str) -> bool:
        return name in self.leases and self.leases[name][1] > time.monotonic()


class NamedLocks:
    """Created by the driver, and passed to the trials."""

    def __init__(self) -> None:
        options = cluster.get_driver_node_options()
        self._table: Any = ray.remote(_LeaseTable).options(**options).remote()

    def record_progress(self, *_: object) -> None:
        self._table.acquire.remote("progress", "any trial", _LEASE_SECONDS)

    def has_recent_progress(self) -> bool:
        """Return whether any trial has recorded progress within the last minute."""
        return bool(ray.get(self._table.is_held.remote("progress")))

    @contextmanager
    def hold_lock(self, name: str) -> Iterator[None]:
        holder, released = uuid.uuid4().hex, threading.Event()

        def acquire_lease(seconds: float) -> bool:
            return bool(ray.get(self._table.acquire.remote(name, holder, seconds)))

        def renew_lease() -> None:
            while not released.wait(_LEASE_SECONDS / 6):
                acquire_lease(_LEASE_SECONDS)
            acquire_lease(0)

        while not acquire_lease(_LEASE_SECONDS):
            time.sleep(1)
        renewer = threading.Thread(target=renew_lease, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
