"""STARGATE's config. The defaults are the `base` preset."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from gestures.common.settings import Settings
from gestures.models.config import (
    GeneratorConfig,
    HistoryConfig,
    PoseConfig,
    TextConfig,
    Timing,
    TrainingConfig,
)
from gestures.speech.acoustics import Track
from gestures.speech.text_encoder.word_embeddings import BERT, TextEncoder

Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class SpeechConfig(Settings):
    before_seconds: NonNegativeFloat = 1  # Speech context before a chunk.
    after_seconds: NonNegativeFloat = 1  # Speech context after it, including the latent buffer.
    mfccs: Annotated[int, Field(ge=1, le=64)] = 27
    window_samples: Annotated[int, Field(ge=64, le=4096)] = 800
    audio_channels: Widths = (64, 64, 96, 96, 128, 128)
    text_channels: Widths = (96, 96, 96, 96, 128, 128)


class GraphConfig(Settings):
    history_seconds: PositiveFloat = 1
    frame_stride: PositiveInt = 5  # Subsamples the history, counting back from its last frame.
    channels: Widths = (16, 16)  # One per block. Every second block halves the frame count.
    kernel: PositiveInt = 3
    norm: Literal["batch", "layer"] = "layer"
    latent: PositiveInt = 96


class DecoderConfig(Settings):
    width: PositiveInt = 384
    layers: Annotated[int, Field(ge=2)] = 2
    both_ways: bool = True  # If false, every layer is forward only, and keeps state across chunks.
    buffer_frames: NonNegativeInt = 4  # Latents past the chunk, where the backward GRU starts.
    style: bool = True  # Whether it is conditioned on the speaker and on mirroring.


class LossConfig(Settings):
    rotation: NonNegativeFloat = 1
    position: NonNegativeFloat = 4
    velocity: NonNegativeFloat = 4  # Of rotations and positions. Not in the paper.
    acceleration: NonNegativeFloat = 1  # Of rotations. Not in the paper.
    position_unit: PositiveFloat = 0.1  # The distance in meters that counts as one unit of error.


class StargateConfig(GeneratorConfig):
    pose: PoseConfig = PoseConfig(mirror=0.1)
    training: TrainingConfig = TrainingConfig(batch_size=16)
    smooth: bool = True
    chunk_frames: Annotated[int, Field(ge=2)] = 15
    sequence_chunks: PositiveInt = 4  # Chunks in one training sequence.
    audio_only: bool = False
    text: TextConfig = TextConfig(encoder=BERT)
    speech: SpeechConfig = SpeechConfig()
    graph: GraphConfig = GraphConfig()
    decoder: DecoderConfig = DecoderConfig()
    history: HistoryConfig = HistoryConfig()
    loss: LossConfig = LossConfig()

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        if self.decoder.buffer_frames > self.timing().after:
            raise ValueError(
                f"decoder.buffer_frames ({self.decoder.buffer_frames}) cannot exceed the "
                f"{self.timing().after} frames of speech.after_seconds"
            )
        if self.decoder.buffer_frames and not self.decoder.both_ways:
            raise ValueError("decoder.buffer_frames must be 0 if decoder.both_ways is false")
        if self.timing().history < 3:
            raise ValueError(
                f"graph.history_seconds must cover at least 3 frames, got {self.timing().history}"
            )
        return self

    def tracks(self) -> dict[str, Track]:
        speech = self.speech
        return {
            "mfcc": Track(
                kind="mfcc", rate=self.pose.fps, channels=speech.mfccs, window=speech.window_samples
            )
        }

    def timing(self) -> Timing:
        return Timing(
            chunk=self.chunk_frames,
            history=round(self.graph.history_seconds * self.pose.fps),
            before=round(self.speech.before_seconds * self.pose.fps),
            after=round(self.speech.after_seconds * self.pose.fps),
        )

    def text_encoder(self) -> TextEncoder | None:
        return None if self.audio_only else self.text.encoder


BASE = StargateConfig()

PRESETS = {
    "base": BASE,
    "paper": BASE.override(
        {
            "pose": {"fps": 60, "joints": "stargate", "mirror": 0.5},
            "smooth": False,
            "chunk_frames": 30,
            "text.dropout": 0,
            "speech.audio_channels": (64, 96, 128, 128, 256, 256),
            "speech.text_channels": (768, 768, 512, 512, 396, 396),
            "graph": {
                "frame_stride": 1,
                "channels": (32, 32, 32, 64),
                "kernel": 9,
                "norm": "batch",
                "latent": 512,
            },
            "decoder": {"width": 1024, "buffer_frames": 10, "style": False},
            "history": {"dropout": 0.1, "noise": 0, "rollout": 0.5, "inertia_seconds": 0},
            "loss": {"position": 1, "velocity": 0, "acceleration": 0},
            "training": {"batch_size": 32, "learning_rate": 3e-4},
        }
    ),
    "live": BASE.override(
        {
            "chunk_frames": 3,
            "sequence_chunks": 14,
            "speech.after_seconds": 0.07,
            # A backward GRU passes a new word to every frame of the chunk at once. With so little
            # lookahead, every response to a word would then start at a chunk boundary.
            "decoder": {"both_ways": False, "buffer_frames": 0, "width": 672},
        }
    ),
    "tiny": BASE.override(
        {
            "sequence_chunks": 3,
            "speech": {"audio_channels": (32,) * 5, "text_channels": (32,) * 5},
            "graph": {"channels": (8,), "latent": 32},
            "decoder.width": 96,
            "training": {"minutes": 1, "batch_size": 16, "learning_rate": 5e-3},
        }
    ),
}
