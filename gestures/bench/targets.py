"""The speed targets, defined for two cores. The unit Y is the duration of the yardstick."""

from collections.abc import Iterator, Sequence

from pydantic import computed_field

from gestures.bench.measurement import Measurement
from gestures.bench.plan import (
    CASES_WITH_TARGETS,
    HOUR_SECONDS,
    LONG_SECONDS,
    MINUTE_SECONDS,
    SHORT_SECONDS,
    ModelCase,
)
from gestures.common.settings import Settings


class TargetResult(Settings):
    what: str
    measured: float
    target: float
    unit: str
    at_least: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool:
        return self.measured >= self.target if self.at_least else self.measured <= self.target


def _check_maximum(what: str, measured: float, target: float, unit: str) -> TargetResult:
    return TargetResult(what=what, measured=measured, target=target, unit=unit)


def _check_minimum(what: str, measured: float, target: float, unit: str = "×") -> TargetResult:
    return TargetResult(what=what, measured=measured, target=target, unit=unit, at_least=True)


def _check_yardstick_multiple(what: str, row: Measurement, target: float) -> TargetResult:
    assert row.yardstick
    return _check_maximum(what, row.value / row.yardstick, target, "Y")


def check_targets(
    measurements: Sequence[Measurement], on_gpu: bool = False, threads: int = 2
) -> list[TargetResult]:
    """Check every target for which `measurements` has the required values."""
    results = []
    for case in CASES_WITH_TARGETS:
        results += [
            *_check_generation(case, measurements, on_gpu, threads),
            *_check_training(case, measurements),
        ]
    for row in measurements:
        if row.subject == "--help":
            results.append(_check_maximum("gestures --help", row.value, 0.3, "s"))
        elif row.what in ("export", "smoothing") and row.speech:
            results.append(_check_yardstick_multiple(f"{row.what}: {row.subject}, 60 s", row, 0.5))
        elif row.what == "smoothing":
            results.append(_check_maximum(f"smoothing: {row.subject}", row.value, 1e-5, ""))
        elif row.what == "prepare":
            results.append(_check_minimum("prepare", row.value, 150, row.unit))
    return results


def _check_generation(
    case: ModelCase, measurements: Sequence[Measurement], on_gpu: bool, threads: int
) -> Iterator[TargetResult]:
    by_key = {(row.what, row.speech): row for row in measurements if row.subject == str(case)}
    is_paper = case.preset == "paper"
    # With more threads or a GPU, any multiple of the two-thread yardstick would be met.
    matches_yardstick_hardware = threads <= 2 and not on_gpu
    if minute_run := by_key.get(("python", MINUTE_SECONDS)):
        limit = 8 if is_paper else 1.2 if case.audio_only else 1.9
        if matches_yardstick_hardware:
            yield _check_yardstick_multiple(f"{case}: 60 s", minute_run, limit)
        if is_paper and on_gpu:
            yield _check_maximum(f"{case}: 60 s, if the GPU is an H100", minute_run.value, 0.4, "s")
        if is_paper and (plain_run := by_key.get(("plain", MINUTE_SECONDS))):
            yield _check_minimum(
                f"{case}: 60 s, against plain PyTorch", plain_run.value / minute_run.value, 3
            )
        if long_run := by_key.get(("python", LONG_SECONDS)):
            yield _check_maximum(
                f"{case}: ten times the speech", long_run.value / minute_run.value, 11, "×"
            )
    short_run = by_key.get(("python", SHORT_SECONDS))
    if short_run and matches_yardstick_hardware and not is_paper and not case.audio_only:
        yield _check_yardstick_multiple(f"{case}: 5 s", short_run, 0.33)
    if (hour_run := by_key.get(("python", HOUR_SECONDS))) and hour_run.peak_mb:
        yield _check_maximum(f"{case}: memory for an hour", hour_run.peak_mb / 1000, 3, "GB")
    torch_import = next((row for row in measurements if row.subject == "import torch"), None)
    if (
        not is_paper
        and torch_import
        and (cli_run := by_key.get(("command, no words", SHORT_SECONDS)))
    ):
        yield _check_maximum(
            f"{case}: the command, past import torch", cli_run.value - torch_import.value, 2, "s"
        )
    if (http_run := by_key.get(("http", MINUTE_SECONDS))) and (
        python_run := by_key.get(("python to bvh", MINUTE_SECONDS))
    ):
        overhead_percent = 100 * (http_run.value / python_run.value - 1)
        yield _check_maximum(f"{case}: HTTP on top of Python, to BVH", overhead_percent, 20, "%")


def _check_training(case: ModelCase, measurements: Sequence[Measurement]) -> Iterator[TargetResult]:
    optimized_seconds, plain_seconds = (
        sum(
            1 / row.value
            for row in measurements
            if row.what == what and row.subject.startswith(f"{case} ")
        )
        for what in ("step", "plain step")
    )
    if optimized_seconds and plain_seconds:
        yield _check_minimum(
            f"{case}: a sample through every stage, against a plain loop",
            plain_seconds / optimized_seconds,
            2,
        )
    values = {row.what: row.value for row in measurements if row.subject == str(case)}
    if "data wait" in values:
        yield _check_maximum(f"{case}: waiting for data", values["data wait"], 5, "%")
    for what, rate in values.items():
        if what.startswith("2 workers"):
            yield _check_minimum(f"{case}: {what}, against one", rate / values["1 worker"], 1.7)
