"""The function that each Ray Train worker runs for one stage."""

import itertools
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import ray
import ray.train
import ray.train.torch
import torch
from ray.exceptions import RayError
from ray.util.queue import Queue
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.evaluation.metrics.fgd import FgdScorer
from gestures.jobs.train.backend import wrap_in_ddp
from gestures.models.features import find_vocabulary_rows
from gestures.models.generator import Generator, Tensors
from gestures.ray_utils.cluster import TrainingCodeError
from gestures.ray_utils.resources import make_directory_not_shared_error
from gestures.training import distributed
from gestures.training.callbacks import EarlyStoppingCallback, ReportCallback, ValidationCallback
from gestures.training.checkpoints import Checkpoint, CheckpointStore
from gestures.training.loop import Callback, Schedule, TrainingLoop
from gestures.training.metrics import MetricRow
from gestures.training.trainer import StageTrainer

_INFRASTRUCTURE_ERRORS = (
    RayError,
    torch.distributed.DistError,
    torch.AcceleratorError,
    ConnectionError,
    TimeoutError,
)


@dataclass(frozen=True)
class StageInputs:
    """The large inputs, which reach the workers through the object store."""

    generator: Generator
    vocabulary: Tensors
    validation_windows: Tensors
    checkpoint: Checkpoint | None
    scorer: FgdScorer | None


@dataclass(frozen=True)
class StageJob:
    stage_name: str
    store: CheckpointStore
    inputs: ray.ObjectRef  # To `StageInputs`.
    schedule: Schedule
    rung_count: int
    batch_size: int  # Per worker.
    thread_count: int
    sentinel_path: UPath  # Written by the driver. A node without shared storage cannot see it.
    events: Queue  # (kind, *arguments) for the driver.
    scheduler_decisions: Queue | None  # From the driver: whether to continue after each rung.

    def send_event(self, kind: str, *arguments: object) -> None:
        self.events.put((kind, *arguments))

    def request_decision(self, metrics: list[MetricRow]) -> bool:
        assert self.scheduler_decisions is not None
        self.send_event("rung", metrics)
        return self.scheduler_decisions.get()


def run_stage(config: dict[str, StageJob]) -> None:
    job = config["job"]
    if not storage.exists(job.sentinel_path):
        raise make_directory_not_shared_error(job.store.path, ray.util.get_node_ip_address())
    torch.set_num_threads(job.thread_count)
    batches = _iterate_batches(job.batch_size)
    with ThreadPoolExecutor(1) as pool:  # Ray Data starts while the model is being built.
        first_batch = pool.submit(next, batches)
        try:
            inputs = ray.get(job.inputs)
            loop = _create_loop(job, inputs)
            all_batches = itertools.chain([first_batch.result()], batches)
            loop.run(_index_words(inputs.vocabulary, batch) for batch in all_batches)
        except (InputError, *_INFRASTRUCTURE_ERRORS):
            raise
        except Exception as error:
            # Gloo reports a lost peer as a plain `RuntimeError` that names its source file.
            if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
                raise
            summary = f"the {job.stage_name} stage raised {error!r}"
            raise TrainingCodeError(f"{summary}\n{traceback.format_exc()}") from None


def _iterate_batches(batch_size: int) -> Iterator[Tensors]:
    """Every rank's shard has the same window count, so all ranks start a new pass together."""
    shard = ray.train.get_dataset_shard("train")
    use_gpu = ray.train.torch.get_device().type == "cuda"
    while True:
        yield from shard.iter_torch_batches(
            batch_size=batch_size,
            drop_last=True,
            prefetch_batches=4,
            device="cpu",
            pin_memory=use_gpu,
        )


def _index_words(vocabulary: Tensors, batch: Tensors) -> Tensors:
    """Replace the word keys in `batch` with row indices into `vocabulary`."""
    if "words" not in batch:
        return batch
    return batch | {"words": find_vocabulary_rows(vocabulary, batch["words"])}


def _create_loop(job: StageJob, inputs: StageInputs) -> TrainingLoop:
    generator, vocabulary = inputs.generator.to(ray.train.torch.get_device()), inputs.vocabulary
    stage = next(stage for stage in generator.stages() if stage.name == job.stage_name)
    trainer = StageTrainer(generator, stage, vocabulary.get("vectors"), wrap_in_ddp)
    callbacks: list[Callback] = [
        ValidationCallback(_index_words(vocabulary, inputs.validation_windows), job.batch_size),
        ReportCallback(partial(job.send_event, "metrics"), partial(job.send_event, "progress")),
    ]
    if inputs.scorer:
        compute_fgd = partial(_compute_fgd, inputs.scorer, vocabulary)
        callbacks.append(EarlyStoppingCallback(job.rung_count, compute_fgd, job.request_decision))
    return TrainingLoop(trainer, job.schedule, job.store, callbacks, inputs.checkpoint)


def _compute_fgd(scorer: FgdScorer, vocabulary: Tensors, generator: Generator) -> float:
    """Each rank generates motion for its shard of the validation spans."""
    shard = slice(distributed.get_rank(), None, distributed.get_world_size())
    features = scorer.generate_features(generator, vocabulary, shard)
    return scorer.compute_distance(distributed.gather_lists(features))
