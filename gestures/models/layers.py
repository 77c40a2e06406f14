"""Layers and tensor functions that the generators share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class DilatedEncoder(nn.Module):
    """Residual convolutions with kernel size 3, whose dilation doubles until it covers the context.

    There is no padding. Output frame t depends on input frames t to t + `past_frames` +
    `future_frames`, so its value does not depend on the length of the sequence.
    """

    def __init__(
        self, in_channels: int, channels: Sequence[int], past_frames: int, future_frames: int
    ):
        super().__init__()
        self.convolutions, self.shortcuts = nn.ModuleList(), nn.ModuleList()
        self.lookaheads: list[int] = []
        radius, self.skipped_frames = divmod(past_frames + future_frames, 2)
        for index, out_channels in enumerate(channels):
            dilation = radius if index == len(channels) - 1 else min(2**index, radius)
            lookahead = min(
                future_frames, max(dilation, future_frames - 2 * (radius - dilation)), 2 * dilation
            )
            radius, future_frames = radius - dilation, future_frames - lookahead
            self.lookaheads.append(lookahead)
            self.convolutions.append(
                nn.Conv1d(in_channels, out_channels, 3 if dilation else 1, dilation=dilation or 1)
            )
            self.shortcuts.append(
                nn.Identity()
                if in_channels == out_channels
                else nn.Conv1d(in_channels, out_channels, 1)
            )
            in_channels = out_channels
        self.norm = nn.LayerNorm(in_channels)

    def forward(self, sequence: Tensor) -> Tensor:
        """(batch, past + frames + future, in_channels) -> (batch, frames, channels[-1])."""
        hidden = sequence[:, self.skipped_frames :].transpose(1, 2)
        for convolution, shortcut, lookahead in zip(
            self.convolutions, self.shortcuts, self.lookaheads, strict=True
        ):
            activations = F.gelu(convolution(hidden))
            end = hidden.shape[2] - lookahead
            hidden = activations + shortcut(hidden[:, :, end - activations.shape[2] : end])
        return self.norm(hidden.transpose(1, 2))


def unfold_windows(sequence: Tensor, length: int, stride: int) -> Tensor:
    """(batch, frames, channels) -> (batch, windows, length, channels)."""
    return sequence.unfold(1, length, stride).transpose(2, 3)


overlapping = unfold_windows  # Plug-ins import it by this name.


def select_chunk(encoded: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    """(batch, chunks, ...) -> (batch, ...), for each of `encode`'s results."""
    return {name: values[:, index] for name, values in encoded.items()}


def encode_positions(positions: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): the transformer's sinusoidal positional encoding."""
    frequencies = 10_000 ** -torch.linspace(0, 1, width // 2, device=positions.device)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)


def compute_acceleration_loss(poses: Tensor, target: Tensor) -> Tensor:
    """Compare two (batch, frames, channels) tensors. L1, because L2 barely penalizes jitter."""
    return F.l1_loss(poses.diff(n=2, dim=1), target.diff(n=2, dim=1))


class InertiaFilter(nn.Module):
    """A low-pass filter on the network's output that continues from the previous poses.

    It is a cascade of three first-order filters, whose whole state is the last three frames. It
    therefore removes jitter and treats a chunk boundary like any other frame. The loss is computed
    after the filter, so the network learns to compensate for its delay.
    """

    ORDER = 3
    response: Tensor  # (chunk_frames, ORDER + chunk_frames)

    def __init__(self, time_constant_seconds: float, fps: int, chunk_frames: int):
        super().__init__()
        decay = math.exp(-1 / (time_constant_seconds * fps)) if time_constant_seconds else 0
        rows = list(torch.eye(self.ORDER + chunk_frames, dtype=torch.float64))
        for i in range(self.ORDER, len(rows)):
            feedback = 3 * decay * rows[i - 1] - 3 * decay**2 * rows[i - 2] + decay**3 * rows[i - 3]
            rows[i] = (1 - decay) ** 3 * rows[i] + feedback
        self.register_buffer("response", torch.stack(rows[self.ORDER :]).float(), persistent=False)

    def forward(self, poses: Tensor, history: Tensor, primed: Tensor) -> Tensor:
        """Filter (batch, chunk_frames, channels). Where (batch,) `primed` is 0, start at rest."""
        previous = torch.where(primed[:, None, None] > 0, history[:, -self.ORDER :], poses[:, :1])
        with torch.autocast(poses.device.type, enabled=False):
            return self.response @ torch.cat([previous, poses], 1)
