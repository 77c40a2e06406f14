"""A take before loading (`Recording`) and after loading (`Take`)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from gestures.common.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from gestures.motion.clip import Motion
    from gestures.speech.transcripts.timed_words import Word

Split = Literal["train", "val", "test"]

# BEAT's emotion classes, in the order of its label indices.
EMOTIONS = ("neutral", "happiness", "anger", "sadness", "contempt", "surprise", "fear", "disgust")


class Label(NamedTuple):
    value: float  # An index into `EMOTIONS`, or a semantic score in [0, 1].
    start: float  # Seconds.
    end: float


class Recording(Settings):
    """A take's files by role, as paths relative to the source directory, and its options."""

    id: str
    speaker: str
    files: dict[str, str]  # Roles: motion, audio, transcript, emotions, semantics.
    split: Split = "train"
    cut: float | None = None  # If set, the seconds before it are test, and the rest validation.
    emotion: int | None = None  # Set if the take's name determines its emotion.
    release_fps: float | None = None  # The release's frame rate, used if a file header is wrong.
    expects_transcript: bool = False
    transcript_format: str | None = None  # The value of --transcript-format.
    recogniser: str | None = None  # The Whisper model that transcribes a take with no transcript.
    offset: float = 0  # Seconds by which the motion lags the audio.
    skip: str | None = None  # The reason to skip the take, if known before loading it.


@dataclass(frozen=True, eq=False)
class Take:
    """Audio and motion with the same start time and duration, and their annotations."""

    audio: np.ndarray  # (samples,) float32 at 16 kHz
    motion: Motion
    words: list[Word]
    emotions: list[Label]
    semantics: list[Label]
