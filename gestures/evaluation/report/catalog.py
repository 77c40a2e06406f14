"""The metric definitions: each report column's name, description and aggregation function."""

from dataclasses import dataclass
from typing import Literal

from gestures.evaluation.metrics.aggregation import Statistic, compute_weighted_mean
from gestures.evaluation.metrics.fgd import compute_frechet_from_totals
from gestures.evaluation.metrics.kinematics import compute_hellinger_distance, compute_seam_ratio

STORED_FIELDS = ("key", "title", "unit", "group", "better", "meaning")


@dataclass(frozen=True)
class Metric:
    """A report column. The fields in `STORED_FIELDS` are written to report.json."""

    key: str
    title: str
    unit: str
    group: Literal["own", "official", "emotion"]  # "own" is the group of project metrics.
    better: Literal["higher", "lower", "near real", "near 1", ""]
    meaning: str
    statistic: Statistic = compute_weighted_mean
    is_distance: bool = False  # Whether it is a distance from the real motion's distribution.


def _make_seam_metric(quantity: str) -> Metric:
    return Metric(
        *(f"seam_{quantity}", f"Seam {quantity}", "×", "own", "near 1"),
        f"Mean wrist {quantity} at the generator's chunk boundaries, divided by the mean inside "
        "chunks.",
        lambda totals, _: compute_seam_ratio(totals),
    )


def list_metrics(ridge: float) -> list[Metric]:
    """Return the metrics in column order. `ridge` is the official protocol's value for FGD."""
    return [
        Metric(
            *("synchrony", "Synchrony", "", "own", "higher"),
            "The correlation between arm acceleration and audio loudness, minus the correlation "
            "for the same audio shifted in time. Motion that ignores the audio scores zero on "
            "average.",
        ),
        Metric(
            *("transcript_effect", "Transcript effect", "cm", "own", ""),
            "The mean displacement of the upper-body joints when the words are shuffled, with the "
            "same audio, word timings and seed. Zero means that the model ignores the words.",
        ),
        Metric(
            *("wrist_speed", "Wrist speed", "m/s", "own", "near real"),
            "The mean speed of both wrists.",
        ),
        Metric(
            *("speed_histogram", "Speed histogram distance", "", "own", "lower"),
            "The Hellinger distance between the histograms of generated and real wrist speeds, "
            "from 0 to 1.",
            compute_hellinger_distance,
            is_distance=True,
        ),
        Metric(
            *("jerk", "Jerk", "m/s³", "own", "near real"),
            "The mean jerk of both wrists. Jitter raises it, and over-smoothing lowers it.",
        ),
        _make_seam_metric("speed"),
        _make_seam_metric("acceleration"),
        Metric(
            *("seed_variety", "Seed variety", "cm", "own", ""),
            "The mean distance between the upper-body joints generated with two different seeds. "
            "A deterministic generator scores zero.",
        ),
        Metric(
            *("fgd", "FGD", "", "official", "lower"),
            "The Fréchet distance between encoded windows of generated and real motion. It does "
            "not use the speech, and values are comparable only for the same extractor and takes.",
            lambda totals, real_totals: compute_frechet_from_totals(totals, real_totals, ridge),
            is_distance=True,
        ),
        Metric(
            *("diversity", "L1 diversity", "", "official", "near real"),
            "The mean L1 distance from each take's mean pose. It measures the range of motion, "
            "not the variation between samples.",
        ),
        Metric(
            *("beat_alignment", "Beat alignment", "", "official", "higher"),
            "How close in time the nearest motion beat is to each audio beat. Extra motion beats "
            "are not penalized, so compare the score with the Jitter row.",
        ),
        Metric(
            *("beat_alignment_elbow", "Beat alignment, elbow", "", "official", "higher"),
            "Beat alignment of the right elbow, as in LivelySpeaker. The official code uses a "
            "finger joint.",
        ),
        Metric(
            *("srgr", "SRGR", "", "official", "higher"),
            "The fraction of joints that are close to the real ones, weighted by each frame's "
            "semantic score. Nearly static joints always count as close, so compare the score "
            "with the Frozen pose row.",
        ),
        Metric(
            *("emotion_accuracy", "Emotion accuracy", "%", "emotion", "higher"),
            "The accuracy on this motion of an emotion classifier that was fitted to real motion.",
        ),
    ]
