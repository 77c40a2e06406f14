"""Synchrony: how much better arm motion correlates with the audio than with time-shifted audio.

Official beat alignment rewards any motion with many beats. Subtracting the score for shifted
audio removes that bias: motion that is independent of the audio has an expected score of zero.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from gestures.evaluation.metrics.kinematics import compute_derivative_norm
from gestures.speech.acoustics import SAMPLE_RATE

# How far the motion may lead or lag the audio. Gestures usually precede the speech.
_MAX_LEAD_SECONDS, _MAX_LAG_SECONDS = 0.6, 0.2
_MIN_SHIFT_SECONDS = 2.0
# Standard deviations of the two Gaussian filters whose difference is the band-pass filter.
_SMOOTHING_SECONDS, _TREND_SECONDS = 0.067, 1.5


def compute_synchrony_terms(arm_positions: Tensor, fps: float, audio: np.ndarray) -> Tensor:
    """(frames - 2,) terms whose mean is the synchrony; empty if the clip is too short to shift.

    `arm_positions` is (frames, joints, 3) in meters, and `audio` is at 16 kHz.
    """
    length, min_shift = len(arm_positions) - 2, round(_MIN_SHIFT_SECONDS * fps)
    if length < 2 * min_shift + fps:
        return torch.zeros(0, dtype=torch.float64)
    smoothed = ndimage.gaussian_filter1d(
        arm_positions.double().numpy(), _SMOOTHING_SECONDS / 2 * fps, axis=0
    )
    acceleration = compute_derivative_norm(torch.from_numpy(smoothed), fps, 2).mean(1)
    # The square root prevents a few large strokes from dominating the take's score.
    motion_signal = _filter_and_normalize(acceleration.sqrt().numpy(), fps)
    frame_edges = np.rint((np.arange(length + 1) + 0.5) * SAMPLE_RATE / fps).astype(int)
    cumulative_energy = np.concatenate([[0], np.cumsum(np.square(audio, dtype=np.float64))])
    frame_energy = np.diff(cumulative_energy[frame_edges.clip(max=len(audio))])
    audio_signal = _filter_and_normalize(np.sqrt(frame_energy), fps)

    correlation = (
        np.fft.irfft(np.fft.rfft(motion_signal) * np.fft.rfft(audio_signal).conj(), length) / length
    )
    lags = np.arange(-round(_MAX_LEAD_SECONDS * fps), round(_MAX_LAG_SECONDS * fps) + 1)
    shifts = np.arange(min_shift, length - min_shift)
    baseline = correlation[(shifts[:, None] + lags) % length].max(1).mean()
    best_lag = lags[correlation[lags].argmax()]
    return torch.from_numpy(motion_signal * np.roll(audio_signal, best_lag) - baseline)


def _filter_and_normalize(signal: np.ndarray, fps: float) -> np.ndarray:
    """Band-pass `signal`, and scale it to zero mean and unit variance; zeros if it is constant."""
    band = ndimage.gaussian_filter1d(signal, _SMOOTHING_SECONDS * fps) - ndimage.gaussian_filter1d(
        signal, _TREND_SECONDS * fps
    )
    return (band - band.mean()) / band.std() if band.std() > 1e-5 else np.zeros_like(band)
