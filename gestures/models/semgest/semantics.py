"""The gesture space, the projection of words onto it, and their fusion with speech."""

import torch
from torch import Tensor, nn

from gestures.models.semgest import blocks
from gestures.models.semgest.config import SemGestConfig


class GestureSpace(nn.Module):
    """An autoencoder with one latent for each frame, so that words can be aligned by time."""

    def __init__(self, config: SemGestConfig, channels: int):
        super().__init__()
        width, layer_count = config.transformer.width, config.layers.gesture_space
        self.input = nn.Linear(channels, width)
        self.encoder = blocks.build_encoder(config.transformer, layer_count)
        self.decoder = nn.Sequential(
            blocks.build_encoder(config.transformer, layer_count), nn.Linear(width, channels)
        )

    def encode(self, poses: Tensor) -> Tensor:
        """(batch, frames, channels) -> (batch, frames, width)."""
        return self.encoder(blocks.add_positional_encoding(self.input(poses)))

    def forward(self, poses: Tensor) -> Tensor:
        return self.decoder(self.encode(poses))


class SemanticProjection(nn.Module):
    def __init__(self, config: SemGestConfig, word_width: int):
        super().__init__()
        width = config.transformer.width
        self.input = nn.Linear(word_width, width)
        self.encoder = blocks.build_encoder(config.transformer, config.layers.projection)
        self.output = nn.Linear(width, width)

    def forward(self, words: Tensor) -> Tensor:
        """(batch, frames, word width) -> (batch, frames, width), in the gesture space."""
        return self.output(self.encoder(blocks.add_positional_encoding(self.input(words))))


class Fusion(nn.Module):
    """Speech and semantics attend to each other, and a class token pools both results."""

    def __init__(self, config: SemGestConfig):
        super().__init__()
        self.uses_cross_attention = config.ablation.fusion == "attention"
        if self.uses_cross_attention:
            self.speech_to_semantics = blocks.CrossAttention(config.transformer)
            self.semantics_to_speech = blocks.CrossAttention(config.transformer)
        self.summary = blocks.ClassTokenPooling(config.transformer, config.layers.fusion)

    def forward(self, branches: list[Tensor]) -> Tensor:
        """Speech (batch, 1, width) and semantics (batch, frames, width) -> (batch, width).

        An ablation may pass only one of them.
        """
        if self.uses_cross_attention:
            speech, semantics = branches
            branches = [
                self.speech_to_semantics(speech, semantics),
                self.semantics_to_speech(semantics, speech),
            ]
        return self.summary(blocks.add_positional_encoding(torch.cat(branches, 1)))
