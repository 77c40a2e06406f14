"""The latent denoiser, its noise schedule, and differentiable DDIM sampling."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gestures.models.generator import SpeakerTable
from gestures.models.layers import encode_positions
from gestures.models.semgest import blocks
from gestures.models.semgest.config import DiffusionConfig, SemGestConfig


class Denoiser(nn.Module):
    """A transformer whose tokens are the noisy latent, the timestep and the conditions."""

    positional_encoding: Tensor  # (tokens, width)

    def __init__(self, config: SemGestConfig, channels: int, speaker_count: int):
        super().__init__()
        width = self.width = config.transformer.width
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.speakers = SpeakerTable(speaker_count, width)
        self.seed = nn.Linear(channels, width)
        self.encoder = blocks.build_encoder(config.transformer, config.layers.denoiser)
        self.output = nn.Linear(width, width)
        encoding = encode_positions(torch.arange(4 + config.seed_frames), width)
        self.register_buffer("positional_encoding", encoding, persistent=False)

    def embed_conditions(self, fused: Tensor, speaker: Tensor, seed_poses: Tensor) -> Tensor:
        """Return the (batch, 2 + seed frames, width) tokens that are constant during sampling."""
        tokens = [fused[:, None], self.speakers(speaker)[:, None], self.seed(seed_poses)]
        return torch.cat(tokens, 1)

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        """(steps,) -> (steps, width). It is separate so that a sampler can embed all at once."""
        return self.time(encode_positions(timesteps, self.width))

    def forward(self, noisy: Tensor, time_embedding: Tensor, conditions: Tensor) -> Tensor:
        """Predict the noise or the clean latent of (batch, width) `noisy`.

        `time_embedding` must be broadcastable to (batch, width).
        """
        time_token = time_embedding.expand_as(noisy)[:, None]
        tokens = torch.cat([noisy[:, None], time_token, conditions], 1)
        return self.output(self.encoder(tokens + self.positional_encoding)[:, 0]).float()


class Diffusion(nn.Module):
    alpha_bar: Tensor  # (steps,) the fraction of the variance that is signal.
    timesteps: Tensor  # (sampling_steps,) in descending order.

    def __init__(self, config: DiffusionConfig):
        super().__init__()
        self.predicts_noise = config.prediction == "noise"
        power = 2 if config.schedule == "scaled_linear" else 1
        endpoints = config.beta_start ** (1 / power), config.beta_end ** (1 / power)
        betas = torch.linspace(*endpoints, config.steps, dtype=torch.float64) ** power
        self.register_buffer("alpha_bar", (1 - betas).cumprod(0).float(), persistent=False)
        # Trailing spacing starts at the last timestep, the closest to pure noise in training.
        spacing = config.steps / config.sampling_steps
        timesteps = [round(config.steps - i * spacing) - 1 for i in range(config.sampling_steps)]
        self.register_buffer("timesteps", torch.tensor(timesteps), persistent=False)
        alpha_bars = [*self.alpha_bar[timesteps].tolist(), 1]
        self._ddim_weights = [
            self._compute_ddim_weights(*pair) for pair in itertools.pairwise(alpha_bars)
        ]

    def _compute_ddim_weights(self, alpha_bar: float, next_alpha_bar: float) -> tuple[float, float]:
        """Return the weights of the noisy latent and of the prediction in one DDIM step."""
        if not self.predicts_noise:  # The formula is symmetric in the clean latent and the noise.
            alpha_bar, next_alpha_bar = 1 - alpha_bar, 1 - next_alpha_bar
        weight = math.sqrt(next_alpha_bar / max(alpha_bar, 1e-30))
        return weight, math.sqrt(1 - next_alpha_bar) - weight * math.sqrt(1 - alpha_bar)

    def add_noise(self, latent: Tensor, noise: Tensor, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noisy latent and the denoiser's training target."""
        alpha_bar = self.alpha_bar[timestep, None]
        noisy = alpha_bar.sqrt() * latent + (1 - alpha_bar).sqrt() * noise
        return noisy, noise if self.predicts_noise else latent

    def sample_ddim(self, denoise: Callable[[Tensor, Any], Tensor], latent: Tensor) -> Tensor:
        """Denoise (batch, width) noise deterministically.

        `denoise` gets an index into `timesteps`: an int, or a (1,) tensor during export.
        """
        if torch.compiler.is_exporting():
            return self._sample_in_while_loop(denoise, latent)
        for index, (latent_weight, prediction_weight) in enumerate(self._ddim_weights):
            latent = torch.add(
                latent_weight * latent, denoise(latent, index), alpha=prediction_weight
            )
        return latent

    def _sample_in_while_loop(
        self, denoise: Callable[[Tensor, Tensor], Tensor], noise: Tensor
    ) -> Tensor:
        """The exporter traces this loop's body once, whereas it unrolls a Python loop."""
        weights = torch.tensor(self._ddim_weights)

        def run_step(index: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
            latent_weight, prediction_weight = weights[index[None]].unbind(1)
            prediction = denoise(latent, index[None])
            return index + 1, latent_weight * latent + prediction_weight * prediction

        initial = torch.tensor(0), noise
        return torch.while_loop(lambda index, _: index < len(weights), run_step, initial)[1]
