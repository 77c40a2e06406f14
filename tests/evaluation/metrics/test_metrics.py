import math

import numpy as np
import pytest
import torch
from scipy import linalg, stats
from sklearn.metrics import confusion_matrix

from gestures import InputError
from gestures.corpus import synthetic
from gestures.corpus.take import Label
from gestures.evaluation.controls import add_jitter, make_static_control
from gestures.evaluation.metrics.aggregation import (
    compute_estimate,
    compute_weighted_mean,
    make_bootstrap_units,
    make_mean_terms,
)
from gestures.evaluation.metrics.emotion import (
    EmotionClassifier,
    compute_confusion_matrix,
    compute_rotation_features,
    find_dominant_emotion,
    pool_features,
)
from gestures.evaluation.metrics.fgd import compute_feature_totals, compute_frechet_from_totals
from gestures.evaluation.metrics.kinematics import (
    compute_hellinger_distance,
    compute_joint_speed,
    compute_mean_jerk,
    compute_seam_ratio,
    compute_seam_terms,
    compute_speed_histogram,
)
from gestures.evaluation.metrics.synchrony import compute_synchrony_terms
from tests.evaluation.support import compute_synchrony
from tests.support import get_synthetic_take

ARM_JOINTS = [18, 19, 20, 21]


def compute_seam_ratios(positions, chunk_frames):
    """Return the seam ratios of speed and acceleration."""
    terms = (compute_seam_terms(positions, chunk_frames, order) for order in (1, 2))
    return tuple(compute_seam_ratio(rows.sum(0)) for rows in terms)


def compute_accuracy(classifier, examples):
    return np.mean([classifier.predict(features) == label for features, label in examples])


def make_positions(values):
    """(frames,) x coordinates -> (frames, 1, 3) positions of one joint."""
    return torch.nn.functional.pad(values.double()[:, None, None], (0, 2))


def test_speed_and_jerk_use_meters_and_seconds():
    times = torch.arange(60, dtype=torch.float64) / 30
    assert compute_joint_speed(make_positions(0.4 * times), 30) == pytest.approx(0.4)
    assert compute_mean_jerk(make_positions(times**3), 30) == pytest.approx(6)


def test_seam_ratio_detects_discontinuities_only_at_chunk_boundaries():
    frames = torch.arange(150)
    staircase = make_positions(0.01 * frames + 0.03 * (frames // 15))
    assert compute_seam_ratios(staircase, 15)[0] == pytest.approx(4)
    wave = make_positions((frames / 7).sin())
    assert compute_seam_ratios(wave, 15) == pytest.approx((1, 1), abs=0.1)
    assert compute_seam_ratios(wave + staircase, 15)[1] > 2
    assert compute_seam_ratios((wave + staircase)[5:], 15)[1] < 1
    assert math.isnan(compute_seam_ratios(wave[:15], 15)[0])


def test_hellinger_distance_ranges_from_zero_to_one():
    slow, fast = (
        compute_speed_histogram(make_positions(speed * torch.arange(50) / 30), 30).sum(0)
        for speed in (0, 9)
    )
    assert compute_hellinger_distance(slow, 3 * slow) == 0
    assert compute_hellinger_distance(slow, fast) == pytest.approx(1)
    assert compute_hellinger_distance(slow, slow + fast) == pytest.approx((1 - 0.5**0.5) ** 0.5)


def test_synchrony_is_positive_only_for_matching_audio():
    def score_motion(motion, audio):
        return compute_synchrony(motion.positions()[:, ARM_JOINTS], motion.fps, audio)

    takes = [get_synthetic_take(seed, sentences=8) for seed in range(3)]
    assert np.mean([score_motion(item.motion, item.audio) for item in takes]) > 0.15
    mismatched_scores = [
        score_motion(first.motion, np.resize(second.audio, len(first.audio)))
        for first in takes
        for second in takes
        if second is not first
    ]
    assert abs(np.mean(mismatched_scores)) < 0.08
    static, audio = make_static_control(takes[0].motion), takes[0].audio
    jitter_scores = [score_motion(add_jitter(static, [16, 17], seed), audio) for seed in range(30)]
    assert abs(np.mean(jitter_scores)) < 0.03
    assert score_motion(static, audio) == score_motion(takes[0].motion, 0 * audio) == 0
    assert not len(compute_synchrony_terms(static[:90].positions(), 30, audio[:48_000]))


def test_confidence_interval_of_mean_matches_scipy_bootstrap():
    values = np.random.default_rng(0).gamma(2, size=40)
    actual = compute_estimate(
        compute_weighted_mean, make_mean_terms(torch.tensor(values)), None, 4000, 0
    )
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    assert actual.value == pytest.approx(values.mean())
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=0.04)


def test_fgd_from_summed_totals_matches_scipy_and_lies_within_its_interval():
    torch.manual_seed(0)
    real, generated = torch.randn(1500, 12), 0.2 + 1.2 * torch.randn(1500, 12)
    units = [
        make_bootstrap_units(features.split(10), compute_feature_totals)
        for features in (generated, real)
    ]
    assert len(units[0]) == 100
    generated_cov, real_cov = np.cov(generated.T), np.cov(real.T)
    for ridge in (0, 0.01):
        root = linalg.sqrtm((generated_cov + ridge * np.eye(12)) @ (real_cov + ridge * np.eye(12)))
        expected = (generated - real).mean(0).square().sum() + np.trace(
            generated_cov + real_cov - 2 * root.real
        )
        actual = compute_frechet_from_totals(*(totals.sum(0) for totals in units), ridge)
        assert actual == pytest.approx(float(expected), rel=1e-5)
    interval = compute_estimate(compute_frechet_from_totals, *units, 100, 0)
    assert 0.5 < interval.low < interval.value < interval.high < 1.5


@pytest.mark.parametrize("emotions", [("neutral", "sadness"), ("neutral", "happiness", "sadness")])
def test_emotion_classifier_generalizes_to_held_out_motion(emotions):
    def make_examples(seed):
        rng = np.random.default_rng(seed)
        takes = [synthetic.make_take("upright", name, 2, rng) for name in emotions * 4]
        return [
            (
                pool_features(compute_rotation_features(take.motion)),
                find_dominant_emotion(take.emotions),
            )
            for take in takes
        ]

    classifier, held_out = EmotionClassifier.fit(make_examples(0)), make_examples(1)
    assert compute_accuracy(classifier, held_out) > 0.9
    same_pose = [(held_out[0][0], label) for _, label in held_out]
    assert compute_accuracy(classifier, same_pose) == pytest.approx(1 / len(emotions))
    with pytest.raises(InputError, match="two emotions"):
        EmotionClassifier.fit(held_out[:1])


def test_dominant_emotion_uses_duration_and_confusion_rows_are_targets():
    assert find_dominant_emotion([Label(1, 0, 3), Label(2, 3, 7), Label(1, 7, 9)]) == 1
    targets, predictions = np.random.default_rng(0).integers(8, size=(2, 50)).tolist()
    expected = confusion_matrix(targets, predictions, labels=range(8))
    assert compute_confusion_matrix(targets, predictions) == expected.tolist()
