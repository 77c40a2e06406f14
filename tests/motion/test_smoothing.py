from dataclasses import replace

import numpy as np
import pytest
import torch

from gestures.motion import rotations, smoothing
from tests.support import get_synthetic_take


@pytest.mark.parametrize(("fps", "total_frames"), [(15, 2), (30, 300), (120, 300)])
def test_smoothing_equals_pykalman(fps, total_frames):
    values = np.random.default_rng(0).normal(size=(total_frames, 2))
    actual = smoothing.smooth_channels(values, fps)
    for channel, smoothed in zip(values.T, actual.T, strict=True):
        model = smoothing.build_kalman_filter(fps)
        model.initial_state_mean = np.array([channel[0], 0])
        np.testing.assert_allclose(smoothed, model.smooth(channel)[0][:, 0], atol=1e-6)


def test_smoothing_reduces_position_error_from_jitter():
    motion = get_synthetic_take().motion
    torch.manual_seed(0)
    jittered = rotations.multiply(
        motion.rotations, rotations.from_expmap(0.01 * torch.randn(len(motion), 55, 3))
    )
    noisy = replace(motion, rotations=jittered * (-1) ** torch.arange(len(motion))[:, None, None])

    def compute_position_error(clip):
        return (clip.positions() - motion.positions()).norm(dim=-1).mean()

    assert compute_position_error(smoothing.smooth_motion(noisy)) < 0.7 * compute_position_error(
        noisy
    )
