"""Voice activity detection. The level of speech fluctuates, unlike silence, hum and hiss."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gestures.speech.acoustics import SAMPLE_RATE

_HOP_SAMPLES = 480
_HOP_SECONDS = _HOP_SAMPLES / SAMPLE_RATE
_CONTEXT_HOPS = 33  # One second on each side. Speech always has a level minimum within that.
_THRESHOLD_DB = 6  # Above the local minimum.
_MIN_LEVEL_DBFS = -65
_MIN_ACTIVE_SECONDS = 0.12  # An isolated shorter sound is a click.
_MARGIN_SECONDS = 0.25


def _compute_levels(samples: np.ndarray) -> np.ndarray:
    """Return the (hops,) level in dBFS of each 30 ms of 16 kHz audio."""
    hops = samples[: len(samples) // _HOP_SAMPLES * _HOP_SAMPLES].reshape(-1, _HOP_SAMPLES)
    power = np.einsum("hs,hs->h", hops, hops) / _HOP_SAMPLES - hops.mean(1) ** 2
    return 10 * np.log10(power.clip(1e-10))


def detect_speech_intervals(samples: np.ndarray) -> list[tuple[float, float]]:
    """Return (start, end) intervals in seconds, with a margin for quiet consonants."""
    levels = _compute_levels(samples)
    if not len(levels):
        return []
    context = sliding_window_view(np.pad(levels, _CONTEXT_HOPS, "edge"), 2 * _CONTEXT_HOPS + 1)
    is_active = (levels > _MIN_LEVEL_DBFS) & (levels > context.min(1) + _THRESHOLD_DB)
    edges = np.flatnonzero(np.diff(is_active, prepend=False, append=False)) * _HOP_SECONDS
    segments: list[list[float]] = []  # [start, end, active seconds]
    for start, end in edges.reshape(-1, 2).tolist():
        if not segments or start - segments[-1][1] > 2 * _MARGIN_SECONDS:
            segments.append([start, end, 0])
        segments[-1][1:] = end, segments[-1][2] + end - start
    return [
        (max(start - _MARGIN_SECONDS, 0), min(end + _MARGIN_SECONDS, len(samples) / SAMPLE_RATE))
        for start, end, active_seconds in segments
        if active_seconds >= _MIN_ACTIVE_SECONDS
    ]


def find_split_time(samples: np.ndarray, start: float, end: float) -> float:
    """Return the time with the lowest smoothed level between `start` and `end`, in seconds."""
    levels = _compute_levels(samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)])
    center_hop = int(np.convolve(levels, np.ones(5), "valid").argmin()) + 2.5
    return start + center_hop * _HOP_SAMPLES / SAMPLE_RATE
