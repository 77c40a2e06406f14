"""The autoencoder whose latents the Fréchet gesture distance (FGD) compares.

Its inputs are upper-body joint positions and velocities at a fixed frame rate, so the score does
not depend on a generator's frame rate, joint set or pose representation.
"""

import hashlib

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.models.config import GeneratorConfig, PoseConfig, Timing, TrainingConfig
from gestures.models.generator import DatasetMetadata, Generator, Stage, Tensors
from gestures.models.layers import unfold_windows
from gestures.models.serialization import encode_tensors
from gestures.motion.clip import Motion
from gestures.speech.acoustics import Track

EXTRACTOR_NAME = "fgd-extractor"

_POSITION_SCALE, _VELOCITY_SCALE = 0.1, 0.5  # In m and m/s.
_WINDOW_STRIDE = 2  # Frames between scored windows.


class ExtractorConfig(GeneratorConfig):
    pose: PoseConfig = PoseConfig(fps=15)
    training: TrainingConfig = TrainingConfig(steps=2000, batch_size=64, learning_rate=2e-3)
    frames: PositiveInt = 32
    width: PositiveInt = 64
    latent: PositiveInt = 32

    def tracks(self) -> dict[str, Track]:
        return {}

    def timing(self) -> Timing:
        return Timing(chunk=self.frames + 1, history=0, before=0, after=0)


class Extractor(Generator[ExtractorConfig]):
    """The FGD feature extractor. It subclasses `Generator` only to reuse training and storage."""

    presets = {"base": ExtractorConfig()}

    def __init__(self, config: ExtractorConfig, dataset_metadata: DatasetMetadata):
        super().__init__(config, dataset_metadata)
        channels, width, bottleneck_frames = (
            2 * self.poses.channels,
            config.width,
            config.frames // 4,
        )
        self.encoder = nn.Sequential(
            *(nn.Conv1d(channels, width, 1), nn.GELU()),
            *(nn.Conv1d(width, width, 4, 2, 1), nn.GELU()),
            *(nn.Conv1d(width, width, 4, 2, 1), nn.GELU()),
            *(nn.Flatten(), nn.Linear(width * bottleneck_frames, config.latent)),
        )
        self.decoder = nn.Sequential(
            nn.Linear(config.latent, width * bottleneck_frames),
            *(nn.Unflatten(1, (width, bottleneck_frames)), nn.GELU()),
            *(nn.ConvTranspose1d(width, width, 4, 2, 1), nn.GELU()),
            *(nn.ConvTranspose1d(width, width, 4, 2, 1), nn.GELU()),
            nn.Conv1d(width, channels, 1),
        )

    @property
    def window_seconds(self) -> float:
        return self.config.frames / self.features.fps

    @property
    def sha256(self) -> str:
        """The SHA-256 of the weights file."""
        return hashlib.sha256(encode_tensors(self.state_dict())).hexdigest()

    def stages(self) -> list[Stage]:
        return [Stage("extractor", ("encoder", "decoder"), self.compute_losses)]

    def _compute_inputs(self, poses: Tensor) -> Tensor:
        """(batch, frames + 1, channels) poses -> (batch, frames, 2 × channels) encoder inputs."""
        space, mean_pose = self.poses, poses.new_zeros(self.poses.channels)
        positions = (space.compute_positions(poses) - space.compute_positions(mean_pose))[
            :, :, space.joints
        ].flatten(2)
        velocities = positions.diff(dim=1) * self.features.fps
        return torch.cat([positions[:, 1:] / _POSITION_SCALE, velocities / _VELOCITY_SCALE], -1)

    def compute_losses(self, batch: Tensors) -> Tensors:
        inputs = self._compute_inputs(batch["poses"]).transpose(1, 2)
        return {"reconstruction": F.mse_loss(self.decoder(self.encoder(inputs)).float(), inputs)}

    @torch.no_grad()
    def embed(self, motion: Motion) -> Tensor:
        """(windows, latent) for `motion` on the dataset's skeleton; empty if it is too short."""
        local_rotations = motion.resample(self.features.fps).rotations
        if len(local_rotations) < self.timing.chunk:
            return torch.zeros(0, self.config.latent)
        poses = self.poses.standardize(self.poses.compute_angles(local_rotations))
        windows = unfold_windows(
            self._compute_inputs(poses[None]), self.config.frames, _WINDOW_STRIDE
        )
        return self.encoder(windows[0].transpose(1, 2))
