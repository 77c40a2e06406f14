"""The gates and their pass thresholds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gestures.corpus import synthetic
from gestures.corpus.synthetic.rules import RELAXED_POSE, Pose, Rules, get_pose_angles
from gestures.corpus.take import EMOTIONS, Take
from gestures.evaluation.gates.motion_sources import MotionSource
from gestures.evaluation.gates.prompts import (
    append_silence,
    loop_prompt,
    make_held_out_prompts,
    swap_audio_halves,
    swap_keywords,
)
from gestures.evaluation.metrics.emotion import EmotionClassifier, pool_features
from gestures.evaluation.metrics.kinematics import (
    compute_joint_speed,
    compute_mean_jerk,
    compute_seam_ratio,
    compute_seam_terms,
)
from gestures.inference.model import Model
from gestures.motion import rotations
from gestures.motion.clip import Motion
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.joint_sets import select_joints
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio

DEFAULT_ROUNDS = 2  # Gives more than 100 keywords.

_POSE_WEIGHT_THRESHOLD = 0.5  # The minimum weight at which a keyword's pose is present.
_LOOP_SECONDS, _LOOPS_PER_MINUTE = 10, 6
_SETTLING_SECONDS, _SILENCE_SECONDS = 2, 10
_SILENCE_NOISE_STDS = (0, 3e-4)  # Digital silence, and the noise floor of a quiet room.
_BELOW_ONE_FIFTH = math.nextafter(0.2, 0)  # Bounds are inclusive, and these gates need < 0.2.


@dataclass(frozen=True)
class GateResult:
    """The result of one gate. The field names are stored as keys in gates.json."""

    gate: str
    value: float  # NaN if the motion is static, which fails the gate.
    least: float = -math.inf  # The inclusive lower bound.
    most: float = math.inf  # The inclusive upper bound.
    cases: int | None = None  # The denominator, if `value` is a fraction.

    @property
    def passed(self) -> bool:
        return self.least <= self.value <= self.most


class Gates:
    """The gates for the synthetic corpus. Every motion source is scored on the same prompts."""

    def __init__(self, rules: Rules, rounds: int = DEFAULT_ROUNDS, seed: int = 0):
        self.rules = rules
        rng = np.random.default_rng([seed, rounds, 1])
        self.prompts = make_held_out_prompts(rules, rounds, rng)
        self.keyword_prompts = [swap_keywords(prompt, rules, rng) for prompt in self.prompts]
        self.classifier = EmotionClassifier.fit(
            [
                (
                    _pool_angles(synthetic.make_take(speaker, emotion, 3, rng, rules).motion),
                    EMOTIONS.index(emotion),
                )
                for speaker in [*rules.postures] * 2
                for emotion in rules.emotion_styles
            ]
        )

    def score_source(self, source: MotionSource) -> list[GateResult]:
        motions = [source.generate_motion(prompt) for prompt in self.prompts]
        return [
            *self._score_keywords(source),
            *self._score_strokes(source, motions),
            self._score_postures(source),
            *self._score_seams(motions, source.chunk_frames),
            self._score_drift(source),
            self._score_silence(source),
            *self._score_emotions(source, motions),
        ]

    def _fit_pose_weights(self, motion: Motion) -> np.ndarray:
        """(frames, keywords + 1): least-squares weights of each keyword pose, then the stroke."""
        angles, poses = _compute_angles(motion), [*self.rules.keywords.values(), self.rules.stroke]
        return (angles - np.median(angles, 0)) @ np.linalg.pinv(_stack_poses(poses))

    def _score_keywords(self, source: MotionSource) -> Iterator[GateResult]:
        keywords, hits, false_positives = list(self.rules.keywords), [], []
        for prompt in self.keyword_prompts:
            motion, words = source.generate_motion(prompt), prompt.speech.words
            midpoints = np.array([(word.start + word.end) / 2 for word in words])
            word_weights = self._fit_pose_weights(motion)[
                (midpoints * motion.fps).round().astype(int), :-1
            ]
            # In the ground truth, a keyword's pose also overlaps the adjacent words.
            overlaps = (
                synthetic.compute_word_envelope([w for w in words if w.text in keywords], midpoints)
                > 0.1
            )
            for word, weights, overlaps_keyword in zip(words, word_weights, overlaps, strict=True):
                has_pose = weights.max() >= _POSE_WEIGHT_THRESHOLD
                if word.text in keywords:
                    hits.append(has_pose and keywords[weights.argmax()] == word.text)
                elif not overlaps_keyword:
                    false_positives.append(has_pose)
        yield GateResult("keywords posed", float(np.mean(hits)), least=0.9, cases=len(hits))
        yield GateResult(
            "other words posed",
            float(np.mean(false_positives)),
            most=0.1,
            cases=len(false_positives),
        )

    def _score_strokes(self, source: MotionSource, motions: list[Motion]) -> Iterator[GateResult]:
        def compute_correlation(motions: Iterable[Motion]) -> float:
            actual, target = [], []
            for prompt, motion in zip(self.prompts, motions, strict=True):
                times = np.arange(len(motion)) / motion.fps
                actual.append(self._fit_pose_weights(motion)[:, -1])
                target.append(
                    synthetic.compute_stroke_envelopes(prompt.speech.stroke_times, times).sum(0)
                )
            signals = np.stack([np.concatenate(actual), np.concatenate(target)])
            return float(torch.corrcoef(torch.from_numpy(signals))[0, 1])

        yield GateResult("stroke correlation", compute_correlation(motions), least=0.7)
        mismatched = (source.generate_motion(swap_audio_halves(prompt)) for prompt in self.prompts)
        yield GateResult(
            "with mismatched audio", compute_correlation(mismatched), most=_BELOW_ONE_FIFTH
        )

    def _score_postures(self, source: MotionSource) -> GateResult:
        """Generate the same speech for every speaker, once per emotion."""
        speakers, hits = list(self.rules.postures), []
        for prompt in self.prompts[: len(self.rules.emotion_styles)]:
            base_pose = _stack_poses(
                [RELAXED_POSE, self.rules.emotion_styles[prompt.emotion].pose]
            ).sum(0)
            postures = base_pose + _stack_poses(self.rules.postures.values())
            for speaker in speakers:
                motion = source.generate_motion(replace(prompt, speaker=speaker))
                distances = np.linalg.norm(postures - np.median(_compute_angles(motion), 0), axis=1)
                hits.append(speakers[distances.argmin()] == speaker)
        return GateResult("speakers' postures", float(np.mean(hits)), least=1, cases=len(hits))

    def _score_seams(self, motions: list[Motion], chunk_frames: int) -> Iterator[GateResult]:
        positions = [_compute_positions(motion, "upper") for motion in motions]
        for order, gate in enumerate(("speed at joins", "acceleration at joins"), start=1):
            terms = torch.cat([compute_seam_terms(take, chunk_frames, order) for take in positions])
            yield GateResult(gate, compute_seam_ratio(terms.sum(0)), 1 / 1.5, 1.5)

    def _score_drift(self, source: MotionSource) -> GateResult:
        """Compare the wrist speed in the fifth minute of looped speech with that in the first."""
        motion = source.generate_motion(
            loop_prompt(self.prompts[0], _LOOP_SECONDS, 5 * _LOOPS_PER_MINUTE)
        )
        speeds, frames_per_minute = _compute_wrist_speeds(motion), round(60 * motion.fps)
        ratio = speeds[-frames_per_minute:].mean() / speeds[:frames_per_minute].mean()
        return GateResult("fifth minute's wrist speed", float(ratio), 0.5, 2)

    def _score_silence(self, source: MotionSource) -> GateResult:
        """Report the largest silence-to-speech wrist speed ratio over emotions and noise levels."""
        ratios = []
        for prompt in self.prompts[:: len(self.rules.emotion_styles) + 1][
            : len(self.rules.emotion_styles)
        ]:
            start, end = prompt.speech.words[0].start, prompt.speech.words[-1].end
            for noise_std in _SILENCE_NOISE_STDS:
                motion = source.generate_motion(append_silence(prompt, _SILENCE_SECONDS, noise_std))
                speeds, fps = _compute_wrist_speeds(motion), motion.fps
                speech_speed = speeds[int(start * fps) : int(end * fps)].mean()
                silence = speeds[int((end + _SETTLING_SECONDS) * fps) :]
                # Score the first second separately, because the overall mean hides slow settling.
                ratios += [s.mean() / speech_speed for s in (silence, silence[: round(fps)])]
        return GateResult(
            "wrist speed in silence", float(torch.stack(ratios).max()), most=_BELOW_ONE_FIFTH
        )

    def _score_emotions(self, source: MotionSource, motions: list[Motion]) -> Iterator[GateResult]:
        if source.predict_emotions:
            pairs = [
                (prediction, prompt.emotion)
                for prompt in self.prompts
                for prediction in source.predict_emotions(prompt)
            ]
            yield _score_accuracy("emotion from audio", pairs)
        pairs = [
            (EMOTIONS[self.classifier.predict(_pool_angles(motion))], prompt.emotion)
            for motion, prompt in zip(motions, self.prompts, strict=True)
        ]
        yield _score_accuracy("emotion from motion", pairs)


def score_on_recordings(model: Model, takes: Iterable[tuple[str, Take]]) -> list[GateResult]:
    """Compare the wrist speed and jerk of `model` with those of held-out (speaker, take) pairs."""
    totals = torch.zeros(3, 2)
    for speaker, take in takes:
        # Use the lower frame rate: jerk depends on the rate, and interpolated frames inflate it.
        audio, fps = Audio(take.audio, SAMPLE_RATE), min(take.motion.fps, model.fps)
        generated = [
            model.generate(audio, take.words, speaker=speaker, fps=fps, smooth=smooth)
            for smooth in (None, False)
        ]
        for row, motion in zip(totals, (*generated, take.motion.resample(fps)), strict=True):
            jerk = compute_mean_jerk(_compute_positions(motion, "upper"), fps)
            row += motion.seconds * torch.tensor([_compute_wrist_speeds(motion).mean(), jerk])
    (speed_ratio, jerk_ratio), (_, unsmoothed_jerk_ratio) = (totals[:2] / totals[2]).tolist()
    return [
        GateResult("wrist speed, to real", speed_ratio, 0.5, 2),
        GateResult("jerk, to real", jerk_ratio, most=2),
        GateResult("the same, unsmoothed", unsmoothed_jerk_ratio, most=2),
    ]


def _score_accuracy(gate: str, pairs: list[tuple[str, str]]) -> GateResult:
    """Require the accuracy of (prediction, target) `pairs` to exceed the majority baseline."""
    baseline = max(Counter(target for _, target in pairs).values()) / len(pairs)
    accuracy = sum(prediction == target for prediction, target in pairs) / len(pairs)
    return GateResult(gate, accuracy, least=math.nextafter(baseline, 1), cases=len(pairs))


def _compute_angles(motion: Motion) -> np.ndarray:
    """(frames, 3 × joints) exponential maps in degrees, in the joint order of `SKELETON`."""
    local_rotations = motion.rotations[:, motion.skeleton.get_joint_indices(SKELETON.names)]
    return rotations.to_expmap(local_rotations).rad2deg().flatten(1).numpy()


def _pool_angles(motion: Motion) -> np.ndarray:
    return pool_features(torch.from_numpy(_compute_angles(motion)))


def _stack_poses(poses: Iterable[Pose]) -> np.ndarray:
    """(poses, 3 × joints) in degrees."""
    return np.stack([get_pose_angles(pose).ravel() for pose in poses])


def _compute_positions(motion: Motion, joint_set: str) -> Tensor:
    return motion.positions()[:, select_joints(motion.skeleton, joint_set)]


def _compute_wrist_speeds(motion: Motion) -> Tensor:
    """(frames - 1,) in m/s, averaged over both wrists."""
    return compute_joint_speed(_compute_positions(motion, "wrists"), motion.fps).mean(1)
