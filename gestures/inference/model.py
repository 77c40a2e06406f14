"""`Model`, the public interface for generating motion with a trained generator."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor
from upath import UPath

from gestures.common import storage
from gestures.common.devices import resolve_device
from gestures.common.errors import InputError, add_error_context
from gestures.corpus.speakers import match_speaker
from gestures.inference import poses
from gestures.inference.batching import generate_ready_chunks
from gestures.inference.bundle import resolve_text_encoder
from gestures.inference.incremental_decoding import Encoding
from gestures.inference.runtime import Runtime, create_runtime
from gestures.inference.stream import Stream, TimedText
from gestures.inference.utterance import Utterance, get_sample_range
from gestures.models.generator import Generator
from gestures.models.serialization import find_model, load_generator
from gestures.motion import smoothing
from gestures.motion.clip import (
    Motion,
    check_fps,
    check_frame_count,
    concatenate_clips,
    count_frames,
)
from gestures.motion.controls import Controls
from gestures.motion.joint_sets import JointSelection
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio, read_audio
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.speech.transcripts.timed_words import Word
from gestures.speech.words import load_words

type Transcript = storage.Location | bytes | TimedText


class WordEmbedder(Protocol):
    def embed(self, words: Sequence[str]) -> Tensor: ...


class Model:
    """A generator with its text encoder. It is stateless between calls, and so thread-safe."""

    def __init__(
        self,
        generator: Generator,
        text_encoder: WordEmbedder | None,
        generator_name: str = "",
        runtime: Runtime | None = None,
    ):
        self.generator, self.text_encoder = generator, text_encoder
        self.generator_name = generator_name
        self.runtime: Runtime = runtime or generator
        self.skeleton, self.speakers = (
            generator.dataset_metadata.skeleton,
            generator.dataset_metadata.speakers,
        )
        self.fps = generator.features.fps

    @property
    def uses_words(self) -> bool:
        return self.text_encoder is not None

    @property
    def lookahead(self) -> float:
        """The maximum seconds of later audio that a streamed frame waits for."""
        return get_sample_range(self.generator, 0).stop / SAMPLE_RATE

    @cached_property
    def rest_pose(self) -> Motion:
        """The mean pose of the training data, as a one-frame motion."""
        pose_space = self.generator.poses
        translations = pose_space.mean_offsets[None, self.skeleton.translating_joints].cpu()
        return Motion(self.skeleton, pose_space.mean_rotations[None].cpu(), translations, self.fps)

    def stream(
        self,
        rate: int = SAMPLE_RATE,
        speaker: str | int | None = None,
        seed: int = 0,
        *,
        encoding: Encoding = "s16",
        smooth: bool = False,
        intensity: float = 1,
        joints: JointSelection | None = None,
        in_place: bool = False,
        start_pose: Motion | storage.Location | None = None,
        humanoid: bool = False,
    ) -> Stream:
        """Create a stream for mono audio with a sample rate of `rate` Hz.

        `encoding` applies to audio that is passed as bytes. `smooth` delays frames by 0.1 s.
        `humanoid` retargets frames to the VRM humanoid. Other arguments are as for `generate`.
        """
        controls = Controls.parse(
            {"intensity": intensity, "joints": joints, "in_place": in_place, "smooth": smooth}
        )
        stream = Stream(
            self.generator,
            self.process_utterance,
            self.rest_pose,
            sample_rate=rate,
            speaker_index=self._get_speaker_index(speaker),
            seed=int(seed),
            controls=controls,
            encoding=encoding,
            humanoid=humanoid,
        )
        if start_pose is not None:
            stream.start_utterance(0, pose=_load_start_pose(start_pose, stream.rest_pose))
        return stream

    def generate(
        self,
        audio: storage.Location | Audio,
        transcript: Transcript | None = None,
        *,
        speaker: str | int | None = None,
        seed: int = 0,
        fps: float | None = None,
        smooth: bool | None = None,
        intensity: float = 1,
        joints: JointSelection | None = None,
        in_place: bool = False,
        start_pose: Motion | storage.Location | None = None,
        transcribe: bool = False,
        transcript_format: str | None = None,
    ) -> Motion:
        """Generate ceil(seconds × fps) frames of motion for a recording.

        `transcript` is a file, its bytes, or (word, start, end) tuples in seconds. If it is None,
        `transcribe` runs Whisper. `speaker` defaults to the model's first speaker, `fps` to its
        frame rate, and `smooth` to its `smooth` setting. `intensity` scales movement about the rest
        pose, and only `joints` move. The motion fades in from the last frame of `start_pose`.
        """
        fps = self.fps if fps is None else fps
        check_fps(fps)
        controls = Controls.parse({"intensity": intensity, "joints": joints, "in_place": in_place})
        # This call validates `joints` before generation starts.
        controls.apply(self.rest_pose, self.rest_pose)
        speaker_index = self._get_speaker_index(speaker)
        pose = None if start_pose is None else _load_start_pose(start_pose, self.rest_pose)
        if not isinstance(audio, Audio | str | os.PathLike | UPath):
            raise InputError(
                "audio must be a path or gestures.Audio(samples, rate), "
                f"but has type {type(audio).__name__}"
            )
        audio = audio if isinstance(audio, Audio) else read_audio(audio)
        if not len(audio.samples):
            raise InputError("audio has no samples; at least one is required")

        total_frames = count_frames(audio.seconds, fps)
        check_frame_count(total_frames, self.skeleton)
        utterance = Utterance(self.generator, audio.rate, speaker_index, int(seed))
        if self.uses_words:
            utterance.add_words(
                self.load_words(
                    audio, transcript, transcribe=transcribe, transcript_format=transcript_format
                )
            )
        utterance.append_audio(audio.samples)
        utterance.end_audio()
        del audio  # The utterance has its own resampled copy.
        self.process_utterance(utterance)
        motion = concatenate_clips(utterance.pop_clips())
        if self.generator.config.smooth if smooth is None else smooth:
            motion = smoothing.smooth_motion(motion)
        motion = controls.apply(motion, self.rest_pose).resample(fps, total_frames)
        return poses.fade_from_pose(pose, motion) if pose else motion

    def load_words(self, audio: Audio, transcript: Transcript | None, **options: Any) -> list[Word]:
        """Call `load_words`, with a language warning only if the text encoder is unsuitable."""
        encoder = self.text_encoder if isinstance(self.text_encoder, TextEncoder) else None
        return load_words(
            audio,
            transcript,
            allow_any_language=not self.uses_words,
            encoder=encoder,
            device=str(self.generator.device),
            **options,
        )

    def process_utterance(self, utterance: Utterance) -> None:
        """Embed the pending words of `utterance`, and generate all of its ready chunks."""
        if self.text_encoder and (words := sorted(utterance.pending_words)):
            utterance.set_word_embeddings(
                dict(zip(words, self.text_encoder.embed(words), strict=True))
            )
        self._run_steps(utterance)

    def _run_steps(self, utterance: Utterance) -> None:
        while utterance.count_ready_chunks():
            generate_ready_chunks(self.generator, self.runtime, [utterance])

    def _get_speaker_index(self, speaker: str | int | None) -> int:
        return 0 if speaker is None else self.speakers.index(match_speaker(speaker, self.speakers))


def _load_start_pose(source: Motion | storage.Location, reference: Motion) -> Motion:
    from gestures.motion.formats.files import read_motion

    motion = source if isinstance(source, Motion) else read_motion(source)
    with add_error_context("start_pose" if source is motion else source):
        return poses.extract_last_pose(motion, reference)


def load(location: storage.Location, device: str | None = None, fast: bool = True) -> Model:
    """Load a model directory or a finished run from a local path or an `s3://` URL.

    `device` is `cpu`, `gpu` or a PyTorch device name, and defaults to a GPU if one is available.
    Whisper and the aligner use it too. If `fast` is false, the generator runs in eager PyTorch,
    in float32.
    """
    model_directory, _ = find_model(location)
    generator, metadata = load_generator(model_directory)
    generator.to(resolve_device(device))
    encoder = metadata.text_encoder and resolve_text_encoder(model_directory, metadata.text_encoder)
    if encoder and generator.device.type == "cuda":
        encoder = encoder.to_pytorch(generator.device)
    return Model(
        generator, encoder, metadata.generator, create_runtime(generator) if fast else None
    )
