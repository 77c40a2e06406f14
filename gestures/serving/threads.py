"""Executors for inference. Live streams have a higher CPU priority than other work."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_BACKGROUND_NICENESS = 5  # A third of a stream's CPU weight. Less would starve on a loaded machine.


def create_executor(name: str, core_count: int, is_background: bool) -> ThreadPoolExecutor:
    """Return a single-thread executor whose PyTorch operations use `core_count` cores."""

    def initialize_thread() -> None:
        # A thread's first call copies the latest setting of any thread, so it must precede the
        # setter.
        torch.get_num_threads()
        torch.set_num_threads(core_count)
        if is_background and sys.platform == "linux":  # Elsewhere, `nice` is process-wide.
            os.nice(_BACKGROUND_NICENESS)

    return ThreadPoolExecutor(1, name, initialize_thread)


def run_in_background[Value](core_count: int, function: Callable[[], Value]) -> Value:
    """Call `function` on a temporary low-priority thread, and return its result."""
    with create_executor("temporary", core_count, True) as executor:
        return executor.submit(function).result()


class BackgroundExecutor:
    """Runs calls on one persistent thread, or on temporary threads while that one is busy.

    A thread keeps its OpenMP workers until it exits. If a process has more workers than cores, they
    sleep between operations, and acoustic features take twice as long. A new thread is slow too,
    because its memory is cold.
    """

    def __init__(self, core_count: int):
        self._core_count, self._lock = core_count, threading.Lock()
        self._persistent_executor = create_executor("background", core_count, True)

    def run[Value](self, function: Callable[[], Value]) -> Value:
        if not self._lock.acquire(blocking=False):
            return run_in_background(self._core_count, function)
        try:
            return self._persistent_executor.submit(function).result()
        finally:
            self._lock.release()
