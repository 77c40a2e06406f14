"""Kalman smoothing of motion, with a constant-velocity model of every channel."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from gestures.common import cache
from gestures.motion import rotations
from gestures.motion.clip import Motion

if TYPE_CHECKING:
    from pykalman import KalmanFilter

CUTOFF_HZ = 5.0  # Gestures have little energy above this frequency; jitter is mostly above it.
_CONVERGENCE_FRAMES = 128


def build_kalman_filter(fps: float) -> KalmanFilter:
    """Build a Kalman filter whose state is a channel's value and its change per frame."""
    from pykalman import KalmanFilter  # Slow to import, so the gains are cached on disk.

    # The smoother's gain is 1/2 at the frequency ω (radians per frame) where ω⁴ = `noise_ratio`.
    noise_ratio = (2 * np.pi * CUTOFF_HZ / fps) ** 4
    return KalmanFilter(
        transition_matrices=np.array([[1.0, 1.0], [0.0, 1.0]]),
        transition_covariance=noise_ratio * np.array([[1 / 3, 1 / 2], [1 / 2, 1.0]]),
        observation_matrices=np.array([[1.0, 0.0]]),
        observation_covariance=np.eye(1),
        initial_state_mean=np.zeros(2),
        initial_state_covariance=np.eye(2),
    )


@lru_cache(maxsize=8)
def _load_gains(fps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transition matrix, and the filter and smoother gains per frame until convergence.

    Gains do not depend on the data, so one `pykalman` run serves every channel of every clip.
    """

    def compute_gains() -> dict[str, np.ndarray]:
        model = build_kalman_filter(fps)
        transition = model.transition_matrices
        _, covariances = model.filter(np.zeros(_CONVERGENCE_FRAMES))
        predicted = transition @ covariances @ transition.T + model.transition_covariance
        return {
            "transition": transition,
            "filter": covariances[:, :, :1],
            "smoother": covariances @ transition.T @ np.linalg.inv(predicted),
        }

    key = [float(fps), cache.compute_checksum([Path(__file__)])]
    gains = cache.get_or_compute_arrays("kalman", key, ["pykalman"], compute_gains)
    return gains["transition"], gains["filter"], gains["smoother"]


def smooth_channels(values: np.ndarray, fps: float) -> np.ndarray:
    """Smooth (frames, channels) `values`; equals `KalmanFilter.smooth` from the first value."""
    transition, filter_gains, smoother_gains = _load_gains(fps)
    gain_indices = np.minimum(np.arange(len(values)), _CONVERGENCE_FRAMES - 1)
    states = np.empty((len(values), 2, values.shape[1]), values.dtype)
    state = np.stack([values[0], np.zeros_like(values[0])])
    for frame, observed in enumerate(values):
        states[frame] = state + filter_gains[gain_indices[frame]] * (observed - state[0])
        state = transition @ states[frame]
    for frame in range(len(values) - 2, -1, -1):
        states[frame] += smoother_gains[gain_indices[frame]] @ (
            states[frame + 1] - transition @ states[frame]
        )
    return states[:, 0]


def smooth_motion(motion: Motion) -> Motion:
    channels = torch.cat(
        [rotations.unroll_quaternions(motion.rotations).flatten(1), motion.translations.flatten(1)],
        1,
    )
    smoothed = torch.from_numpy(smooth_channels(channels.numpy(), motion.fps))
    local_rotations, translations = smoothed.tensor_split([motion.rotations[0].numel()], dim=1)
    return replace(
        motion,
        rotations=torch.nn.functional.normalize(
            local_rotations.reshape_as(motion.rotations), dim=-1
        ),
        translations=translations.reshape_as(motion.translations).clone(),
    )
