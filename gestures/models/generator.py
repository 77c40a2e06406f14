"""The contract between a generator and the code that trains, runs and evaluates it."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gestures.common.errors import InputError
from gestures.common.settings import Settings
from gestures.models.config import GeneratorConfig
from gestures.models.windows import Window
from gestures.motion.joint_sets import select_joints
from gestures.motion.pose_space import PoseSpace
from gestures.motion.skeleton import Skeleton
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.speech.transcripts.timed_words import Word

Tensors = dict[str, Tensor]

# True while `load_generator` constructs a generator, whose initial weights will be overwritten.
IS_LOADING_WEIGHTS = ContextVar("is_loading_weights", default=False)


class DatasetMetadata(Settings):
    """The properties of the training data that determine a generator's tensor shapes."""

    skeleton: Skeleton
    speakers: tuple[str, ...]
    word_width: int  # The word embedding size, or 0 without a text encoder.


@dataclass(frozen=True)
class Stage:
    """One phase of training. Modules that are not in `trains` are frozen.

    `loss` receives a batch of standardized tensors, each with a leading batch dimension: `poses`,
    `words` and each track, laid out by `Window`; `first`, the index of the first generated frame;
    `speaker`; and `emotion` (-1 if unlabeled). It returns scalar terms, each a mean over the batch.
    """

    name: str
    trains: tuple[str, ...]  # Names of the generator's submodules.
    loss: Callable[[Tensors], Tensors]
    chunks: int = 1  # The length of a training sequence, in chunks.
    weights: Mapping[str, float] = field(default_factory=dict)  # By loss term. The default is 1.
    share: float = 1  # Its relative weight when `training.minutes` is divided among the stages.
    needs: tuple[str, ...] = ()  # Earlier stages whose modules it uses.
    reads: tuple[str, ...] | None = None  # Which of `poses`, `words` and the tracks. None is all.
    ignores: tuple[str, ...] = ()  # Config keys, or key prefixes, that cannot affect its result.


class Scaler(nn.Module):
    """Standardizes each channel with the training split's statistics."""

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))

    def set_statistics(self, mean: Tensor, std: Tensor) -> None:
        self.mean.copy_(mean)
        # Without a lower bound, a band that was silent in training would dominate at inference.
        self.scale.copy_(std.clamp_min(max(0.25 * float(std.median()), 1e-3)))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale


class SpeakerTable(nn.Embedding):
    """An embedding with one row per speaker. Fine-tuning adds rows to modules of this class."""


class Generator[Config: GeneratorConfig](nn.Module):
    """Generates poses from speech one chunk at a time. The caller owns all state."""

    presets: ClassVar[Mapping[str, Any]]  # Configs by name. `base` is the default.
    noise_width = 0  # The size of the Gaussian noise vector that `step` receives.
    # Whether `step` and the losses can be captured as CUDA graphs. They must always launch the same
    # kernels and never synchronize with the host: no branch on a tensor's value, no list as an
    # index, and no counter or random number in Python.
    replayable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Not inherited, because a subclass may override methods with code that breaks the rule.
        cls.replayable = vars(cls).get("replayable", False)

    def __init__(self, config: Config, dataset_metadata: DatasetMetadata):
        super().__init__()
        self.config, self.dataset_metadata = config, dataset_metadata
        self.features, self.timing = config.get_feature_config(), config.timing()
        joints = select_joints(dataset_metadata.skeleton, config.pose.joints)
        if not joints:
            raise InputError(f"pose.joints: {config.pose.joints} has no joints on this skeleton")
        self.poses = PoseSpace(dataset_metadata.skeleton, joints, config.pose.representation)
        widths = {name: track.channels for name, track in self.features.tracks.items()}
        widths |= {"words": dataset_metadata.word_width} if self.features.text else {}
        self.scalers = nn.ModuleDict({name: Scaler(width) for name, width in widths.items()})

    @property
    def device(self) -> torch.device:
        return self.poses.mean.device

    def stages(self) -> list[Stage]:
        """Return the training stages in the order in which they run."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        """Optional: load pretrained weights before training starts."""

    def encode(self, speech: Tensors, chunks: int) -> Tensors:
        """Compute everything that does not depend on earlier output, for `chunks` chunks at once.

        `speech` is a batch as `Stage` describes it, without `poses` or `emotion`. Each result is
        (batch, chunks, ...). A chunk's values must be the same however many chunks are encoded.
        """
        raise NotImplementedError

    def start(self, speaker: Tensor) -> Tensors:
        """Return the state before the first chunk, for (batch,) speaker indices.

        `history` is (batch, history frames, channels), and `primed` is 1 once it holds real poses.
        """
        batch_size = speaker.shape[0]
        history = torch.zeros(
            batch_size, self.timing.history, self.poses.channels, device=speaker.device
        )
        return {"speaker": speaker, "history": history, "primed": history.new_zeros(batch_size)}

    def step(self, encoded: Tensors, state: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Decode one encoded chunk. Return (batch, frames, channels) poses and the next state."""
        raise NotImplementedError

    def advance(self, state: Tensors, poses: Tensor) -> Tensors:
        """Return `state` with `poses` appended to its history."""
        history = torch.cat([state["history"], poses], 1)[:, -self.timing.history :]
        return state | {"history": history, "primed": torch.ones_like(state["primed"])}

    def collect_diagnostics(
        self, poses: Tensor, words: Sequence[Word], text_encoder: TextEncoder | None
    ) -> Tensors:
        """Optional: return internal activations on one real take, for the evaluation report.

        `poses` is the take's standardized (frames, channels) motion. Each result is concatenated
        with those of other takes along its first dimension.
        """
        return {}

    def get_scaler(self, name: str) -> Scaler:
        """Return the scaler of a track, or of `words`."""
        scaler = self.scalers[name]
        assert isinstance(scaler, Scaler)
        return scaler

    def get_window(self, chunks: int) -> Window:
        timing = self.timing
        return Window(
            self.features.fps, chunks * timing.chunk, timing.history, timing.before, timing.after
        )

    def standardize(self, batch: Tensors, vocabulary: Tensor | None) -> Tensors:
        """Scale raw features, and replace word indices (-1 for none) with rows of `vocabulary`."""
        batch = dict(batch)
        for name in self.features.tracks.keys() & batch.keys():
            batch[name] = self.scalers[name](batch[name])
        if "poses" in batch:
            batch["poses"] = self.poses.standardize(batch["poses"])
        if vocabulary is not None and "words" in batch:
            indices, inverse = batch["words"].unique(return_inverse=True)
            embeddings = vocabulary.new_zeros(len(indices), self.dataset_metadata.word_width)
            embeddings[indices >= 0] = self.scalers["words"](vocabulary[indices[indices >= 0]])
            batch["words"] = embeddings[inverse]
        return batch
