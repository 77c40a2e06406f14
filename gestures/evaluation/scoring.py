"""Scores one take for every report row. Results contain metric terms and no motion."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gestures.corpus.dataset import Dataset, read_shard, slice_take
from gestures.corpus.splits import Span
from gestures.corpus.take import Take
from gestures.evaluation.controls import CONTROLS, add_jitter, make_static_control, merge_joints
from gestures.evaluation.metrics.aggregation import make_mean_terms, split_segments
from gestures.evaluation.metrics.emotion import (
    EmotionClassifier,
    compute_rotation_features,
    find_dominant_emotion,
    pool_features,
)
from gestures.evaluation.metrics.extractor import Extractor
from gestures.evaluation.metrics.kinematics import (
    compute_derivative_norm,
    compute_joint_distance,
    compute_joint_speed,
    compute_seam_terms,
    compute_speed_histogram,
    upsample_positions,
)
from gestures.evaluation.metrics.official.common import compute_semantic_scores
from gestures.evaluation.metrics.official.encoders import Beat2Encoder, BeatEncoder, OfficialEncoder
from gestures.evaluation.metrics.synchrony import compute_synchrony_terms
from gestures.evaluation.options import Options
from gestures.evaluation.selection import OfficialProtocol
from gestures.evaluation.systems import GeneratedMotion, Run, System
from gestures.models.generator import Tensors
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion, count_frames
from gestures.motion.joint_sets import select_joints
from gestures.training.trainer import derive_seed

type FgdEncoder = Extractor | OfficialEncoder

SEGMENT_SECONDS = 10


@dataclass(frozen=True)
class ReportRow:
    name: str
    kind: Literal["control", "run", "folder"]  # These values are stored in report.json.
    smoothed: bool = False


@dataclass(frozen=True)
class ScoringTask:
    span: Span
    index: int
    mismatched_span: Span | None  # Supplies the audio of the mismatched-audio control.
    use_segments: bool  # Set when there are too few takes to bootstrap over whole takes.
    include_diagnostics: bool


@dataclass
class RowScores:
    # By metric key, (1, k) summed terms per segment of the take; for `fgd`, (windows, features).
    segments: dict[str, list[Tensor]]
    predicted_emotion: int | None


@dataclass
class TakeScores:
    seconds: float
    target_emotion: int | None
    rows: list[RowScores] = field(default_factory=list)
    diagnostics: dict[str, Tensors] = field(default_factory=dict)  # By run name.
    notes: list[str] = field(default_factory=list)


@contextmanager
def deterministic_mode() -> Iterator[None]:
    """Disable gradients and use one thread, because rounding in sums depends on thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(thread_count)


def read_span(dataset: Dataset, span: Span) -> Take:
    return slice_take(read_shard(dataset.root / span.shard, dataset.skeleton), span.start, span.end)


@dataclass(frozen=True, eq=False)
class Scorer:
    dataset: Dataset
    systems: Sequence[System]
    options: Options
    protocol: OfficialProtocol
    fps: float  # The frame rate of the project metrics, which are those outside `protocol`.
    encoder: FgdEncoder | None = None
    classifier: EmotionClassifier | None = None

    @property
    def rows(self) -> list[ReportRow]:
        return [ReportRow(name, "control") for name in CONTROLS] + [
            ReportRow(system.name, "run" if isinstance(system, Run) else "folder", smoothed)
            for system in self.systems
            for smoothed in (False, True)
        ]

    def compute_emotion_features(self, sampled: Motion) -> Tensor:
        """Return the (windows, features) input of the emotion classifier, before pooling.

        It uses an official encoder, as the SemGest paper does. `Extractor` ignores head rotation.
        """
        if isinstance(self.encoder, BeatEncoder | Beat2Encoder):
            return self.encoder.embed(sampled)
        return compute_rotation_features(sampled)

    @deterministic_mode()
    def make_emotion_example(self, span: Span) -> tuple[np.ndarray, int] | None:
        """Return a real take's (pooled features, emotion); None if unlabeled or too short."""
        take = read_span(self.dataset, span)
        sampled = _TakeScorer(self, take, span.seconds, 1).sample_motion(take.motion)
        features, emotion = (
            self.compute_emotion_features(sampled),
            find_dominant_emotion(take.emotions),
        )
        return (pool_features(features), emotion) if len(features) and emotion is not None else None

    @deterministic_mode()
    def score_take(self, task: ScoringTask) -> TakeScores:
        take, seed = read_span(self.dataset, task.span), self.options.seed
        result = TakeScores(task.span.seconds, find_dominant_emotion(take.emotions))

        def add_note(system: System, note: str) -> None:
            result.notes.append(f"{system.name}: {note}")

        outputs = [s.get_motion(take, task.span, seed, partial(add_note, s)) for s in self.systems]
        # Every row is scored on the same time range.
        result.seconds = min(result.seconds, *(output.motion.seconds for output in outputs))
        segment_count = max(int(result.seconds // SEGMENT_SECONDS), 1) if task.use_segments else 1
        take_scorer = _TakeScorer(self, take, result.seconds, segment_count)

        if task.mismatched_span:
            mismatched_audio = np.resize(
                read_span(self.dataset, task.mismatched_span).audio, len(take.audio)
            )
        else:
            mismatched_audio = np.roll(take.audio, len(take.audio) // 2)
        score_row, static = take_scorer.bind_audio(take.audio), take_scorer.static_motion
        jitter = add_jitter(static, take_scorer.upper_joints, derive_seed(seed, task.index))
        result.rows = [score_row(GeneratedMotion(m)) for m in (take.motion, static, jitter)]
        result.rows.append(take_scorer.bind_audio(mismatched_audio)(GeneratedMotion(take.motion)))
        for system, output in zip(self.systems, outputs, strict=True):
            result.rows += [score_row(output), score_row(output.apply_smoothing())]
            if task.include_diagnostics and isinstance(system, Run):
                result.diagnostics[system.name] = system.collect_diagnostics(take)
        return result


class _TakeScorer:
    """Scores any number of motions against the first `seconds` of one take."""

    def __init__(self, scorer: Scorer, take: Take, seconds: float, segment_count: int):
        self.scorer, self.take = scorer, take
        self.seconds, self.segment_count = seconds, segment_count
        skeleton, protocol = scorer.dataset.skeleton, scorer.protocol
        self.upper_joints, arms = select_joints(skeleton, "upper"), find_anatomy(skeleton).arms
        self.wrist_joints = [arm.end for arm in arms]
        self.arm_joints = [arm.middle for arm in arms] + self.wrist_joints
        self.static_motion, self.betas = (
            make_static_control(take.motion),
            take.motion.skeleton.betas,
        )
        self.real_values = protocol.extract_values(self.sample_motion(take.motion), self.betas)
        self.semantic_scores = compute_semantic_scores(
            take.semantics, len(self.real_values), protocol.fps
        )

    def sample_motion(self, motion: Motion) -> Motion:
        """Return the input of the official metrics and FGD, with `options.lower_body` applied."""
        protocol, lower_body = self.scorer.protocol, self.scorer.options.lower_body
        sampled = protocol.sample_motion(motion, self.seconds)
        if lower_body == "own":
            return sampled
        base = self.take.motion if lower_body == "real" else self.static_motion
        return merge_joints(sampled, self.upper_joints, protocol.sample_motion(base, self.seconds))

    def compute_positions(self, motion: Motion, fps: float) -> Tensor:
        """(frames, joints, 3) input of the project metrics.

        Hips and legs are fixed, because not every system generates them.
        """
        length = count_frames(self.seconds, fps)
        if motion.fps < fps and count_frames(self.seconds, motion.fps) > 1:
            return upsample_positions(
                self.compute_positions(motion, motion.fps), fps / motion.fps, length
            )
        motion = motion.resample(fps, length)
        return merge_joints(motion, self.upper_joints, self.static_motion[:1]).positions()

    def bind_audio(self, audio: np.ndarray) -> Callable[[GeneratedMotion], RowScores]:
        """Detect the beats of `audio` once, and return a function that scores rows against it."""
        beats = self.scorer.protocol.detect_audio_beats(audio, len(self.real_values))
        return partial(self._score_row, audio, beats)

    def _score_row(
        self, audio: np.ndarray, beats: np.ndarray, output: GeneratedMotion
    ) -> RowScores:
        scorer, sampled = self.scorer, self.sample_motion(output.motion)
        values = scorer.protocol.extract_values(sampled, self.betas)
        terms = self._compute_project_terms(output, audio) | scorer.protocol.compute_terms(
            values, self.real_values, beats, self.semantic_scores
        )
        segments = {
            key: [part.sum(0, keepdim=True) for part in split_segments(rows, self.segment_count)]
            for key, rows in terms.items()
        }
        if scorer.encoder and len(features := scorer.encoder.embed(sampled)):
            segments["fgd"] = [s.clone() for s in split_segments(features, self.segment_count)]
        prediction, target = None, find_dominant_emotion(self.take.emotions)
        if (
            scorer.classifier
            and target is not None
            and len(features := scorer.compute_emotion_features(sampled))
        ):
            prediction = scorer.classifier.predict(pool_features(features))
            segments["emotion_accuracy"] = [
                make_mean_terms(torch.tensor([100 * (prediction == target)]))
            ]
        return RowScores(segments, prediction)

    def _compute_project_terms(self, output: GeneratedMotion, audio: np.ndarray) -> Tensors:
        fps, motion = self.scorer.fps, output.motion
        positions = self.compute_positions(motion, fps)
        wrists, arms = positions[:, self.wrist_joints], positions[:, self.arm_joints]
        terms = {
            "synchrony": make_mean_terms(compute_synchrony_terms(arms, fps, audio)),
            "wrist_speed": make_mean_terms(compute_joint_speed(wrists, fps).mean(1)),
            "jerk": make_mean_terms(compute_derivative_norm(wrists, fps, 3).mean(1)),
            "speed_histogram": compute_speed_histogram(wrists, fps),
        }
        for key, variant in (
            ("seed_variety", output.next_seed_motion),
            ("transcript_effect", output.shuffled_words_motion),
        ):
            if variant is not None:
                variant_positions = self.compute_positions(variant, fps)[:, self.upper_joints]
                terms[key] = make_mean_terms(
                    100 * compute_joint_distance(positions[:, self.upper_joints], variant_positions)
                )
        if output.chunk_frames:
            native_wrists = self.compute_positions(motion, motion.fps)[:, self.wrist_joints]
            for order, key in enumerate(("seam_speed", "seam_acceleration"), start=1):
                terms[key] = compute_seam_terms(native_wrists, output.chunk_frames, order)
        return terms
