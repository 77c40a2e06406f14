"""Compares the scores with the control rows, and states each problem as a sentence."""

from typing import Any

from gestures.evaluation.controls import FROZEN, JITTER, MISMATCHED, REAL
from gestures.evaluation.report.tables import ReportContent

_MIN_TRANSCRIPT_EFFECT_CM = 0.1


def collect_findings(content: ReportContent) -> list[str]:
    rows = [row for row in content["rows"] if not row["smoothed"]]
    controls = {row["name"]: row["scores"] for row in rows if row["kind"] == "control"}
    real, static, findings = controls[REAL], controls[FROZEN], []

    def is_synchrony_at_chance(scores: dict[str, Any]) -> bool:
        low = scores.get("synchrony", {}).get("low")
        return low is not None and low <= max(0, _get_value(controls[MISMATCHED], "synchrony"))

    jitter_alignment, real_alignment = (
        _get_value(scores, "beat_alignment") for scores in (controls[JITTER], real)
    )
    if jitter_alignment >= (real.get("beat_alignment", {}).get("low") or real_alignment):
        findings.append(
            f"Beat alignment is {jitter_alignment:.2f} for jitter and {real_alignment:.2f} for "
            "real motion, so a high score does not show that a system follows the speech."
        )
    if is_synchrony_at_chance(real):
        findings.append(
            "The synchrony of real motion is not significantly above chance on these takes, so "
            "ranking systems by synchrony requires more data."
        )
    baseline = (content["emotion"] or {}).get("always_commonest", float("nan"))
    real_accuracy = _get_value(real, "emotion_accuracy")
    if real_accuracy <= baseline:
        findings.append(
            "On real motion, the emotion classifier is no more accurate than always predicting "
            "the most frequent emotion, so emotion accuracy is not informative."
        )
    for row in (row for row in rows if row["kind"] != "control"):
        scores = row["scores"]
        checks = {
            "shows no significant synchrony with the audio": (
                is_synchrony_at_chance(scores) and not is_synchrony_at_chance(real)
            ),
            "ignores the transcript": (
                _get_value(scores, "transcript_effect") < _MIN_TRANSCRIPT_EFFECT_CM
            ),
            "has an FGD no better than a frozen pose": (
                _get_value(scores, "fgd") >= _get_value(static, "fgd")
            ),
            "has an SRGR no better than a frozen pose": (
                _get_value(scores, "srgr") <= _get_value(static, "srgr")
            ),
            "has an emotion accuracy no better than always predicting the most frequent emotion": (
                _get_value(scores, "emotion_accuracy") <= baseline < real_accuracy
            ),
        }
        if problems := [problem for problem, applies in checks.items() if applies]:
            findings.append(f"{row['name']} {'; '.join(problems)}.")
    return findings


def _get_value(scores: dict[str, Any], key: str) -> float:
    """Return the value of metric `key`, or NaN, for which every comparison is false."""
    return scores[key]["value"] if key in scores else float("nan")
