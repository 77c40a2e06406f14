"""Writes a run's metrics to a file and a plot, and optionally forwards them to a sink."""

import contextlib
import io
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError

METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "loss.png"

_PLOT_INTERVAL_SECONDS = 300

type MetricRow = dict[str, Any]  # One line of `metrics.jsonl`.
# Receives the stage's name, its completed fraction and its latest metrics.
type ProgressCallback = Callable[[str, float, MetricRow], None]


@dataclass(frozen=True)
class RunInfo:
    id: str  # Unchanged by a restart, so that a sink continues the same run.
    name: str
    config: dict[str, Any]


class MetricsSink(Protocol):
    def log(self, run: RunInfo, row: MetricRow) -> None: ...

    def finish(self, run: RunInfo, failed: bool) -> None: ...


def read_metrics(run_directory: UPath) -> list[MetricRow]:
    return list(map(json.loads, storage.read_bytes(run_directory / METRICS_FILE).splitlines()))


class MetricsLogger:
    """Runs in the driver, so that all stages, workers and restarts write to one log."""

    def __init__(
        self,
        run_directory: UPath,
        info: RunInfo,
        sink: MetricsSink | None,
        on_progress: ProgressCallback | None,
    ):
        self._directory, self._info = run_directory, info
        self._sink, self._on_progress = sink, on_progress
        self._rows_by_stage: dict[str, list[MetricRow]] = {}
        self._last_plot_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._sink:
            self._sink.finish(self._info, failed=bool(error_type))

    def report_progress(self, stage: str, progress: float) -> None:
        if self._on_progress:
            rows = self._rows_by_stage.get(stage, ())
            self._on_progress(stage, progress, {k: v for row in rows for k, v in row.items()})

    def restore_rows(self, stage: str, rows: list[MetricRow]) -> None:
        """Reset the rows of `stage` to a checkpoint's, dropping the steps that will be repeated."""
        self._rows_by_stage[stage] = list(rows)

    def log(self, row: MetricRow, is_checkpoint: bool) -> None:
        self._rows_by_stage.setdefault(row["stage"], []).append(row)
        if is_checkpoint:
            with contextlib.suppress(InputError):  # The checkpoint holds the rows too.
                self.write_files(time.monotonic() - self._last_plot_time > _PLOT_INTERVAL_SECONDS)
        if self._sink:
            self._sink.log(self._info, row)

    def write_files(self, include_plot: bool) -> None:
        lines = [json.dumps(row) + "\n" for rows in self._rows_by_stage.values() for row in rows]
        storage.write_bytes(self._directory / METRICS_FILE, "".join(lines).encode())
        if include_plot and lines:
            storage.write_bytes(self._directory / PLOT_FILE, self._plot_losses())
            self._last_plot_time = time.monotonic()

    def _plot_losses(self) -> bytes:
        from matplotlib.figure import Figure

        stages = {stage: rows for stage, rows in self._rows_by_stage.items() if rows}
        figure = Figure(figsize=(1 + 3.6 * len(stages), 3.4), layout="constrained")
        panels = figure.subplots(1, len(stages), squeeze=False)[0]
        for axes, (stage, rows) in zip(panels, stages.items(), strict=True):
            for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
                points = {row["step"]: row[key] for row in rows if key in row}
                axes.plot(list(points), list(points.values()), style, label=label, markersize=3)
            axes.set(title=f"{stage} stage", xlabel="step", ylabel="loss", ylim=(0, None))
            axes.legend()
        output = io.BytesIO()
        figure.savefig(output, format="png", dpi=110)
        return output.getvalue()
