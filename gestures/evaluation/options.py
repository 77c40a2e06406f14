"""The user-facing options of an evaluation."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from gestures.common.settings import Settings


class Options(Settings):
    split: Literal["test", "val", "train", "all"] = "test"
    # `speakers` (comma-separated) and `percentages` default to the runs' training config.
    speakers: str | None = None
    percentages: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    seed: NonNegativeInt = 0
    official: Literal["beat", "beat2", "evaltools"] | None = None  # None: chosen by the skeleton.
    fgd_checkpoint: str | None = None
    smplx_model: str | None = None
    lower_body: Literal["own", "real", "still"] = "own"
    extractor_speakers: str | None = None
    extractor_steps: PositiveInt = 2000
    resamples: Annotated[int, Field(ge=50, le=100_000)] = 1000
