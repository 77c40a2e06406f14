"""The configuration of a benchmark run: its sections, models and input durations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from gestures.common.errors import InputError
from gestures.common.settings import Settings

SECTIONS = (
    *("python", "hour", "command", "http", "websocket", "export"),
    *("step", "prepare", "feed", "workers", "evaluate"),
)

SHORT_SECONDS, MINUTE_SECONDS, LONG_SECONDS, HOUR_SECONDS = 5, 60, 600, 3600  # Durations of speech.


class ModelCase(Settings):
    generator: str
    preset: str
    audio_only: bool = False

    def __str__(self) -> str:
        return f"{self.generator}-{self.preset}{'-audio' * self.audio_only}"


CASES = {
    str(case): case
    for case in (
        *(
            ModelCase(generator=generator, preset=preset)
            for preset in ("base", "paper")
            for generator in ("semgest", "stargate")
        ),
        *(
            ModelCase(generator="stargate", preset=preset, audio_only=True)
            for preset in ("base", "paper")
        ),
        ModelCase(generator="stargate", preset="live"),
        *(ModelCase(generator=name, preset="tiny") for name in ("semgest", "stargate")),
    )
}
CASES_WITH_TARGETS = [
    case
    for case in CASES.values()
    if case.preset == "base" or (case.preset == "paper" and not case.audio_only)
]


def choose_cases(names: Sequence[str]) -> list[ModelCase]:
    """Resolve `names`, each of which is a case, a preset or a generator."""
    selected = []
    for name in names:
        matches = [case for case in CASES.values() if name in (str(case), case.preset)]
        matches += [case for case in CASES_WITH_TARGETS if name == case.generator]
        if not matches:
            raise InputError(f"--models: unknown model '{name}'; choose from {', '.join(CASES)}")
        selected += matches
    return list(dict.fromkeys(selected)) or CASES_WITH_TARGETS


class BenchmarkPlan(Settings):
    sections: tuple[str, ...]
    cases: tuple[ModelCase, ...]
    lengths: tuple[Annotated[int, Field(ge=1, le=HOUR_SECONDS)], ...] = (
        SHORT_SECONDS,
        MINUTE_SECONDS,
        LONG_SECONDS,
    )
    full: bool = False  # Whether to include the slowest, least informative measurements.
    threads: PositiveInt = 2
    device: Literal["cpu", "gpu"] = "cpu"
    work_directory: Path = Path()  # Holds the generated inputs, models and outputs.

    def get_model_directory(self, case: ModelCase) -> Path:
        return self.work_directory / "models" / str(case)

    def get_durations(self, case: ModelCase, interface: str) -> list[int]:
        if self.full or interface == "python":
            return list(self.lengths)
        if case.audio_only and interface != "plain":
            return []
        is_slow = case.preset == "paper" or interface == "plain"
        return [duration for duration in self.lengths if duration <= MINUTE_SECONDS or not is_slow]


def get_repeat_count(duration: int) -> int:
    """Return how many recordings of `duration` seconds to time. The median is reported."""
    return 5 if duration <= SHORT_SECONDS else 3 if duration <= MINUTE_SECONDS else 1
