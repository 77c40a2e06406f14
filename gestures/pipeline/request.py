"""Generates one output file's bytes from decoded audio and an optional transcript."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gestures.inference.model import Model, Transcript
from gestures.motion.clip import Motion
from gestures.motion.controls import Controls
from gestures.pipeline import output
from gestures.speech.audio.waveform import Audio
from gestures.speech.pretrained import PretrainedModel
from gestures.viewer import formats as previews

if TYPE_CHECKING:
    from gestures.motion.retargeting.rig import Rig


@dataclass(frozen=True)
class GenerationOptions:
    """The options of a request, which are the same for every recording in a directory."""

    format: str
    controls: Controls
    speaker: str | None = None
    seed: int = 0
    start_pose: Motion | None = None
    target: Rig | None = None
    transcribe: bool = False
    transcript_format: str | None = None

    def check_model(self, model: Model) -> None:
        """Report an unknown speaker or joint once, instead of for each recording."""
        model.stream(speaker=self.speaker, joints=self.controls.joints, start_pose=self.start_pose)

    def get_output_fps(self, model: Model) -> float:
        return self.controls.fps or output.get_default_fps(self.format, model.fps)


@dataclass(frozen=True)
class GenerationResult:
    data: bytes
    motion: Motion
    word_count: int  # The words that the model used.


def needs_words(model: Model, format: str) -> bool:
    """A preview shows the words as captions, even if the model does not use them."""
    return model.uses_words or format in previews.FORMATS


def generate_file(
    model: Model,
    audio: Audio,
    transcript: Transcript | None,
    options: GenerationOptions,
    notify: Callable[[str], None],
    title: str = "",
    *,
    require_model: Callable[[PretrainedModel], None] = lambda model: None,
    on_stage_end: Callable[[], None] = lambda: None,
) -> GenerationResult:
    """`notify` receives the transcript's warnings. `title` is shown in a preview.

    `require_model` is called before Whisper or the aligner is used. `on_stage_end` is called after
    the words are loaded and after the motion is generated, and may raise to cancel the request.
    """
    words = []
    if needs_words(model, options.format):
        words = model.load_words(
            audio,
            transcript,
            transcribe=options.transcribe,
            transcript_format=options.transcript_format,
            notify=notify,
            require_model=require_model,
        )
    on_stage_end()
    # A format's default rate is applied afterwards, as `write_motion` does, for the same bytes.
    motion = model.generate(
        audio,
        words or None,
        speaker=options.speaker,
        seed=options.seed,
        start_pose=options.start_pose,
        **dict(options.controls),
    ).resample(options.get_output_fps(model))
    on_stage_end()
    data = output.encode_output(motion, options.format, options.target, audio, words, title)
    return GenerationResult(data, motion, len(words) * model.uses_words)
