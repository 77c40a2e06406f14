"""`gestures generate --workers`: distributes a directory of recordings with Ray Data."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from typing import Any

import ray.data
import torch

from gestures.common import storage
from gestures.inference.model import Model, load
from gestures.pipeline.batch import Task, TaskResult, run_task
from gestures.pipeline.provenance import Provenance
from gestures.pipeline.request import GenerationOptions
from gestures.ray_utils import cluster, resources
from gestures.ray_utils.tasks import create_task_dataset


@dataclass
class _GenerationActor:
    run: str
    options: GenerationOptions
    provenance: Provenance
    workers: resources.WorkerResources

    @cached_property
    def model(self) -> Model:
        """Not loaded in the constructor, where Ray would report an `InputError` as a dead actor."""
        torch.set_num_threads(int(self.workers.cpus))
        return load(self.run, "gpu" if self.workers.gpus else "cpu")

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        result = run_task(self.model, Task(*json.loads(row["item"])), self.options, self.provenance)
        return {"result": json.dumps(asdict(result))}


def generate_on_ray(
    run: str,
    tasks: list[Task],
    options: GenerationOptions,
    provenance: Provenance,
    placement: resources.Placement,
) -> Iterator[TaskResult]:
    """Yield the results in order of completion."""
    options.check_model(load(run, device="cpu", fast=False))
    cluster.connect_to_ray()
    for path in filter(None, (run, tasks[0].audio, max(task.transcript or "" for task in tasks))):
        resources.check_shared_directory(storage.resolve_path(path))
    resources.check_shared_output(provenance.output_directory)
    worker_count = min(placement.workers, len(tasks))
    workers = resources.wait_for_workers(replace(placement, workers=worker_count))
    # Paths become absolute, because a worker has its own working directory.
    rows = [
        json.dumps([p and str(storage.resolve_path(p)) for p in astuple(task)]) for task in tasks
    ]
    results = create_task_dataset(rows).map(
        _GenerationActor,
        fn_constructor_args=(str(storage.resolve_path(run)), options, provenance, workers),
        compute=ray.data.ActorPoolStrategy(size=workers.count),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
    )
    with cluster.unwrap_remote_errors():
        for row in results.iter_rows():
            yield TaskResult(**json.loads(row["result"]))
