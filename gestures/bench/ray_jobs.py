"""Benchmarks the Ray jobs: `prepare`, training data loading, two-worker training, evaluation."""

import json
import os
from collections.abc import Iterator
from functools import partial

from gestures.bench import workloads
from gestures.bench.measurement import Measurement, measure_time
from gestures.bench.plan import MINUTE_SECONDS, BenchmarkPlan, ModelCase
from gestures.common import storage
from gestures.corpus import synthetic
from gestures.evaluation.options import Options
from gestures.jobs.evaluate import evaluate
from gestures.jobs.prepare import prepare_dataset
from gestures.jobs.train import throughput
from gestures.jobs.train.run import train_generator
from gestures.ray_utils.resources import Placement

_TAKES_PER_CORE = 20
_TRAINING_MINUTES = 0.2
_EXTRACTOR_STEPS = 100


def measure_ray_jobs(plan: BenchmarkPlan) -> Iterator[Measurement]:
    synthetic.write_corpus(plan.work_directory / "corpus", repeat_count=1, sentence_count=4)
    takes = prepare_dataset(
        plan.work_directory / "corpus", plan.work_directory / "data"
    ).dataset.manifest.takes
    if "prepare" in plan.sections:
        yield _measure_prepare(plan)
    # `paper` steps are slower than `base` steps, so data loading and gradient synchronization limit
    # them less. They are measured only with --full.
    cases = [case for case in plan.cases if not case.audio_only]
    cases = [case for case in cases if plan.full or case.preset != "paper"] or cases
    for case in cases if "feed" in plan.sections else ():
        yield _measure_data_wait(plan, case)
    if "workers" in plan.sections:
        yield from _measure_worker_scaling(plan, cases)
    if "evaluate" in plan.sections:
        case = min(plan.cases, key=lambda case: case.preset == "paper")
        run_evaluation = partial(
            evaluate,
            [plan.get_model_directory(case)],
            plan.work_directory / "data",
            plan.work_directory / "report",
            Options(extractor_steps=_EXTRACTOR_STEPS),
            Placement(device=plan.device),
        )
        test_seconds = round(sum(take.seconds for take in takes if take.split == "test"))
        yield Measurement(
            what="evaluate",
            subject=f"{case}, with {_EXTRACTOR_STEPS} extractor steps",
            speech=test_seconds,
            value=measure_time(run_evaluation),
        )


def _measure_prepare(plan: BenchmarkPlan) -> Measurement:
    """Measure `prepare` throughput. Ray must already be running, so that startup is not timed."""
    core_count, source_directory = (
        throughput.count_cluster_cpus(),
        plan.work_directory / "prepare-source",
    )
    synthetic.write_take(source_directory / "speaker" / "0", workloads.make_beat_sized_take())
    for path in list((source_directory / "speaker").iterdir()):
        for copy_index in range(1, _TAKES_PER_CORE * core_count):
            copy_path = path.with_stem(str(copy_index))
            # Change the last sample, so that the copy is not skipped as a duplicate.
            if path.suffix == ".wav":
                copy_path.write_bytes(path.read_bytes()[:-2] + copy_index.to_bytes(2, "little"))
            else:
                os.link(path, copy_path)
    results = []
    elapsed = measure_time(
        lambda: results.append(
            prepare_dataset(source_directory, plan.work_directory / "prepare-data")
        )
    )
    recorded_seconds = sum(entry.seconds for entry in results[0].dataset.usable_entries)
    return Measurement(
        what="prepare",
        subject=f"{round(recorded_seconds / MINUTE_SECONDS)} takes, 120 fps, 75 joints",
        value=recorded_seconds / elapsed / core_count,
        unit="s/s/core",
    )


def _measure_data_wait(plan: BenchmarkPlan, case: ModelCase) -> Measurement:
    """Train with one worker, and compute the percentage of time spent waiting for batches."""
    config = workloads.make_case_config(case).override({"training.minutes": _TRAINING_MINUTES})
    run_directory = plan.work_directory / "runs" / str(case)
    train_generator(
        case.generator,
        config,
        plan.work_directory / "data",
        run_directory,
        Placement(device=plan.device),
    )
    wait_seconds, seconds_by_stage = 0.0, dict[str, float]()
    for metrics in map(
        json.loads, storage.read_bytes(run_directory / "metrics.jsonl").splitlines()
    ):
        wait_seconds += metrics["data_wait"] * (
            metrics["seconds"] - seconds_by_stage.get(metrics["stage"], 0)
        )
        seconds_by_stage[metrics["stage"]] = metrics["seconds"]
    return Measurement(
        what="data wait",
        subject=str(case),
        value=100 * wait_seconds / sum(seconds_by_stage.values()),
        unit="%",
    )


def _measure_worker_scaling(plan: BenchmarkPlan, cases: list[ModelCase]) -> Iterator[Measurement]:
    """Measure samples per second by worker count, on each generator's last and longest stage."""
    trials = []
    for case in cases:
        generator = workloads.build_generator(case)
        batch_size = generator.config.training.batch_size
        batch = workloads.make_training_batch(generator, generator.stages()[-1], batch_size)
        trials.append((generator, batch, workloads.VOCABULARY_SIZE))
    for case, rates in zip(
        cases, throughput.measure_throughputs(trials, plan.work_directory / "trial"), strict=True
    ):
        for what, rate in rates.items():
            yield Measurement(what=what, subject=str(case), value=rate, unit="samples/s")
