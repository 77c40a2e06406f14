"""SemGest's config. The defaults are the `base` preset."""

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
    Probability,
    TextConfig,
    Timing,
    TrainingConfig,
)
from gestures.motion.joint_sets import JointSelection
from gestures.speech.acoustics import Track
from gestures.speech.text_encoder.word_embeddings import CLIP, TextEncoder

FILTERBANK = Track(kind="filterbank", rate=100, channels=128, window=400)

Beta = Annotated[float, Field(gt=0, lt=1)]


class TransformerConfig(Settings):
    width: PositiveInt = 160
    heads: PositiveInt = 4
    feedforward: PositiveInt = 320
    dropout: Probability = 0

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(
                f"width must be even and a multiple of heads ({self.heads}), got {self.width}"
            )
        return self


class AudioConfig(TransformerConfig):
    """The Audio Spectrogram Transformer and its stage."""

    width: PositiveInt = 128
    feedforward: PositiveInt = 512
    layers: PositiveInt = 2
    patch: Annotated[int, Field(ge=2, le=128)] = 32
    band_stride: PositiveInt = 32
    time_stride: PositiveInt = 24
    pretrained: str | None = None  # The Hub name or directory of an `ASTModel` of these sizes.
    noise: NonNegativeFloat = 0.3  # The standard deviation of the noise on the encoder's input.
    filterbank_weight: NonNegativeFloat = 1
    power_weight: NonNegativeFloat = 1
    emotion_weight: NonNegativeFloat = 1


class LayerCounts(Settings):
    gesture_space: PositiveInt = 2
    projection: PositiveInt = 3
    fusion: PositiveInt = 1
    encoder: PositiveInt = 2
    decoder: PositiveInt = 3
    denoiser: PositiveInt = 3


class DiffusionConfig(Settings):
    steps: PositiveInt = 1000
    sampling_steps: PositiveInt = 2
    beta_start: Beta = 8.5e-4
    beta_end: Beta = 1.2e-2
    schedule: Literal["linear", "scaled_linear"] = "linear"
    prediction: Literal["noise", "latent"] = "latent"

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.sampling_steps > self.steps:
            raise ValueError(
                f"sampling_steps ({self.sampling_steps}) cannot exceed steps ({self.steps})"
            )
        return self


class FrameConditioningConfig(Settings):
    """Per-frame speech conditioning. The paper's one token per chunk carries no timing."""

    channels: tuple[PositiveInt, ...] = (96, 96, 96, 128)  # An empty list disables it.
    context_frames: NonNegativeInt = 15  # On each side.
    bands: Annotated[int, Field(ge=1, le=128)] = 32


class LossConfig(Settings):
    reconstruction: NonNegativeFloat = 0.5
    generation: NonNegativeFloat = 1
    velocity: NonNegativeFloat = 16  # Multiplies all four velocity terms.
    acceleration: NonNegativeFloat = 2  # Of generated poses, across chunks. Not in the paper.
    diffusion: NonNegativeFloat = 0.25
    lambda_joint: NonNegativeFloat = 2
    joints: JointSelection = "arms"  # The joints whose extra loss terms `lambda_joint` weights.


class AblationConfig(Settings):
    """The defaults give the full model."""

    projection: bool = True  # Whether word embeddings are projected into the gesture space.
    # `speech` and `semantics` each remove the other branch from the model.
    fusion: Literal["attention", "concatenation", "speech", "semantics"] = "attention"
    audio_encoder: Literal["ast", "tcn"] = "ast"
    alignment: Literal["mse", "cosine"] = "mse"  # The semantic stage's loss.

    @property
    def uses_audio(self) -> bool:
        return self.fusion != "semantics"

    @property
    def uses_text(self) -> bool:
        return self.fusion != "speech"


class StageTimeWeights(Settings):
    """Each stage's relative weight when `training.minutes` is divided among them."""

    audio: PositiveFloat = 0.08
    gesture: PositiveFloat = 0.04
    semantic: PositiveFloat = 0.08
    joint: PositiveFloat = 0.8


class SemGestConfig(GeneratorConfig):
    training: TrainingConfig = TrainingConfig(batch_size=16, learning_rate=2e-3)
    smooth: bool = True
    chunk_frames: PositiveInt = 64  # Seed frames included, as the paper counts them.
    seed_frames: Annotated[int, Field(ge=3)] = 4
    sequence_chunks: PositiveInt = 2  # Chunks in one sequence of the joint stage.
    text: TextConfig = TextConfig(encoder=CLIP)
    transformer: TransformerConfig = TransformerConfig()
    layers: LayerCounts = LayerCounts()
    audio: AudioConfig = AudioConfig()
    frames: FrameConditioningConfig = FrameConditioningConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    history: HistoryConfig = HistoryConfig(inertia_seconds=0.06)
    loss: LossConfig = LossConfig()
    shares: StageTimeWeights = StageTimeWeights()
    ablation: AblationConfig = AblationConfig()

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        if self.chunk_frames < self.seed_frames + 2:
            raise ValueError(
                f"chunk_frames must be at least seed_frames + 2 = {self.seed_frames + 2}, "
                f"got {self.chunk_frames}"
            )
        if self.filterbank_rows < self.audio.patch:
            raise ValueError(
                f"chunk_frames={self.chunk_frames} covers {self.filterbank_rows} filterbank rows, "
                f"fewer than audio.patch={self.audio.patch}"
            )
        if self.audio.pretrained and (
            self.ablation.audio_encoder == "tcn" or not self.ablation.uses_audio
        ):
            raise ValueError("audio.pretrained must be unset, because this ablation has no AST")
        if self.pose.mirror:
            raise ValueError("pose.mirror must be 0, because only STARGATE supports mirroring")
        return self

    @property
    def filterbank_rows(self) -> int:
        return self.chunk_frames * FILTERBANK.rate // self.pose.fps

    @property
    def context_frames(self) -> int:
        return self.frames.context_frames if self.frames.channels else 0

    def tracks(self) -> dict[str, Track]:
        fps = self.pose.fps
        tracks = {"filterbank": FILTERBANK, "onset": Track(kind="onset", rate=fps, window=1024)}
        if self.frames.channels:
            tracks["voice"] = Track(
                kind="filterbank", rate=fps, channels=self.frames.bands, window=800
            )
        return tracks

    def timing(self) -> Timing:
        return Timing(
            chunk=self.chunk_frames - self.seed_frames,
            history=self.seed_frames,
            before=self.seed_frames + self.context_frames,
            after=self.context_frames,
        )

    def text_encoder(self) -> TextEncoder | None:
        return self.text.encoder if self.ablation.uses_text else None


BASE = SemGestConfig()

_PAPER_SIZE = {"width": 512, "heads": 8, "feedforward": 1024, "dropout": 0.1}

PRESETS = {
    "base": BASE,
    "paper": BASE.override(
        {
            "pose": {"fps": 15, "joints": "semgest", "representation": "euler"},
            "chunk_frames": 34,
            "sequence_chunks": 1,
            "text.dropout": 0,
            "transformer": _PAPER_SIZE,
            "layers": dict.fromkeys(LayerCounts.model_fields, 3),
            "audio": _PAPER_SIZE
            | {"feedforward": 2048, "layers": 3, "patch": 16, "band_stride": 10, "time_stride": 10},
            "frames.channels": (),
            "diffusion": {"steps": 100, "sampling_steps": 50, "prediction": "noise"},
            "history": {"dropout": 0.1, "noise": 0, "rollout": 0, "inertia_seconds": 0},
            "loss": {
                "reconstruction": 1,
                "velocity": 1,
                "diffusion": 1,
                "acceleration": 0,
                "lambda_joint": 100,
                "joints": "elbows",
            },
            "training": {"batch_size": 32, "learning_rate": 1e-4},
        }
    ),
    "tiny": BASE.override(
        {
            "chunk_frames": 34,
            "transformer": {"width": 64, "heads": 2, "feedforward": 128},
            "layers": dict.fromkeys(LayerCounts.model_fields, 1),
            "audio": {"width": 64, "heads": 2, "feedforward": 128, "layers": 1},
            "frames.channels": (48, 48, 48, 48),
            "training": {"minutes": 1.5, "learning_rate": 5e-3},
        }
    ),
}
