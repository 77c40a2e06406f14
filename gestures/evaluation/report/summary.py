"""Aggregates per-take scores into a report, with confidence intervals and sample size warnings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gestures.corpus.take import EMOTIONS
from gestures.evaluation.metrics.aggregation import compute_estimate, make_bootstrap_units
from gestures.evaluation.metrics.emotion import compute_confusion_matrix
from gestures.evaluation.metrics.fgd import compute_feature_totals
from gestures.evaluation.metrics.kinematics import SPEED_BIN_EDGES
from gestures.evaluation.report.catalog import STORED_FIELDS, Metric, list_metrics
from gestures.evaluation.report.findings import collect_findings
from gestures.evaluation.report.tables import ReportContent
from gestures.evaluation.scoring import Scorer, TakeScores
from gestures.evaluation.systems import Run
from gestures.models.generator import Tensors

FORMAT_VERSION = 1
MIN_TAKE_COUNT = 10
_MIN_WINDOWS_PER_FEATURE = 5  # Non-overlapping windows per dimension, to estimate a covariance.
_FGD_RESAMPLE_DIVISOR = 5  # FGD uses fewer resamples, because each costs two eigendecompositions.


@dataclass(frozen=True, eq=False)
class Report:
    content: ReportContent
    diagnostics: list[tuple[Run, Tensors]]


def build_report(
    scorer: Scorer, takes: Sequence[TakeScores], protocol: dict[str, Any], notes: list[str]
) -> Report:
    systems = {system.name: system for system in scorer.systems}
    rows: list[dict[str, Any]] = [asdict(row) | {"scores": {}} for row in scorer.rows]
    metrics, sample_warnings = [], []
    if len(takes) < MIN_TAKE_COUNT:
        sample_warnings.append(
            f"the scores use only {len(takes)} of the {MIN_TAKE_COUNT} takes that they require, "
            "so the intervals underestimate the variation between takes"
        )
    for metric in list_metrics(scorer.protocol.ridge):
        scores, warning = _aggregate_metric(metric, scorer, takes)
        if any(scores):
            metrics.append({name: getattr(metric, name) for name in STORED_FIELDS})
            sample_warnings += [warning] if warning else []
        for row, score in zip(rows, scores, strict=True):
            row["scores"] |= {metric.key: score} if score else {}

    labeled_takes = [take for take in takes if take.rows[0].predicted_emotion is not None]
    targets = [take.target_emotion or 0 for take in labeled_takes]
    for index, row in enumerate(rows):
        if row["kind"] != "control":
            row["source"] = systems[row["name"]].describe_source()
        row["speed_counts"] = (
            torch.cat(_gather_segments(takes, index, "speed_histogram")).sum(0).long().tolist()
        )
        if predictions := [take.rows[index].predicted_emotion or 0 for take in labeled_takes]:
            row["confusion"] = compute_confusion_matrix(targets, predictions)
    content = {
        "format_version": FORMAT_VERSION,
        "protocol": protocol,
        "too_few_samples": sample_warnings,
        "notes": notes + _merge_notes(takes),
        "measures": metrics,
        "rows": rows,
        "speed_edges": [_round_value(edge) for edge in SPEED_BIN_EDGES.tolist()],
        "emotion": _compute_emotion_baselines(targets),
    }
    diagnostics = [
        (run, _concatenate_diagnostics(takes, run.name))
        for run in scorer.systems
        if isinstance(run, Run)
    ]
    return Report(content | {"findings": collect_findings(content)}, diagnostics)


def _gather_segments(takes: Sequence[TakeScores], row_index: int, key: str) -> list[Tensor]:
    return [segment for take in takes for segment in take.rows[row_index].segments.get(key, ())]


def _aggregate_metric(
    metric: Metric, scorer: Scorer, takes: Sequence[TakeScores]
) -> tuple[list[dict[str, Any] | None], str]:
    """Return each row's score, and a sample size warning specific to `metric` (or "")."""
    key, resample_count, warning = metric.key, scorer.options.resamples, ""
    reducer = compute_feature_totals if key == "fgd" else partial(torch.sum, dim=0)
    real_segments = _gather_segments(takes, 0, key)
    if key == "fgd" and real_segments and scorer.encoder:
        resample_count //= _FGD_RESAMPLE_DIVISOR
        seconds, width = round(sum(take.seconds for take in takes), 2), real_segments[0].shape[1]
        required_seconds = _MIN_WINDOWS_PER_FEATURE * width * scorer.encoder.window_seconds
        if seconds < required_seconds:
            warning = (
                f"FGD has {seconds:.0f} s of motion, but its {width} features require "
                f"{required_seconds:.0f} s; with less, FGD is overestimated"
            )
    real_units = (
        make_bootstrap_units(real_segments, reducer)
        if metric.is_distance and real_segments
        else None
    )
    scores: list[dict[str, Any] | None] = []
    for row_index in range(len(scorer.rows)):
        segments = _gather_segments(takes, row_index, key)
        take_count = sum(bool(take.rows[row_index].segments.get(key)) for take in takes)
        estimate = segments and compute_estimate(
            metric.statistic,
            make_bootstrap_units(segments, reducer),
            real_units,
            resample_count,
            scorer.options.seed,
        )
        if not estimate or not math.isfinite(estimate.value):
            scores.append(None)
            continue
        if take_count < MIN_TAKE_COUNT <= len(takes):
            warning = warning or f"{metric.title} applies to only {take_count} of the takes"
        score = {name: _round_value(value) for name, value in asdict(estimate).items()}
        score |= {"takes": take_count, "too_few": take_count < MIN_TAKE_COUNT or bool(warning)}
        scores.append(score | ({"windows": sum(map(len, segments))} if key == "fgd" else {}))
    return scores, warning


def _round_value(value: float) -> float | None:
    """Round to at most 6 decimals and 6 significant digits; None if `value` is not finite."""
    return float(f"{round(value, 6) + 0:.6g}") if math.isfinite(value) else None


def _compute_emotion_baselines(targets: Sequence[int]) -> dict[str, Any] | None:
    if not targets:
        return None
    return {
        "classes": list(EMOTIONS),
        "always_neutral": _round_value(
            100 * targets.count(EMOTIONS.index("neutral")) / len(targets)
        ),
        "always_commonest": _round_value(100 * max(Counter(targets).values()) / len(targets)),
    }


def _merge_notes(takes: Sequence[TakeScores]) -> list[str]:
    counts = Counter(note for take in takes for note in dict.fromkeys(take.notes))
    return [f"{note} ({count} of {len(takes)} takes)" for note, count in counts.items()]


def _concatenate_diagnostics(takes: Sequence[TakeScores], run_name: str) -> Tensors:
    per_take = [tensors for take in takes if (tensors := take.diagnostics.get(run_name))]
    return {key: torch.cat([tensors[key] for tensors in per_take]) for key in (per_take or [{}])[0]}
