"""Timers, a peak memory monitor, and the calibration workload (the yardstick)."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterable

import psutil

from gestures.common.settings import Settings

_POLL_INTERVAL_SECONDS = 0.05


class Measurement(Settings):
    """One measurement. The field names are keys of bench.json."""

    what: str  # The interface or operation, such as "http" or "export".
    subject: str
    speech: float | None = None  # The input's duration in seconds.
    value: float
    unit: str = "s"
    peak_mb: float | None = None  # Resident memory of the largest process.
    yardstick: float | None = None  # The latest result of `measure_yardstick`, in seconds.


class PeakMemoryMonitor:
    """A context manager that records the largest RSS of `processes`, by default this process."""

    def __init__(self, processes: Iterable[psutil.Process] = ()):
        self._processes, self._stop_event = list(processes) or [psutil.Process()], threading.Event()
        self._thread = threading.Thread(target=self._poll_memory, daemon=True)
        self.peak_mb = 0.0

    def __enter__(self) -> PeakMemoryMonitor:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _poll_memory(self) -> None:
        while True:
            for process in self._processes:
                with contextlib.suppress(psutil.Error):
                    self.peak_mb = max(self.peak_mb, round(process.memory_info().rss / 1e6))
            if self._stop_event.wait(_POLL_INTERVAL_SECONDS):
                return


def measure_time(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_median_over_items[Item](
    items: Iterable[Item], operation: Callable[[Item], object]
) -> float:
    return statistics.median(measure_time(lambda: operation(item)) for item in items)  # noqa: B023


def measure_median_time(operation: Callable[[], object], min_seconds: float = 1) -> float:
    """Return the median seconds per call, after one warm-up call, over at least `min_seconds`."""
    operation()
    durations = [measure_time(operation)]
    while sum(durations) < min_seconds:
        durations.append(measure_time(operation))
    return statistics.median(durations)


def measure_yardstick() -> float:
    """Return the seconds for 256 tokens through 12 transformer layers of width 768, on 2 threads.

    The speed of a shared machine varies, so targets are expressed as multiples of this time.
    """
    import torch

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
            network, tokens = (
                torch.nn.TransformerEncoder(layer, 12).eval(),
                torch.randn(1, 256, 768),
            )
            durations = [measure_time(lambda: network(tokens)) for _ in range(9)]
    finally:
        torch.set_num_threads(previous_thread_count)
    return statistics.median(durations[2:])
