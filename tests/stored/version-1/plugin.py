"""A generator that `gestures` has never heard of: one linear map from loudness to poses."""

import torch
from torch import nn

from gestures.models.config import GeneratorConfig, Timing, TrainingConfig
from gestures.models.generator import Generator, Stage
from gestures.models.layers import overlapping
from gestures.speech.acoustics import Track


class ThirdConfig(GeneratorConfig):
    training: TrainingConfig = TrainingConfig(steps=24, batch_size=8, learning_rate=0.02)
    shake: float = 0  # Noise in its output, which lets a test choose the winner of a sweep.

    def tracks(self):
        return {"sound": Track(kind="filterbank", rate=self.pose.fps, channels=4)}

    def timing(self):
        return Timing(chunk=10, history=1, before=0, after=0)


class Third(Generator):
    presets = {"base": ThirdConfig()}
    noise_width = 1

    def __init__(self, config, cast):
        super().__init__(config, cast)
        self.posture = nn.Embedding(
            len(cast.speakers),
            self.poses.channels,
            _weight=torch.zeros(len(cast.speakers), self.poses.channels),
        )
        self.mapping = nn.Linear(4, self.poses.channels)

    def stages(self):
        def posture_loss(batch):
            return {
                "error": (self.posture(batch["speaker"])[:, None] - batch["poses"]).square().mean()
            }

        def mapping_loss(batch):
            return {
                "error": (self.encode(batch, 1)["poses"][:, 0] - batch["poses"][:, 1:])
                .square()
                .mean()
            }

        return [
            Stage("posture", ("posture",), posture_loss, share=0.2, ignores=("shake",)),
            Stage("mapping", ("mapping",), mapping_loss, needs=("posture",)),
        ]

    def encode(self, speech, chunks):
        poses = 0.1 * self.mapping(speech["sound"]) + self.posture(speech["speaker"])[:, None]
        return {"poses": overlapping(poses, 10, 10)}

    def step(self, encoded, state, noise):
        poses = encoded["poses"] + self.config.shake * noise[:, None]
        return poses, self.advance(state, poses)
