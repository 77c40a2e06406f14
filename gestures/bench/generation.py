"""Benchmarks generation through the Python API and the CLI, then smoothing and export."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil

from gestures.bench.measurement import (
    Measurement,
    PeakMemoryMonitor,
    measure_median_over_items,
    measure_median_time,
    measure_time,
)
from gestures.bench.plan import (
    HOUR_SECONDS,
    MINUTE_SECONDS,
    SHORT_SECONDS,
    BenchmarkPlan,
    ModelCase,
)
from gestures.bench.speech import SpeechFiles, list_recordings


def measure_python_api(plan: BenchmarkPlan, case: ModelCase, mode: str) -> Iterator[Measurement]:
    """Time `Model.generate`. `mode` is "python", "hour", or "plain" for float32 PyTorch."""
    from gestures.inference.model import load
    from gestures.motion.clip import Motion
    from gestures.pipeline import output
    from gestures.speech.text_encoder.word_embeddings import TextEncoder

    model = load(plan.get_model_directory(case), plan.device, fast=mode != "plain")
    if mode == "plain" and isinstance(model.text_encoder, TextEncoder):
        model.text_encoder = model.text_encoder.to_pytorch(model.generator.device)
    last_motion: list[Motion] = []

    def generate_motion(recording: SpeechFiles) -> None:
        last_motion[:] = [model.generate(recording.audio, recording.transcript)]

    generate_motion(list_recordings(plan, 0)[0])
    for duration in [HOUR_SECONDS] if mode == "hour" else plan.get_durations(case, mode):
        # A plain `paper` run is long enough that a single measurement is stable.
        single_run = mode == "plain" and case.preset == "paper" and not plan.full
        with PeakMemoryMonitor() as monitor:
            elapsed = measure_median_over_items(
                list_recordings(plan, duration)[: 1 if single_run else None], generate_motion
            )
        fields: dict[str, Any] = {"subject": str(case), "speech": duration}
        yield Measurement(
            what="python" if mode == "hour" else mode,
            value=elapsed,
            peak_mb=monitor.peak_mb,
            **fields,
        )
        # The HTTP endpoint returns a file, so its baseline includes BVH encoding.
        if mode == "python" and duration == MINUTE_SECONDS:
            encoding_seconds = measure_median_time(
                lambda: output.encode_output(last_motion[0], "bvh"), 0.2
            )
            yield Measurement(what="python to bvh", value=elapsed + encoding_seconds, **fields)


def measure_startup() -> Iterator[Measurement]:
    for name, arguments in (
        ("import torch", ["-c", "import torch"]),
        ("--help", ["-m", "gestures", "--help"]),
    ):
        yield _measure_processes("start-up", name, None, [arguments] * 3)


def measure_cli(plan: BenchmarkPlan, case: ModelCase) -> Iterator[Measurement]:
    """Time `gestures generate` from process start to exit."""

    def build_arguments(recording: SpeechFiles, with_transcript: bool) -> list[object]:
        return [
            *("-m", "gestures", "generate", plan.get_model_directory(case), recording.audio),
            *("-o", plan.work_directory / "motion.bvh", f"--device={plan.device}"),
            *["--transcript", recording.transcript] * with_transcript,
        ]

    for duration in plan.get_durations(case, "command"):
        recordings = list_recordings(plan, duration)[
            : 3 if duration <= SHORT_SECONDS or plan.full else 1
        ]
        yield _measure_processes(
            "command",
            str(case),
            duration,
            [build_arguments(recording, True) for recording in recordings],
        )
        if duration == SHORT_SECONDS and (plan.full or case.preset != "paper"):
            commands = [build_arguments(recording, False) for recording in recordings]
            yield _measure_processes("command, no words", str(case), duration, commands)


def _measure_processes(
    what: str, subject: str, speech_seconds: int | None, commands: list[list]
) -> Measurement:
    peaks_mb = []

    def run_process(arguments: list[object]) -> None:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        with PeakMemoryMonitor([psutil.Process(process.pid)]) as monitor:
            _, stderr = process.communicate()
        if process.returncode:
            raise RuntimeError(stderr.decode(errors="replace").strip().rpartition(os.linesep)[2])
        peaks_mb.append(monitor.peak_mb)

    elapsed = measure_median_over_items(commands, run_process)
    return Measurement(
        what=what, subject=subject, speech=speech_seconds, value=elapsed, peak_mb=max(peaks_mb)
    )


def measure_exports() -> Iterator[Measurement]:
    """Time smoothing and each output format, for 60 s at 30 fps on SMPL-X's 55 joints."""
    from gestures.bench.workloads import make_minute_take
    from gestures.motion import smoothing
    from gestures.motion.formats import files
    from gestures.pipeline import output
    from gestures.speech.acoustics import SAMPLE_RATE
    from gestures.speech.audio.waveform import Audio

    take = make_minute_take()
    motion, audio = take.motion, Audio(take.audio, SAMPLE_RATE)
    operations: dict[tuple[str, str], Callable] = {
        ("smoothing", "kalman"): partial(smoothing.smooth_motion, motion)
    }
    for format in output.FORMATS:
        what = "export" if format in files.FORMATS else "preview"
        operations[what, format] = partial(
            output.encode_output, motion, format, None, audio, take.words
        )
    for (what, subject), operation in operations.items():
        with PeakMemoryMonitor() as monitor:
            elapsed = (
                measure_time(operation) if subject == "mp4" else measure_median_time(operation, 0.4)
            )
        yield Measurement(
            what=what,
            subject=subject,
            speech=MINUTE_SECONDS,
            value=elapsed,
            peak_mb=monitor.peak_mb,
        )

    channels = motion.rotations.flatten(1).numpy()
    high_variance_channels = channels.std(0).argsort()[-3:]
    smoothed, reference_filter = (
        smoothing.smooth_channels(channels, motion.fps),
        smoothing.build_kalman_filter(motion.fps),
    )
    max_errors = []
    for channel in high_variance_channels:
        reference_filter.initial_state_mean = np.array([channels[0, channel], 0])
        max_errors.append(
            np.abs(
                reference_filter.smooth(channels[:, channel])[0][:, 0] - smoothed[:, channel]
            ).max()
        )
    yield Measurement(what="smoothing", subject="gap from pykalman", value=max(max_errors), unit="")
