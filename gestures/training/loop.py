"""The training loop of one stage. Every rank runs it, with the same callbacks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from gestures.common.errors import InputError
from gestures.models.generator import Tensors
from gestures.training import distributed
from gestures.training.checkpoints import Checkpoint, CheckpointStore
from gestures.training.metrics import MetricRow
from gestures.training.trainer import StageTrainer

_MAX_CHECKPOINT_INTERVAL_SECONDS = 600.0
_METRIC_ROWS_PER_STAGE = 200
_MAX_CONSECUTIVE_SKIPPED_STEPS = 20


@dataclass(frozen=True)
class Schedule:
    seconds: float | None  # The stage trains for this long if it is set, and else for `steps`.
    steps: int
    checkpoint_count: int  # At equal intervals.


class Callback:
    """Hooks of `TrainingLoop`. They run on every rank, so they may use collective operations."""

    def is_checkpoint_due(self, loop: TrainingLoop) -> bool:
        """Return True to request a checkpoint at this step, besides the scheduled ones."""
        return False

    def on_checkpoint_start(self, loop: TrainingLoop, row: MetricRow) -> None:
        """Add metrics to `row`, which the checkpoint then stores."""

    def on_metrics(self, loop: TrainingLoop, row: MetricRow, is_checkpoint: bool) -> None:
        """Receive a complete `row`. If `is_checkpoint`, the checkpoint is already saved."""

    def on_step_end(self, loop: TrainingLoop) -> None: ...


@dataclass
class _Interval:
    """The steps since the last checkpoint or row of metrics."""

    start_seconds: float
    start_progress: float
    loss_terms: list[Tensors] = field(default_factory=list)
    data_wait_seconds: float = 0


class TrainingLoop:
    """Trains until `schedule` ends, or until a callback sets `should_stop` on every rank."""

    def __init__(
        self,
        trainer: StageTrainer,
        schedule: Schedule,
        store: CheckpointStore,
        callbacks: Sequence[Callback] = (),
        checkpoint: Checkpoint | None = None,
    ):
        self.trainer, self.schedule, self.store = trainer, schedule, store
        self.callbacks, self.should_stop = callbacks, False
        self.seconds = checkpoint.seconds if checkpoint else 0.0
        self.metrics: list[MetricRow] = checkpoint.metrics if checkpoint else []
        if checkpoint:
            trainer.load_state_dict(checkpoint.tensors)
        self._start_time = 0.0
        self._since_checkpoint, self._since_row = self._start_interval(), self._start_interval()

    @property
    def progress(self) -> float:
        """The completed fraction of the stage, from 0 to 1."""
        seconds, steps = self.schedule.seconds, self.schedule.steps
        return min(1, self.seconds / seconds if seconds else self.trainer.step_count / steps)

    def run(self, batches: Iterator[Tensors]) -> None:
        """Train on this rank's raw `batches`. Save the stage's result unless it was stopped."""
        trainer, batch, skipped_step_count = self.trainer, next(batches), 0
        self._start_time = time.monotonic() - self.seconds
        while self.progress < 1:
            terms = trainer.step(batch, self.progress, distributed.get_rank())
            skipped_step_count = 0 if terms else skipped_step_count + 1
            self._since_row.loss_terms += [terms] if terms else []
            request_time = time.monotonic()
            batch = next(batches)
            self._since_row.data_wait_seconds += time.monotonic() - request_time
            # All ranks use rank 0's clock, so that they save and stop at the same step.
            elapsed_seconds = time.monotonic() - self._start_time
            self.seconds = distributed.broadcast_float(elapsed_seconds, trainer.device)
            if skipped_step_count == _MAX_CONSECUTIVE_SKIPPED_STEPS or (
                self.progress == 1 and skipped_step_count == trainer.step_count
            ):
                raise self.make_divergence_error()
            self._log_if_due(len(batch["first"]))
            if self.should_stop:
                return
            for callback in self.callbacks:
                callback.on_step_end(self)
        self._save_checkpoint(trainer.get_ema_state_dict(), final=True)

    def has_crossed_boundary(self, part_count: int, interval: _Interval | None = None) -> bool:
        """Return whether one of the stage's `part_count` equal parts ended during `interval`.

        By default, `interval` starts at the last checkpoint.
        """
        start_progress = (interval or self._since_checkpoint).start_progress
        return int(self.progress * part_count) > int(start_progress * part_count)

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the block from the training time, so that trials train equally long."""
        pause_time = time.monotonic()
        yield
        self._start_time += time.monotonic() - pause_time

    def make_divergence_error(self) -> InputError:
        return InputError(
            f"the {self.trainer.loss.stage.name} stage stopped being finite by step "
            f"{self.trainer.step_count}; try a lower training.learning_rate, with another --out"
        )

    def _start_interval(self) -> _Interval:
        return _Interval(self.seconds, self.progress)

    def _log_if_due(self, batch_size: int) -> None:
        is_checkpoint = (
            self.has_crossed_boundary(self.schedule.checkpoint_count)
            or self.seconds - self._since_checkpoint.start_seconds
            > _MAX_CHECKPOINT_INTERVAL_SECONDS
            or any(callback.is_checkpoint_due(self) for callback in self.callbacks)
        )
        is_due = is_checkpoint or self.has_crossed_boundary(_METRIC_ROWS_PER_STAGE, self._since_row)
        if self.progress < 1 and not (is_due and self._since_row.loss_terms):
            return
        row = self._summarize_interval(self._since_row, batch_size)
        self.metrics.append(row)
        self._since_row = self._start_interval()
        if is_checkpoint:
            for callback in self.callbacks:
                callback.on_checkpoint_start(self, row)
            self._save_checkpoint(self.trainer.state_dict(), final=False)
            self._since_checkpoint = self._start_interval()
        for callback in self.callbacks:
            callback.on_metrics(self, row, is_checkpoint)

    def _summarize_interval(self, interval: _Interval, batch_size: int) -> MetricRow:
        seconds, steps = max(self.seconds - interval.start_seconds, 1e-9), interval.loss_terms
        means = {
            name: torch.stack([terms[name] for terms in steps]).mean()
            for name in (steps[0] if steps else ())
        }
        return {
            "stage": self.trainer.loss.stage.name,
            "step": self.trainer.step_count,
            "seconds": round(self.seconds, 3),
            "learning_rate": self.trainer.optimizer.param_groups[0]["lr"],
            "windows_per_second": len(steps) * batch_size * distributed.get_world_size() / seconds,
            "data_wait": interval.data_wait_seconds / seconds,
            **distributed.average_terms([(1, means)]),
        }

    def _save_checkpoint(self, tensors: Tensors, final: bool) -> None:
        if not all(values.isfinite().all() for values in tensors.values()):
            raise self.make_divergence_error()
        if distributed.get_rank() == 0:
            checkpoint = Checkpoint(tensors, self.trainer.step_count, self.seconds, self.metrics)
            self.store.save(checkpoint, final)
