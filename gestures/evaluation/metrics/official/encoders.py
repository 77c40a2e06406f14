"""The two official FGD encoders, implemented as functions of their checkpoint tensors.

They contain no `nn.Module`, so they cannot be left in training mode, and a window's features do
not depend on the other windows in its batch.
"""

import hashlib
import io
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.evaluation.metrics.official import beat, beat2
from gestures.models.generator import Tensors
from gestures.models.serialization import decode_tensors
from gestures.motion import rotations
from gestures.motion.clip import Motion

_MIN_STD_DEGREES = 1e-3  # A channel that varies less than this contains only rounding error.


@dataclass(frozen=True, eq=False)
class BeatEncoder:
    """`ae_300.bin`. The file has no normalization statistics: call `replace_statistics`."""

    key_prefix: ClassVar[str] = "pose_encoder."
    example_shape: ClassVar[tuple[int, ...]] = (1, 141, beat.WINDOW_FRAMES)
    window_seconds: ClassVar[float] = beat.WINDOW_FRAMES / beat.FPS

    weights: Tensors
    sha256: str
    mean: Tensor = field(default_factory=lambda: torch.zeros(141))
    std: Tensor = field(default_factory=lambda: torch.ones(141))

    def replace_statistics(self, angle_moments: Tensor) -> Self:
        """`angle_moments` is (3, 141): the training angles' count, sum and sum of squares."""
        _, mean, mean_square = angle_moments / angle_moments[0]
        std = (mean_square - mean**2).clamp_min(_MIN_STD_DEGREES**2).sqrt()
        return replace(self, mean=mean.float(), std=std.float())

    def embed(self, sampled: Motion) -> Tensor:
        windows = beat.unfold_angle_windows(beat.compute_official_angles(sampled)).float()
        return self.forward((windows - self.mean[:, None]) / self.std[:, None])

    def forward(self, hidden: Tensor) -> Tensor:
        """(windows, 141, 34) -> (windows, 300)."""

        def get_parameters(name: str) -> tuple[Tensor, Tensor]:
            return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

        def apply_batch_norm(hidden: Tensor, name: str) -> Tensor:
            mean, variance = (self.weights[f"{name}.running_{key}"] for key in ("mean", "var"))
            return F.batch_norm(hidden, mean, variance, *get_parameters(name))

        for block, stride in enumerate((1, 1, 2)):
            hidden = F.conv1d(hidden, *get_parameters(f"net.{block}.0"), stride)
            hidden = F.leaky_relu(apply_batch_norm(hidden, f"net.{block}.1"), 0.2)
        hidden = F.conv1d(hidden, *get_parameters("net.3")).flatten(1)
        for index in (0, 3):  # The official `LeakyReLU(True)` after each layer is the identity.
            hidden = apply_batch_norm(
                F.linear(hidden, *get_parameters(f"out_net.{index}")), f"out_net.{index + 1}"
            )
        return F.linear(F.linear(hidden, *get_parameters("out_net.6")), *get_parameters("fc_mu"))


@dataclass(frozen=True, eq=False)
class Beat2Encoder:
    """`AESKConv_240_100.bin`. Its saved masks encode the skeleton, so it needs no body model."""

    key_prefix: ClassVar[str] = "encoder.layers."
    example_shape: ClassVar[tuple[int, ...]] = (1, 330, 32)
    window_seconds: ClassVar[float] = 16 / beat2.FPS

    weights: Tensors
    sha256: str

    def embed(self, sampled: Motion) -> Tensor:
        """Encode the take, truncated to a multiple of 32 frames, in one pass: norms span time."""
        local_rotations = sampled.rotations[: len(sampled) // 32 * 32]
        if not len(local_rotations):
            return torch.zeros(0, len(self.weights["3.0.shortcut.bias"]))
        return self.forward(rotations.to_matrix(local_rotations)[:, :, :2].flatten(1).T[None])

    def forward(self, hidden: Tensor) -> Tensor:
        """(1, 330, frames) -> (frames / 16, 240)."""

        def get_masked_parameters(name: str) -> tuple[Tensor, Tensor]:
            weight, mask, bias = (self.weights[f"{name}.{k}"] for k in ("weight", "mask", "bias"))
            return weight * mask, bias

        for block in (f"{index}.0" for index in range(4)):
            scale, shift = (self.weights[f"{block}.residual.1.{k}"] for k in ("weight", "bias"))
            residual = F.conv1d(
                hidden, *get_masked_parameters(f"{block}.residual.0"), stride=2, padding=1
            )
            shortcut = F.conv1d(hidden, *get_masked_parameters(f"{block}.shortcut"), stride=2)
            hidden = F.group_norm(residual, 10, scale, shift) + shortcut
            pooling = self.weights.get(f"{block}.common.0.weight")
            hidden = (hidden if pooling is None else pooling @ hidden).tanh()
        return hidden[0].T


type OfficialEncoder = BeatEncoder | Beat2Encoder


def read_encoder(location: storage.Location) -> OfficialEncoder:
    """Load either official checkpoint. Its tensor names determine which encoder it is."""
    data = storage.read_bytes(location)
    with add_error_context(location):
        state = (
            decode_tensors(data)
            if str(location).endswith(".safetensors")
            else _load_torch_state(data)
        )
        state = {name.removeprefix("module."): value.float() for name, value in state.items()}
        for encoder_class in (BeatEncoder, Beat2Encoder):
            prefix = encoder_class.key_prefix
            if weights := {k.removeprefix(prefix): state[k] for k in state if k.startswith(prefix)}:
                encoder = encoder_class(weights, hashlib.sha256(data).hexdigest())
                _validate_encoder(encoder)
                return encoder
        raise InputError("the file is neither BEAT's ae_300.bin nor BEAT2's AESKConv_240_100.bin")


def _load_torch_state(data: bytes) -> Tensors:
    try:
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:  # `torch.load` raises many exception types for a corrupt file.
        raise InputError("expected a PyTorch checkpoint that contains only tensors") from None
    state = checkpoint.get("model_state", checkpoint) if isinstance(checkpoint, dict) else None
    entries = state.items() if isinstance(state, dict) else ()
    return {str(name): value for name, value in entries if isinstance(value, Tensor)}


def _validate_encoder(encoder: OfficialEncoder) -> None:
    try:
        features = encoder.forward(torch.ones(encoder.example_shape))
    except KeyError as error:
        raise InputError(
            f"the checkpoint has no tensor named {encoder.key_prefix}{error.args[0]}"
        ) from None
    except RuntimeError, ValueError:
        raise InputError("the tensor shapes differ from the official encoder's") from None
    if not features.isfinite().all():
        raise InputError("the checkpoint contains a non-finite value")
