"""Training throughput on one and on two single-thread Ray Train workers, for `gestures bench`."""

import json
import time
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer

from gestures.jobs.train.backend import BackendConfig, wrap_in_ddp
from gestures.models.generator import Generator, Tensors
from gestures.ray_utils import resources
from gestures.training.trainer import StageTrainer

_ONE_WORKER, _SPLIT_BATCH, _FULL_BATCHES = (
    "1 worker",
    "2 workers, half a batch each",
    "2 workers, a batch each",
)
_UNCONNECTED = "2 unconnected workers"  # The machine's limit, without communication.
_TIMED_STEP_COUNT = 6


def count_cluster_cpus() -> int:
    return int(ray.cluster_resources()["CPU"])


def measure_throughputs(
    trials: list[tuple[Generator, Tensors, int]], directory: Path
) -> list[dict[str, float]]:
    """Return samples per second for each (generator, batch of its last stage, vocabulary size)."""
    resources.wait_for_resources(resources.WorkerResources(2, cpus=1))
    run_config: Any = ray.train.RunConfig(storage_path=str(directory))
    TorchTrainer(
        _run_worker,
        train_loop_config={"trials": ray.put(trials), "results": directory / "rates.json"},
        torch_config=BackendConfig(),
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1}),
        run_config=run_config,
    ).fit()
    return json.loads((directory / "rates.json").read_bytes())


def _run_worker(config: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    is_rank_zero, results = ray.train.get_context().get_world_rank() == 0, []
    for generator, batch, vocabulary_size in ray.get(config["trials"]):
        arguments = (
            generator,
            generator.stages()[-1],
            torch.randn(vocabulary_size, generator.dataset_metadata.word_width),
        )
        dist.barrier()  # The other worker is idle while the first is timed alone.
        single_rate = _measure_throughput(StageTrainer(*arguments), batch) if is_rank_zero else 0
        dist.barrier()
        unconnected_rate = torch.tensor(_measure_throughput(StageTrainer(*arguments), batch))
        dist.all_reduce(unconnected_rate)
        ddp_trainer = StageTrainer(*arguments, wrap_in_ddp)
        half_batch = {name: values[: len(values) // 2] for name, values in batch.items()}
        split_rate, full_rate = (
            2 * _measure_throughput(ddp_trainer, inputs) for inputs in (half_batch, batch)
        )
        results.append(
            {
                _ONE_WORKER: single_rate,
                _UNCONNECTED: float(unconnected_rate),
                _SPLIT_BATCH: split_rate,
                _FULL_BATCHES: full_rate,
            }
        )
    if is_rank_zero:
        config["results"].write_text(json.dumps(results))


def _measure_throughput(trainer: StageTrainer, batch: Tensors) -> float:
    for _ in range(2):  # DDP rebuilds its gradient buckets after its first step.
        trainer.step(batch, 0)
    start_time = time.perf_counter()
    for _ in range(_TIMED_STEP_COUNT):
        trainer.step(batch, 0)
    return _TIMED_STEP_COUNT * len(batch["first"]) / (time.perf_counter() - start_time)
