import pytest

from gestures.ray_utils.tasks import split_into_tasks


@pytest.mark.parametrize(
    ("count", "items_per_task", "cpu_count", "expected_sizes"),
    [
        (3, 1, 2, [1, 1, 1]),
        (40, 8, 2, [8, 8, 6, 5, 4, 3, 2, 1, 1, 1, 1]),
        (40, 8, 64, [1] * 40),
        (5999, 1, 2, [3] * 1999 + [2]),
    ],
)
def test_each_item_is_in_one_task_and_every_cpu_gets_a_task(
    count, items_per_task, cpu_count, expected_sizes
):
    tasks = [
        range(count)[indices] for indices in split_into_tasks(count, items_per_task, cpu_count)
    ]
    assert list(map(len, tasks)) == expected_sizes
    assert [item for task in tasks for item in task] == list(range(count))
