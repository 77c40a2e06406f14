"""Distributes a list of work items over Ray Data tasks."""

import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray.data

_MAX_TASK_COUNT = 2000


def create_task_dataset(
    items: list[Any], preserve_order: bool = False, items_per_task: int = 1
) -> ray.data.Dataset:
    """Return a dataset with one block, and so one task, for every `items_per_task` items.

    An item that is not a dict becomes the column `item`. Ray Data leaves a core idle for up to
    0.2 s between tasks, so fast items should share a task.
    """
    rows = [item if isinstance(item, dict) else {"item": item} for item in items]
    cpu_count = max(int(ray.cluster_resources().get("CPU", 0)), 1)
    slices = split_into_tasks(len(rows), items_per_task, cpu_count)
    dataset = ray.data.from_blocks([pa.Table.from_pylist(rows[indices]) for indices in slices])
    dataset.context.execution_options.preserve_order = preserve_order
    return dataset


def split_into_tasks(item_count: int, items_per_task: int, cpu_count: int) -> Iterator[slice]:
    """Yield each task's items. The last tasks are smaller, so that all CPUs finish together."""
    start, min_size = 0, math.ceil(item_count / _MAX_TASK_COUNT)
    while start < item_count:
        size = max(min(items_per_task, math.ceil((item_count - start) / (2 * cpu_count))), min_size)
        yield slice(start, start + size)
        start += size
