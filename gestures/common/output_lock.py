"""An exclusive lock on an output directory, local or on S3, that a killed process does not keep."""

import _thread
import contextlib
import logging
import os
import random
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError

LEASE_SECONDS = 60.0

_LOCK_FILE = ".lock"
_LEASE_DIRECTORY = ".leases"
_ACQUIRE_ATTEMPTS = 3

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def lock_output_directory(directory: UPath) -> Iterator[None]:
    """Raise `InputError` at once if `directory` is not writable, or is already locked."""
    is_remote = storage.is_remote(directory)
    is_new = not is_remote and not storage.exists(directory)
    storage.check_writable(directory)
    with _hold_lease(directory) if is_remote else _hold_file_lock(directory, is_new):
        yield


def _make_conflict_error(directory: UPath, hint: str = "") -> InputError:
    return InputError(
        f"{directory}: is locked by another gestures command; wait for it to finish, or choose "
        f"another --out{hint}"
    )


@contextlib.contextmanager
def _hold_file_lock(directory: UPath, is_new: bool) -> Iterator[None]:
    """The operating system releases this lock when its process ends."""
    lock = FileLock(str(directory / _LOCK_FILE))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _make_conflict_error(directory) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # A command that was refused leaves no empty directory.
            if is_new and os.listdir(str(directory)) == [_LOCK_FILE]:
                (directory / _LOCK_FILE).unlink()
                directory.rmdir()
        lock.release()


@contextlib.contextmanager
def _hold_lease(directory: UPath) -> Iterator[None]:
    """Write a uniquely named object, and hold the lock if no other unexpired one is listed.

    Listings are strongly consistent, so of two commands at least one sees the other. This needs no
    conditional writes, which some S3 servers lack.
    """
    lease = directory / _LEASE_DIRECTORY / uuid.uuid4().hex
    released, lost = threading.Event(), threading.Event()
    renewer = threading.Thread(target=_renew_lease, args=(lease, released, lost), daemon=True)
    liveness_path = _get_liveness_path(lease.name)
    try:
        with FileLock(liveness_path):
            _acquire_lease(lease)
            renewer.start()
            try:
                yield
            except KeyboardInterrupt:
                if not lost.is_set():
                    raise
            finally:
                released.set()
                renewer.join()
                with contextlib.suppress(InputError):  # It expires without this.
                    storage.remove_file(lease)
    finally:
        liveness_path.unlink(missing_ok=True)
    if lost.is_set():
        raise InputError(
            f"{directory}: its lock was not renewed for {LEASE_SECONDS:g} s, and another command "
            "acquired it"
        )


def _get_liveness_path(lease_name: str) -> Path:
    """A local file that the lease's holder keeps locked, so that its host can see it die."""
    return Path(tempfile.gettempdir(), f"gestures-lease-{lease_name}")


def _is_holder_dead(lease_name: str) -> bool:
    """Return False if that is unknown, because the holder ran on another host."""
    path = _get_liveness_path(lease_name)
    with contextlib.suppress(OSError):  # Including `Timeout`.
        if path.exists():
            with FileLock(path, blocking=False):
                return True
    return False


def _find_competing_lease(lease: UPath) -> float | None:
    """Delete expired leases. Return the seconds that remain of the longest other one, if any."""
    # The server sets every timestamp, so the hosts' clocks need not agree.
    timestamps = storage.list_modification_times(lease.parent)
    now = timestamps.pop(lease.name)
    remaining_seconds = []
    for name, timestamp in timestamps.items():
        if now - timestamp > LEASE_SECONDS or _is_holder_dead(name):
            storage.remove_file(lease.parent / name)
        else:
            remaining_seconds.append(timestamp + LEASE_SECONDS - now)
    return max(remaining_seconds, default=None)


def _acquire_lease(lease: UPath) -> None:
    for _ in range(_ACQUIRE_ATTEMPTS):
        storage.write_bytes(lease, b"")
        if (remaining_seconds := _find_competing_lease(lease)) is None:
            return
        storage.remove_file(lease)
        time.sleep(random.uniform(0, 0.4))  # Simultaneous commands both back off, so one retries.
    hint = f" (if that command was killed, its lock expires in {remaining_seconds:.0f} s)"
    raise _make_conflict_error(lease.parent.parent, hint)


def _renew_lease(lease: UPath, released: threading.Event, lost: threading.Event) -> None:
    """Interrupt the main thread if the lease expired and another command acquired the lock."""
    renewal_time = time.time()  # Unlike the monotonic clock, this counts a suspended host's time.
    while not released.wait(LEASE_SECONDS / 6):
        with contextlib.suppress(InputError):  # During an outage, the next renewal checks again.
            if is_held := storage.exists(lease):
                storage.write_bytes(lease, b"")
                is_late = time.time() - renewal_time > LEASE_SECONDS
                is_held = not is_late or _find_competing_lease(lease) is None
            if not is_held:
                lost.set()
                if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As in a background job.
                    logger.error("%s: another command acquired its lock", lease.parent.parent)
                    signal.raise_signal(signal.SIGTERM)
                _thread.interrupt_main()
                return
            renewal_time = time.time()
