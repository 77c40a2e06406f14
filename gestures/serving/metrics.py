"""Prometheus metrics. Each process has its own registry, and the gateway merges them."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

_LATENCY_BUCKETS = (0.05, 0.1, 0.15, 0.2, 0.225, 0.25, 0.3, 0.5, 1, 1.5, 2, 3, 5, 10)
_REAL_TIME_FACTOR_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self, model: str):
        self._labels = {"model": model, "replica": secrets.token_hex(4)}
        self._registry = registry = CollectorRegistry()
        self.open_streams = Gauge("gestures_open_streams", "Streams now open.", registry=registry)
        self.first_frame = Histogram(
            "gestures_first_frame_seconds",
            "From a streamed utterance's first audio to its first frame.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.real_time_factor = Histogram(
            "gestures_real_time_factor",
            "Processing seconds per second of motion, per request or per batch of stream chunks.",
            ["kind"],
            buckets=_REAL_TIME_FACTOR_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "gestures_batch_size",
            "Clients per batch.",
            ["kind"],
            buckets=_BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self.errors = Counter(
            "gestures_errors",
            "Rejections and failures, by HTTP status or close code.",
            ["code"],
            registry=registry,
        )

    def collect_families(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels=self._labels | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families


@dataclass
class _MergingCollector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for family in self.families:
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()


def render_metrics(families: Iterable[Metric]) -> bytes:
    return generate_latest(_MergingCollector(families))
