"""Runs a benchmark plan. Each task gets a new process, so none inherits memory or a warm cache."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import psutil

from gestures.bench import targets
from gestures.bench.measurement import Measurement, measure_yardstick
from gestures.bench.plan import HOUR_SECONDS, BenchmarkPlan

FORMAT_VERSION = 1
_PER_CASE_TASKS = ("python", "plain", "hour", "command", "step")


class _Task(NamedTuple):
    name: str  # A name that `run_task` accepts.
    case_index: int = 0
    recalibrate: bool = False  # Whether to measure the yardstick immediately before the task.


def run_benchmark(plan: BenchmarkPlan, report_progress: Callable[[str], None]) -> dict[str, Any]:
    """Return the content of bench.json. A failed task is recorded and does not stop the others."""
    start_time, measurements, failures, yardstick_seconds = time.monotonic(), [], [], 0.0
    for task in _list_tasks(plan):
        title = task.name + f" {plan.cases[task.case_index]}" * (task.name in _PER_CASE_TASKS)
        report_progress(f"{time.monotonic() - start_time:4.0f} s  {title}")
        if task.recalibrate or (not yardstick_seconds and task.name != "set-up"):
            yardstick_seconds = measure_yardstick()
        task_measurements, error = _run_in_subprocess(plan, task)
        measurements += [
            measurement.model_copy(update={"yardstick": yardstick_seconds})
            for measurement in task_measurements
        ]
        if error:
            failures.append(f"{title}: {error}")
            if task.name == "set-up":
                break
    machine = _get_machine_info(plan)
    target_results = targets.check_targets(measurements, bool(machine["gpu"]), plan.threads)
    return {
        "format_version": FORMAT_VERSION,
        "machine": machine,
        "plan": plan.model_dump(mode="json", exclude={"work_directory"}),
        "seconds": round(time.monotonic() - start_time),
        "measurements": [measurement.model_dump() for measurement in measurements],
        "targets": [result.model_dump() for result in target_results],
        "failures": failures,
    }


def _list_tasks(plan: BenchmarkPlan) -> Iterator[_Task]:
    sections, cases = set(plan.sections), list(enumerate(plan.cases))
    yield _Task("set-up")
    for index, _ in cases if "python" in sections else ():
        yield from (_Task("python", index, recalibrate=True), _Task("plain", index))
    if "hour" in sections and not ("python" in sections and HOUR_SECONDS in plan.lengths):
        fast_indices = [
            index for index, case in cases if case.preset != "paper" and not case.audio_only
        ]
        yield from (
            _Task("hour", index)
            for index in (fast_indices if fast_indices and not plan.full else dict(cases))
        )
    if sections & {"http", "websocket"}:
        yield _Task("service")
    if "command" in sections:
        yield _Task("start-up")
        yield from (
            _Task("command", index) for index, case in cases if plan.get_durations(case, "command")
        )
    if "export" in sections:
        yield _Task("export", recalibrate=True)
    if "step" in sections:
        yield from (
            _Task("step", index) for index, case in cases if plan.full or not case.audio_only
        )
    if sections & {"prepare", "feed", "workers", "evaluate"}:
        yield _Task("pipeline")


def _run_in_subprocess(plan: BenchmarkPlan, task: _Task) -> tuple[list[Measurement], str]:
    output_path = plan.work_directory / "rows.jsonl"
    output_path.write_bytes(b"")
    arguments = [plan.model_dump_json(), task.name, str(task.case_index), str(output_path)]
    # Ignore RAY_ADDRESS: a remote cluster cannot read the plan's local work directory.
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    if task.name != "pipeline":  # Ray sets the thread count of its own tasks.
        environment["OMP_NUM_THREADS"] = str(plan.threads)
    with (plan.work_directory / "errors.txt").open("w+", errors="replace") as log_file:
        exit_code = subprocess.call(
            [sys.executable, "-m", "gestures.bench.task", *arguments],
            env=environment,
            stdout=log_file,
            stderr=log_file,
        )
        log_file.seek(0)
        last_line = log_file.read().strip().rpartition("\n")[2]
    measurements = [
        Measurement.model_validate_json(line) for line in output_path.read_bytes().splitlines()
    ]
    return measurements, (last_line or f"exited with status {exit_code}") if exit_code else ""


def _get_machine_info(plan: BenchmarkPlan) -> dict[str, Any]:
    import torch

    capabilities = torch.cpu.get_capabilities()
    return {
        "processor": capabilities.get("cpu_name") or platform.processor(),
        "features": [
            name
            for name in ("avx2", "avx512_f", "avx512_bf16", "avx512_vnni", "avx_vnni")
            if capabilities.get(name)
        ],
        "cores": psutil.cpu_count(),
        "threads": plan.threads,
        "gpu": torch.cuda.get_device_name() if plan.device == "gpu" else None,
        "versions": {name: version(name) for name in ("torch", "onnxruntime", "ray")},
    }
