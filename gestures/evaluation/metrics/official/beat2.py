"""The metrics of BEAT2, on SMPL-X joint positions at 30 fps."""

import math
from collections.abc import Sequence

import librosa
import numpy as np
import torch
from torch import Tensor

from gestures.evaluation.metrics.aggregation import make_mean_terms
from gestures.evaluation.metrics.official.body_model import BodyModel
from gestures.evaluation.metrics.official.common import (
    compute_beat_alignment,
    compute_srgr_terms,
    find_speed_minima,
)
from gestures.models.generator import Tensors
from gestures.motion.clip import Motion
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.skeleton import compute_forward_kinematics
from gestures.speech.acoustics import SAMPLE_RATE

FPS = 30
_TRIM_FRAMES = 60  # Beat alignment drops this many frames from each end.
_SRGR_THRESHOLD_METERS = 0.1
# The joints that beat alignment uses, with their mean speeds over the BEAT2 release in m/s.
_MEAN_SPEEDS = {
    **{3: 0.0850, 6: 0.0874, 9: 0.0883, 12: 0.0961, 13: 0.0920, 14: 0.0924, 15: 0.1033},
    **{16: 0.1050, 17: 0.1037, 18: 0.1571, 19: 0.1603, 20: 0.2509, 21: 0.2696},
}


class Beat2Protocol:
    """The protocol of EMAGE's training code, which most papers use, or of `evaltools`.

    `BeatProtocol` documents the attributes and methods.
    """

    fps = FPS

    def __init__(self, body_model: BodyModel | None = None, use_evaltools: bool = False):
        self.body_model, self.joints = body_model, list(range(len(SKELETON.joints)))
        self.title = "BEAT2 (emage_evaltools)" if use_evaltools else "BEAT2"
        self._use_evaltools = use_evaltools
        self._speed_threshold, self.ridge = (0.1, 1e-6) if use_evaltools else (0.3, 0.0)
        self.caveat = (
            ""
            if body_model
            else "Diversity, beat alignment and SRGR are approximate: without --smplx-model, they "
            "use generic bone lengths instead of the speaker's."
        )

    def sample_motion(self, motion: Motion, seconds: float) -> Motion:
        return motion.resample(FPS, math.floor(seconds * FPS + 0.01))

    def extract_values(self, sampled: Motion, betas: Sequence[float]) -> Tensor:
        if self.body_model:
            return self.body_model.compute_positions(sampled.rotations, betas).double()
        return compute_forward_kinematics(SKELETON, sampled.rotations, SKELETON.offsets).double()

    def detect_audio_beats(self, audio: np.ndarray, motion_frames: int) -> np.ndarray:
        if motion_frames <= 2 * _TRIM_FRAMES + FPS // 2:
            return np.zeros(0)
        trim_samples = _TRIM_FRAMES * SAMPLE_RATE // FPS
        truncated = audio[: motion_frames * SAMPLE_RATE // FPS]
        # The training code trims from the end of the recording, even if the motion ends earlier.
        end = len(truncated if self._use_evaltools else audio) - trim_samples
        return librosa.onset.onset_detect(
            y=truncated[trim_samples:end], sr=SAMPLE_RATE, hop_length=512, units="time"
        )

    def compute_terms(
        self, values: Tensor, real_values: Tensor, beats: np.ndarray, semantic_scores: Tensor
    ) -> Tensors:
        is_close = (values - real_values).norm(dim=-1) < _SRGR_THRESHOLD_METERS
        terms = {
            "diversity": make_mean_terms((values - values.mean(0)).abs().sum((1, 2))),
            "srgr": compute_srgr_terms(is_close, semantic_scores),
        }
        if len(beats):
            speeds = torch.gradient(values, spacing=1 / FPS, dim=0)[0].norm(dim=-1)
            joint_scores = [
                compute_beat_alignment(beats, self._detect_motion_beats(speeds[:, joint] / mean))
                for joint, mean in _MEAN_SPEEDS.items()
            ]
            weight = (len(values) - 2 * _TRIM_FRAMES) / len(beats)
            terms["beat_alignment"] = make_mean_terms(torch.stack(joint_scores).mean(0), weight)
        return terms

    def _detect_motion_beats(self, speed: Tensor) -> np.ndarray:
        minima = find_speed_minima(speed[_TRIM_FRAMES:-_TRIM_FRAMES], 7)
        # The official code indexes the untrimmed speeds with trimmed indices, which is 2 s early.
        return minima[speed.numpy()[minima] > self._speed_threshold] / FPS
