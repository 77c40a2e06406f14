"""The gesture prior, an autoencoder with one latent per chunk, and the refinement of its output."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.models.generator import SpeakerTable
from gestures.models.layers import DilatedEncoder, unfold_windows
from gestures.models.semgest import blocks
from gestures.models.semgest.config import SemGestConfig


class PriorEncoder(nn.Module):
    def __init__(self, config: SemGestConfig, channels: int):
        super().__init__()
        self.input = nn.Linear(channels, config.transformer.width)
        self.summary = blocks.ClassTokenPooling(config.transformer, config.layers.encoder)

    def forward(self, poses: Tensor) -> Tensor:
        """(batch, frames, channels) -> (batch, width)."""
        return self.summary(blocks.add_positional_encoding(self.input(poses)))


class PriorDecoder(nn.Module):
    def __init__(self, config: SemGestConfig, channels: int):
        super().__init__()
        width = config.transformer.width
        self.frame_count, self.uses_audio = config.chunk_frames, config.ablation.uses_audio
        self.seed = nn.Linear(channels, width)
        if self.uses_audio:
            self.onset = nn.Linear(1, width)
            self.onset_attention = blocks.CrossAttention(config.transformer)
        self.layers = nn.ModuleList(
            blocks.build_layer(nn.TransformerDecoderLayer, config.transformer)
            for _ in range(config.layers.decoder)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels))

    def forward(
        self, latent: Tensor, seed_poses: Tensor, onset: Tensor, conditioning: Tensor | None
    ) -> Tensor:
        """(batch, width) -> (batch, frames, channels), seed frames included.

        `seed_poses` is (batch, seed frames, channels), `onset` is (batch, frames, 1), and the
        optional `conditioning` is (batch, frames, width).
        """
        seed_tokens = self.seed(seed_poses)
        hidden = blocks.add_positional_encoding(
            F.pad(seed_tokens, (0, 0, 0, self.frame_count - seed_tokens.shape[1]))
        )
        if conditioning is not None:
            hidden = hidden + conditioning
        if self.uses_audio:
            hidden = self.onset_attention(hidden, blocks.add_positional_encoding(self.onset(onset)))
        memory = torch.stack([latent, seed_tokens[:, -1].to(latent.dtype)], 1)
        for layer in self.layers:
            hidden = layer(hidden, memory)
        return self.output(hidden).float()


class FrameConditioner(nn.Module):
    """Encodes the words, the audio and the speaker for each frame."""

    def __init__(self, config: SemGestConfig, word_width: int, speaker_count: int):
        super().__init__()
        frames, width = config.frames, config.transformer.width
        self.window_length, self.stride = config.chunk_frames, config.timing().chunk
        input_sizes = {"voice": frames.bands, "onset": 1} if config.ablation.uses_audio else {}
        input_sizes |= {"words": word_width} if config.ablation.uses_text else {}
        self.inputs = nn.ModuleDict(
            {
                name: nn.Linear(size, frames.channels[0], bias=False)
                for name, size in input_sizes.items()
            }
        )
        context = frames.context_frames
        self.encoder = DilatedEncoder(frames.channels[0], frames.channels, context, context)
        self.output = nn.Linear(frames.channels[-1], width)
        self.semantics = nn.Linear(width, width, bias=False) if config.ablation.uses_text else None
        self.speakers = SpeakerTable(speaker_count, width)
        nn.init.normal_(self.speakers.weight, std=0.3)

    def forward(self, speech: dict[str, Tensor], semantics: Tensor | None) -> Tensor:
        """`semantics` and the result are (batch, chunks, frames, width)."""
        embedded = torch.stack([layer(speech[name]) for name, layer in self.inputs.items()]).sum(0)
        hidden = self.output(self.encoder(embedded))
        hidden = hidden + self.speakers(speech["speaker"])[:, None].to(hidden.dtype)
        windows = unfold_windows(hidden, self.window_length, self.stride)
        return windows + self.semantics(semantics) if self.semantics else windows


class SpatialTemporalAttention(nn.Module):
    """A temporal and a spatial self-attention layer in parallel, both added to the poses."""

    def __init__(self, config: SemGestConfig, channels: int):
        super().__init__()
        width, trajectory_size = config.transformer.width, 3 * config.chunk_frames
        self.frames_in, self.joints_in = (
            nn.Linear(channels, width),
            nn.Linear(trajectory_size, width),
        )
        self.temporal, self.spatial = (
            blocks.build_encoder(config.transformer, 1) for _ in range(2)
        )
        self.frames_out, self.joints_out = (
            nn.Linear(width, channels),
            nn.Linear(width, trajectory_size),
        )
        for layer in (self.frames_out, self.joints_out):  # Initialize it close to the identity.
            nn.init.normal_(layer.weight, std=1e-3)
            nn.init.zeros_(layer.bias)

    def forward(self, poses: Tensor) -> Tensor:
        """(batch, frames, channels) -> the same."""
        temporal_residual = self.frames_out(
            self.temporal(blocks.add_positional_encoding(self.frames_in(poses)))
        )
        joint_tokens = self.joints_in(_swap_frames_and_joints(poses))
        spatial_residual = self.joints_out(
            self.spatial(blocks.add_positional_encoding(joint_tokens))
        )
        return poses + temporal_residual + _swap_frames_and_joints(spatial_residual)


def _swap_frames_and_joints(values: Tensor) -> Tensor:
    """(batch, a, 3 × b) -> (batch, b, 3 × a)."""
    return values.unflatten(2, (-1, 3)).transpose(1, 2).flatten(2)
