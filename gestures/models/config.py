"""The config that all generators share, and their declarations of input features and timing."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gestures.common.settings import Settings
from gestures.corpus.splits import Selection
from gestures.motion.joint_sets import JointSelection
from gestures.motion.pose_space import Representation
from gestures.speech.acoustics import Track
from gestures.speech.text_encoder.word_embeddings import TextEncoder

Probability = Annotated[float, Field(ge=0, le=1)]


class PoseConfig(Settings):
    fps: Annotated[int, Field(ge=5, le=240)] = 30
    joints: JointSelection = "upper"
    representation: Representation = "expmap"
    mirror: Probability = 0  # The probability of swapping left and right in a training sequence.


class TextConfig(Settings):
    encoder: TextEncoder
    dropout: Probability = 0.15  # The probability of zeroing a training sequence's words.


class HistoryConfig(Settings):
    """Augmentations that make a generator robust to errors in its own earlier output."""

    dropout: Probability = 0.5  # The probability that a training sequence starts with no history.
    noise: NonNegativeFloat = 0.3  # The standard deviation of the offset added to the history.
    rollout: Probability = 1  # The probability that a later chunk's history is generated motion.
    inertia_seconds: NonNegativeFloat = 0.04  # The time constant of `InertiaFilter`.


class TrainingConfig(Settings):
    """Training lasts `minutes` if set, or else `steps` for each stage if set, or else `epochs`."""

    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None
    epochs: PositiveFloat = 200
    batch_size: PositiveInt = 32  # The global batch size, which is divided among the workers.
    learning_rate: PositiveFloat = 2e-3
    warmup: Probability = 0.04
    weight_decay: NonNegativeFloat = 0.01
    gradient_clip: PositiveFloat = 1
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.995
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    seed: NonNegativeInt = 0


class FeatureConfig(Settings):
    """The features to precompute from a dataset. Equal settings share one cache entry."""

    fps: int
    joints: JointSelection
    representation: Representation
    tracks: dict[str, Track]
    text: TextEncoder | None


class Timing(Settings):
    """Frame counts around one chunk, which is the output of one `step`."""

    chunk: int
    history: int  # Pose frames before the chunk.
    before: int  # Speech frames before the chunk.
    after: int  # Speech frames after the chunk.


class GeneratorConfig(Settings):
    # For each setting added after a release, by dotted key: the value that reproduces the behavior
    # without it. A stored config that lacks the key gets this value instead of the default.
    added_settings: ClassVar[dict[str, Any]] = {}

    data: Selection = Selection()
    pose: PoseConfig = PoseConfig()
    training: TrainingConfig = TrainingConfig()
    smooth: bool = False  # Whether generation applies Kalman smoothing by default.

    def tracks(self) -> dict[str, Track]:
        """Return the acoustic feature tracks that the generator reads, by batch key."""
        raise NotImplementedError

    def timing(self) -> Timing:
        raise NotImplementedError

    def text_encoder(self) -> TextEncoder | None:
        return None

    def get_feature_config(self) -> FeatureConfig:
        return FeatureConfig(
            **self.pose.model_dump(exclude={"mirror"}),
            tracks=self.tracks(),
            text=self.text_encoder(),
        )
