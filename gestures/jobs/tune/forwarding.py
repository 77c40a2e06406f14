"""Forwards the trials' metrics and warnings to the driver, which has the terminal and W&B key."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray.util.queue import Queue

from gestures.ray_utils import cluster
from gestures.training.metrics import MetricRow, MetricsSink, RunInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MetricsForwarder:
    """The `MetricsSink` of a trial."""

    queue: Queue

    def log(self, run: RunInfo, row: MetricRow) -> None:
        self.queue.put(("log", run, row))

    def finish(self, run: RunInfo, failed: bool) -> None:
        self.queue.put(("finish", run, failed))

    def forward_warnings(self, trial_name: str) -> None:
        queue = self.queue

        class ForwardingHandler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                queue.put(("warn", trial_name, record.getMessage()))

        logging.getLogger("gestures").addHandler(ForwardingHandler(logging.WARNING))


@contextmanager
def forward_metrics(sink: MetricsSink | None) -> Iterator[MetricsForwarder]:
    """Yield a forwarder for the trials, whose messages a thread delivers to `sink`."""
    queue = Queue(actor_options=cluster.get_driver_node_options())

    def deliver_messages() -> None:
        for method_name, *arguments in iter(queue.get, None):
            if method_name == "warn":
                logger.warning("trial %s: %s", *arguments)
            elif sink:
                getattr(sink, method_name)(*arguments)

    thread = threading.Thread(target=deliver_messages, daemon=True)
    thread.start()
    try:
        yield MetricsForwarder(queue)
    finally:
        queue.put(None)
        thread.join()
        queue.shutdown(force=True)
