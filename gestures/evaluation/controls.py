"""Control motions that ignore the speech. A useful metric separates them from real motion."""

import math
from dataclasses import replace

import torch

from gestures.motion import rotations
from gestures.motion.clip import Motion

REAL, FROZEN, JITTER, MISMATCHED = CONTROLS = (
    "Real motion",
    "Frozen pose",
    "Jitter",
    "Mismatched audio",
)
JITTER_DEGREES = 1.0


def make_static_control(motion: Motion) -> Motion:
    """Repeat the mean pose of `motion` for its whole duration."""
    return replace(
        motion,
        rotations=rotations.average(rotations.compute_scatter_matrices(motion.rotations)).expand_as(
            motion.rotations
        ),
        translations=motion.translations.mean(0).expand_as(motion.translations),
    )


def add_jitter(
    motion: Motion, joints: list[int], seed: int, std_degrees: float = JITTER_DEGREES
) -> Motion:
    """Rotate `joints` by Gaussian noise of `std_degrees`, independent per frame and axis."""
    rng = torch.Generator().manual_seed(seed)
    noise = math.radians(std_degrees) * torch.randn(len(motion), len(joints), 3, generator=rng)
    noisy = motion.rotations.clone()
    noisy[:, joints] = rotations.multiply(noisy[:, joints], rotations.from_expmap(noise))
    return replace(motion, rotations=noisy)


def merge_joints(motion: Motion, joints: list[int], base: Motion) -> Motion:
    """Combine `joints` of `motion` with the other joints of `base`, at `motion.fps`."""
    base = base.resample(motion.fps, len(motion))
    merged = base.rotations.clone()
    merged[:, joints] = motion.rotations[:, joints]
    return replace(base, rotations=merged)
