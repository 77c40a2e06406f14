"""`gestures evaluate`: scores runs and directories of motion, with one Ray Data task per take."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from gestures.common import storage
from gestures.common.output_lock import lock_output_directory
from gestures.corpus.dataset import MANIFEST_FILE
from gestures.evaluation.options import Options
from gestures.evaluation.report.files import write_report
from gestures.evaluation.suite import Evaluation
from gestures.evaluation.systems import MotionDirectory
from gestures.jobs.train.extractor import load_or_train_extractor
from gestures.ray_utils import cluster, resources
from gestures.ray_utils.resources import Placement
from gestures.ray_utils.tasks import create_task_dataset
from gestures.training.metrics import ProgressCallback


def evaluate(
    systems: Sequence[storage.Location],
    data: storage.Location,
    out: storage.Location,
    options: Options | None = None,
    placement: Placement | None = None,
    on_progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Write the report into `out`, and return the content of its JSON file."""
    evaluation, directory = Evaluation(systems, data, options), storage.resolve_path(out)
    dataset, placement = evaluation.dataset, placement or Placement()
    with lock_output_directory(directory):
        cluster.connect_to_ray()
        resources.check_shared_directory(dataset.root, MANIFEST_FILE)
        for system in evaluation.systems:
            if isinstance(system, MotionDirectory):
                resources.check_shared_directory(system.root)
        resources.wait_for_resources(resources.WorkerResources(1, cpus=1), placement.timeout)
        extractor = None
        if evaluation.needs_extractor:
            resources.check_shared_output(directory)
            selection, steps = evaluation.extractor_selection, evaluation.options.extractor_steps
            extractor = load_or_train_extractor(
                dataset, selection, steps, directory, placement, on_progress
            )
        with cluster.unwrap_remote_errors():
            report = evaluation.run(extractor, partial(_map_on_ray, on_progress))
        write_report(report, directory)
    return report.content


def _map_on_ray(
    on_progress: ProgressCallback | None,
    name: str,
    function: Callable[[Any], Any],
    items: Sequence[Any],
) -> Iterator[Any]:
    inputs_ref = ray.put((function, items))  # The models go to each node once, not with each task.

    def run_item(row: dict[str, int]) -> dict[str, bytes]:
        function, items = ray.get(inputs_ref)
        return {"result": cloudpickle.dumps(function(items[row["item"]]))}

    tasks = create_task_dataset(list(range(len(items))), preserve_order=True)
    report_progress = on_progress or (lambda *_: None)
    report_progress(name, 0, {})
    for completed_count, row in enumerate(tasks.map(run_item).iter_rows(), start=1):
        report_progress(name, completed_count / len(items), {})
        yield cloudpickle.loads(row["result"])
