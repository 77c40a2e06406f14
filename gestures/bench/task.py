"""The subprocess that runs one benchmark task. Arguments: PLAN_JSON TASK CASE_INDEX OUTPUT_PATH."""

import sys
from collections.abc import Iterable

from gestures.bench import generation
from gestures.bench.measurement import Measurement
from gestures.bench.plan import HOUR_SECONDS, BenchmarkPlan, ModelCase
from gestures.bench.speech import write_recordings

_SPEECH_SECTIONS = {"python", "hour", "command", "http", "websocket"}


def run_task(plan: BenchmarkPlan, task_name: str, case: ModelCase) -> Iterable[Measurement]:
    """Run one task. Imports are lazy, because unused modules would count toward its peak memory."""
    match task_name:
        case "set-up":
            _write_inputs(plan)
            return ()
        case "python" | "plain" | "hour":
            return generation.measure_python_api(plan, case, task_name)
        case "start-up":
            return generation.measure_startup()
        case "command":
            return generation.measure_cli(plan, case)
        case "export":
            return generation.measure_exports()
        case "service":
            from gestures.bench.serving import measure_serving

            return measure_serving(plan)
        case "step":
            from gestures.bench.training import measure_training_steps

            return measure_training_steps(plan, case)
        case _:
            from gestures.bench.ray_jobs import measure_ray_jobs

            return measure_ray_jobs(plan)


def _write_inputs(plan: BenchmarkPlan) -> None:
    from gestures.bench.workloads import write_model

    sections = set(plan.sections)
    if sections & _SPEECH_SECTIONS:
        durations = {"files": [*plan.lengths, *[HOUR_SECONDS] * ("hour" in sections)]}
        write_recordings(
            plan, durations | ({"streams": [*plan.lengths]} if "websocket" in sections else {})
        )
    for case in plan.cases if sections & {*_SPEECH_SECTIONS, "evaluate"} else ():
        write_model(plan, case)


def main() -> None:
    plan = BenchmarkPlan.model_validate_json(sys.argv[1])
    with open(sys.argv[4], "a") as output_file:
        for measurement in run_task(plan, sys.argv[2], plan.cases[int(sys.argv[3])]):
            print(measurement.model_dump_json(), file=output_file, flush=True)


if __name__ == "__main__":
    main()
