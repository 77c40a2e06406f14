"""The formulas that the BEAT and BEAT2 protocols have in common."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.signal import argrelmin
from torch import Tensor

from gestures.corpus.take import Label
from gestures.evaluation.metrics.aggregation import make_mean_terms

_BEAT_SIGMA_SECONDS = 0.3
_MEAN_SEMANTIC_SCORE = 0.165


def compute_semantic_scores(labels: Sequence[Label], length: int, fps: int) -> Tensor:
    """(length,) values of the first label whose closed interval contains each frame.

    The result is empty if `labels` is empty.
    """
    times = torch.arange(length if labels else 0, dtype=torch.float64) / fps
    scores = torch.zeros_like(times)
    for label in reversed(labels):
        scores[(label.start <= times) & (times <= label.end)] = label.value
    return scores


def compute_srgr_terms(is_close: Tensor, semantic_scores: Tensor) -> Tensor:
    """Return the terms of semantic relevance gesture recall (SRGR) for a (frames, joints) mask."""
    recall = is_close[: len(semantic_scores)].double().mean(1)
    return make_mean_terms(recall * semantic_scores / _MEAN_SEMANTIC_SCORE)


def find_speed_minima(speed: Tensor, order: int) -> np.ndarray:
    """Return the frames whose `speed` is strictly below that of `order` frames on each side."""
    return argrelmin(speed.numpy(), order=order)[0]


def compute_beat_alignment(audio_beats: np.ndarray, motion_beats: np.ndarray) -> Tensor:
    """(audio beats,): a Gaussian of the time to the nearest motion beat, ignoring extra ones."""
    padded = np.concatenate([[-np.inf], motion_beats, [np.inf]])
    next_index = np.searchsorted(padded, audio_beats)
    gaps = np.minimum(padded[next_index] - audio_beats, audio_beats - padded[next_index - 1])
    return torch.from_numpy(np.exp(-(gaps**2) / (2 * _BEAT_SIGMA_SECONDS**2)))
