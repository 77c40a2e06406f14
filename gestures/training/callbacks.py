"""Callbacks of the training loop: validation, reporting and early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gestures.models.generator import Generator, Tensors
from gestures.training import distributed
from gestures.training.loop import Callback, TrainingLoop
from gestures.training.metrics import MetricRow

_PROGRESS_INTERVAL_SECONDS = 1.0


@dataclass
class ValidationCallback(Callback):
    """Adds a `val_` metric for each loss term at every checkpoint, using the EMA weights."""

    windows: Tensors  # The raw validation windows of all ranks.
    batch_size: int

    def on_checkpoint_start(self, loop: TrainingLoop, row: MetricRow) -> None:
        shard = slice(distributed.get_rank(), None, distributed.get_world_size())
        windows = {name: values[shard] for name, values in self.windows.items()}
        batches = (
            {name: values[start : start + self.batch_size] for name, values in windows.items()}
            for start in range(0, len(windows.get("first", ())), self.batch_size)
        )
        with loop.trainer.use_ema_weights():
            means = distributed.average_terms(
                (len(batch["first"]), loop.trainer.validate(batch)) for batch in batches
            )
        row.update({f"val_{name}": mean for name, mean in means.items() if math.isfinite(mean)})


@dataclass
class ReportCallback(Callback):
    """On rank 0, reports each row of metrics, and the progress once a second."""

    report_metrics: Callable[[MetricRow, bool], None]
    report_progress: Callable[[float], None]
    last_report_seconds: float = 0

    def on_metrics(self, loop: TrainingLoop, row: MetricRow, is_checkpoint: bool) -> None:
        if distributed.get_rank() == 0:
            self.report_metrics(row, is_checkpoint)

    def on_step_end(self, loop: TrainingLoop) -> None:
        is_due = loop.seconds - self.last_report_seconds > _PROGRESS_INTERVAL_SECONDS
        if is_due and distributed.get_rank() == 0:
            self.report_progress(loop.progress)
            self.last_report_seconds = loop.seconds


@dataclass
class EarlyStoppingCallback(Callback):
    """Scores the EMA weights `rung_count` times, and waits for a decision after each score."""

    rung_count: int
    compute_fgd: Callable[[Generator], float]  # Called on every rank.
    should_continue: Callable[[list[MetricRow]], bool]  # Called on rank 0.

    def is_checkpoint_due(self, loop: TrainingLoop) -> bool:
        return loop.has_crossed_boundary(self.rung_count)

    def on_checkpoint_start(self, loop: TrainingLoop, row: MetricRow) -> None:
        if self.is_checkpoint_due(loop):
            with loop.pause_clock(), loop.trainer.use_ema_weights() as generator:
                row.update(
                    rung=int(loop.progress * self.rung_count), fgd=self.compute_fgd(generator)
                )
            if not math.isfinite(row["fgd"]):
                raise loop.make_divergence_error()

    def on_metrics(self, loop: TrainingLoop, row: MetricRow, is_checkpoint: bool) -> None:
        if "rung" in row and loop.progress < 1:
            with loop.pause_clock():
                decision = distributed.get_rank() == 0 and self.should_continue(loop.metrics)
                loop.should_stop = not distributed.broadcast_float(decision, loop.trainer.device)
