"""Runs one stage as a `TorchTrainer` fed by Ray Data, and restarts it when workers are lost."""

import contextlib
import logging
import math
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import ray
import ray.data
import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.exceptions import RayActorError
from ray.train import DataConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, StorageError
from gestures.evaluation.metrics.fgd import FgdScorer
from gestures.jobs.feature_cache import FeatureCache
from gestures.jobs.train.backend import BackendConfig
from gestures.jobs.train.worker import StageInputs, StageJob, run_stage
from gestures.models.generator import Generator, Stage
from gestures.ray_utils import cluster, compat, resources
from gestures.ray_utils.resources import Placement, WorkerResources
from gestures.training.checkpoints import Checkpoint, CheckpointStore
from gestures.training.loop import Schedule
from gestures.training.metrics import MetricRow, MetricsLogger
from gestures.training.trainer import derive_seed
from gestures.training.window_sampling import GROUPS_PER_TASK, SamplerActor, WindowSampler

_CHECKPOINTS_PER_RUN = 12
_VALIDATION_BATCH_COUNT = 4
_MAX_FAILURES_PER_CHECKPOINT = 4
_DISTINCT_EPOCH_COUNT, _MAX_TASK_COUNT = 1000, 8192
_BLOCK_BYTES = 4 << 20
_BUFFER_BYTES_PER_WORKER = 48 << 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlyStoppingPolicy:
    """Scores a stage `rung_count` times. `should_continue` receives the stage's metrics so far."""

    scorer: FgdScorer
    rung_count: int
    should_continue: Callable[[list[MetricRow]], bool]


@dataclass(frozen=True)
class StageRunner:
    generator: Generator
    stage: Stage
    time_fraction: float  # Of the whole run.
    cache: FeatureCache
    store: CheckpointStore
    metrics_logger: MetricsLogger
    early_stopping: EarlyStoppingPolicy | None = None

    def fit(self, placement: Placement) -> Checkpoint | None:
        """Return the stage's result, training from its newest checkpoint if there is none yet.

        Return None if early stopping ended the stage.
        """
        name, failure_count, failed_step = self.stage.name, 0, -1
        while not (result := self.store.load_latest(final=True)):
            checkpoint = self.store.load_latest()
            step, metrics = (checkpoint.step, checkpoint.metrics) if checkpoint else (0, [])
            self.metrics_logger.restore_rows(name, metrics)
            if self.early_stopping and not self.early_stopping.should_continue(metrics):
                return None
            if checkpoint:
                logger.info("the %s stage resumes from step %d", name, step)
            workers = resources.wait_for_workers(placement)
            try:
                with cluster.unwrap_remote_errors():
                    self._run_trainer(checkpoint, workers)
            except (TrainingFailedError, RayActorError, StorageError) as error:
                # Preemption can recur without limit, so only failures without progress count.
                failure_count, failed_step = failure_count + 1 if step == failed_step else 1, step
                cause = _describe_failure(error)
                if failure_count == _MAX_FAILURES_PER_CHECKPOINT:
                    raise InputError(
                        f"the {name} stage failed {failure_count} times from step {step} "
                        f"({cause}); GESTURES_VERBOSE=1 shows the workers' logs"
                    ) from error
                logger.warning("the %s stage will start again (%s)", name, cause)
                if placement.timeout is None:
                    placement = replace(placement, timeout=resources.LONG_TIMEOUT_SECONDS)
        self.metrics_logger.restore_rows(name, result.metrics)
        return result

    def _create_job(
        self, checkpoint: Checkpoint | None, workers: WorkerResources, windows_per_epoch: int
    ) -> StageJob:
        training, early_stopping = self.generator.config.training, self.early_stopping
        sampler = self.cache.create_sampler(self.generator, self.stage, "val")
        window_count = _VALIDATION_BATCH_COUNT * training.batch_size
        windows = sampler.sample_evenly(window_count) if sampler.segments else {}
        inputs = StageInputs(
            self.generator,
            self.cache.vocabulary,
            {name: torch.tensor(values) for name, values in windows.items()},
            checkpoint,
            early_stopping.scorer if early_stopping else None,
        )
        schedule = Schedule(
            training.minutes and 60 * training.minutes * self.time_fraction,
            training.steps or math.ceil(training.epochs * windows_per_epoch / training.batch_size),
            math.ceil(_CHECKPOINTS_PER_RUN * self.time_fraction),
        )
        actor_options = cluster.get_driver_node_options()
        return StageJob(
            stage_name=self.stage.name,
            store=self.store,
            inputs=ray.put(inputs),
            schedule=schedule,
            rung_count=early_stopping.rung_count if early_stopping else 0,
            batch_size=training.batch_size // workers.count,
            thread_count=int(workers.cpus),
            sentinel_path=self.store.path / "ray" / uuid.uuid4().hex,
            events=Queue(actor_options=actor_options),
            scheduler_decisions=Queue(actor_options=actor_options) if early_stopping else None,
        )

    def _run_trainer(self, checkpoint: Checkpoint | None, workers: WorkerResources) -> None:
        step = checkpoint.step if checkpoint else 0
        seed = derive_seed(self.generator.config.training.seed, self.stage.name, step)
        sampler = self.cache.create_sampler(self.generator, self.stage, "train", seed)
        job = self._create_job(checkpoint, workers, sampler.windows_per_epoch)
        scratch_directory = job.sentinel_path.parent
        actor_count = 2 * workers.count if workers.gpus else math.ceil(workers.count / 4)
        # Without a limit, Ray Data fills the object store with windows before any is read.
        limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=_BUFFER_BYTES_PER_WORKER * (1 + workers.count)
        )
        options = ray.data.ExecutionOptions(resource_limits=limits, preserve_order=actor_count == 1)
        trainer = TorchTrainer(
            run_stage,
            train_loop_config={"job": job},
            torch_config=BackendConfig(),
            datasets={"train": _create_window_dataset(sampler, workers.count, actor_count)},
            dataset_config=DataConfig(execution_options=options),
            scaling_config=ScalingConfig(
                num_workers=workers.count,
                use_gpu=bool(workers.gpus),
                resources_per_worker=workers.bundle,
            ),
            run_config=_create_run_config(scratch_directory),
        )
        storage.write_bytes(job.sentinel_path, b"")
        # On the main thread, Ray Train installs a permanent SIGINT handler that exits with 0.
        result: Future[None] = Future()
        threading.Thread(target=_fit_trainer, args=(trainer, job, result), daemon=True).start()
        try:
            self._handle_events(job)
        finally:
            for queue in (job.events, job.scheduler_decisions):
                if queue is not None:  # Any remaining worker fails at its next use of the queue.
                    queue.shutdown(force=True)
            with contextlib.suppress(Exception):
                scratch_directory.fs.rm(scratch_directory.path, recursive=True)
        result.result()

    def _handle_events(self, job: StageJob) -> None:
        for event in iter(job.events.get, None):
            match event:
                case "metrics", row, is_checkpoint:
                    self.metrics_logger.log(row, is_checkpoint)
                case "progress", progress:
                    self.metrics_logger.report_progress(self.stage.name, progress)
                case "rung", metrics if self.early_stopping and job.scheduler_decisions is not None:
                    job.scheduler_decisions.put(self.early_stopping.should_continue(metrics))


def _fit_trainer(trainer: TorchTrainer, job: StageJob, result: Future[None]) -> None:
    try:
        trainer.fit()
        result.set_result(None)
    except Exception as error:
        result.set_exception(error)
    with contextlib.suppress(Exception):  # The driver may have shut the queue down already.
        job.events.put(None)


def _describe_failure(error: Exception) -> str:
    worker_failures = getattr(error, "worker_failures", {}).values()
    cause = next(iter(worker_failures), getattr(error, "controller_failure", error))
    return f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0][:200]}"


def _create_window_dataset(
    sampler: WindowSampler, worker_count: int, actor_count: int
) -> ray.data.Dataset:
    """Stream many epochs in one execution, because starting one takes longer than a small epoch."""
    task_count = math.ceil(_DISTINCT_EPOCH_COUNT * sampler.groups_per_epoch / GROUPS_PER_TASK)
    task_count = max(min(task_count, _MAX_TASK_COUNT), 32 * worker_count)
    tasks = ray.data.from_items(list(range(task_count)), override_num_blocks=task_count)
    tasks.context.target_max_block_size = _BLOCK_BYTES
    compat.throttle_scheduler(tasks)
    return tasks.map_batches(
        SamplerActor,
        fn_constructor_args=(sampler,),
        batch_size=None,
        num_cpus=0,  # Otherwise training workers that reserve every CPU would deadlock.
        # A retry would sample the task's windows again from its start. A stage restart is faster.
        max_restarts=0,
        max_task_retries=0,
        compute=ray.data.ActorPoolStrategy(size=actor_count, max_tasks_in_flight_per_actor=1),
    )


def _create_run_config(scratch_directory: UPath) -> Any:
    """Disable Ray Train's retries, which have no timeout and resume from corrupt checkpoints."""
    train: Any = ray.train  # Its annotations describe the version 1 classes.
    return train.RunConfig(
        name=uuid.uuid4().hex[:12],
        storage_path=scratch_directory.path,
        storage_filesystem=PyFileSystem(FSSpecHandler(scratch_directory.fs))
        if storage.is_remote(scratch_directory)
        else None,
        failure_config=train.FailureConfig(
            max_failures=0, controller_failure_limit=0, max_preemption_failures=0
        ),
    )
