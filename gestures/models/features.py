"""Converts takes to the arrays that a generator trains on, and accumulates their statistics."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gestures.common import storage
from gestures.corpus.take import Take
from gestures.models.config import FeatureConfig
from gestures.models.generator import Generator, Tensors
from gestures.motion import rotations
from gestures.motion.pose_space import PoseSpace
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.transcripts.timed_words import find_interval_indices


def hash_word(word: str) -> int:
    """Return a 63-bit key for `word` that is the same in every process."""
    return int(storage.compute_fingerprint(word), 16) >> 1


def find_vocabulary_rows(vocabulary: Tensors, keys: Tensor) -> Tensor:
    """Map word hashes to rows of `vocabulary`, whose `keys` are sorted. -1 (no word) stays -1."""
    return torch.searchsorted(vocabulary["keys"], keys.contiguous()).where(keys >= 0, -1)


def label_frames(
    intervals: Sequence[tuple[object, float, float]], values: Sequence[int], frames: range, fps: int
) -> Tensor:
    """Return each frame's value: that of the (label, start, end) interval covering it, or -1."""
    return torch.tensor([*values, -1])[find_interval_indices(intervals, np.array(frames) / fps)]


def extract_take_features(
    take: Take, features: FeatureConfig, space: PoseSpace
) -> tuple[Tensors, Tensors]:
    """Return a take's feature arrays, and its terms of the sums that `set_statistics` needs.

    Each track's array has `margin` rows of silence at both ends, so repeating its edge rows gives
    exactly the features that generation computes outside a recording.
    """
    motion = take.motion.resample(features.fps)
    frames = range(len(motion))
    arrays = {
        "poses": space.compute_angles(motion.rotations),
        "words": label_frames(
            take.words, [hash_word(word.text) for word in take.words], frames, features.fps
        ),
        "emotion": label_frames(
            take.emotions, [int(label.value) for label in take.emotions], frames, features.fps
        ),
    }
    sums = {
        "poses": compute_moments(arrays["poses"]),
        "rotations": rotations.compute_scatter_matrices(motion.rotations),
        "translations": compute_moments(motion.translations),
    }
    for name, track in features.tracks.items():
        margin = math.ceil(track.window * track.rate / SAMPLE_RATE) + 2
        row_count = math.ceil(len(take.audio) * track.rate / SAMPLE_RATE)
        arrays[name] = track.compute_rows(take.audio, range(-margin, row_count + margin))
        arrays[f"{name}/margin"] = torch.tensor(margin)
        sums[name] = compute_moments(arrays[name][margin:-margin])
    return arrays, sums


def compute_moments(values: Tensor) -> Tensor:
    """(rows, ...) -> (3, ...): the count, the sum and the sum of squares."""
    return torch.stack([values.double().pow(power).sum(0) for power in range(3)])


def _compute_mean_and_std(sums: Tensor) -> tuple[Tensor, Tensor]:
    _, mean, mean_square = sums / sums[0].clamp_min(1)
    return mean.float(), (mean_square - mean**2).clamp_min(0).sqrt().float()


def set_statistics(generator: Generator, sums: Tensors) -> None:
    """Fit the normalization to the training split's `sums`, which include `pivot` and `words`."""
    space = generator.poses
    space.pivot.copy_(sums["pivot"])
    space.set_mean_pose(
        rotations.average(sums["rotations"]), _compute_mean_and_std(sums["translations"])[0]
    )
    space.set_statistics(
        *_compute_mean_and_std(sums["poses"]), mirror=generator.config.pose.mirror > 0
    )
    for name in generator.scalers:
        generator.get_scaler(name).set_statistics(*_compute_mean_and_std(sums[name]))
