"""Comparisons of generated motion."""

import numpy as np

from gestures import Audio
from gestures.inference.model import Model
from gestures.motion.clip import concatenate_clips
from tests.support import get_synthetic_take


def compute_max_distance(actual, expected):
    """Return the largest distance between corresponding joints, in meters."""
    assert len(actual) == len(expected)
    return float((actual.positions() - expected.positions()).norm(dim=-1).max())


def compute_streaming_error(generator, runtime):
    """Return the largest joint distance between streamed and offline generation, in meters."""
    model, samples = Model(generator, None, runtime=runtime), get_synthetic_take().audio
    expected, stream = model.generate(Audio(samples, 16_000), smooth=False), model.stream()
    split_indices = np.sort(np.random.default_rng(0).integers(len(samples), size=40))
    actual = concatenate_clips(
        [*map(stream.feed, np.split(samples, split_indices)), stream.flush()]
    )
    return compute_max_distance(actual, expected)
