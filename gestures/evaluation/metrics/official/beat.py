"""The metrics of BEAT's 2022 code release, on Euler angles in degrees at 15 fps."""

import math
import warnings
from collections.abc import Sequence

import librosa
import numpy as np
import torch
from torch import Tensor

from gestures.evaluation.metrics.aggregation import make_mean_terms
from gestures.evaluation.metrics.official.common import (
    compute_beat_alignment,
    compute_srgr_terms,
    find_speed_minima,
)
from gestures.models.generator import Tensors
from gestures.motion import rotations
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion
from gestures.motion.joint_sets import select_joints
from gestures.motion.skeleton import Skeleton
from gestures.speech.acoustics import SAMPLE_RATE

FPS = 15
WINDOW_FRAMES, _WINDOW_STRIDE = 34, 10
_RECORDED_FPS = 120
_START_SECONDS, _END_SECONDS = 10, 500  # The time range that beat alignment uses.
_SRGR_THRESHOLD_DEGREES = 4
_HOP_LENGTH = 512
# The official code uses librosa's default rate for 16 kHz audio, so beat times are 27% too early.
_ASSUMED_SAMPLE_RATE = 22_050
_OFFICIAL_WRIST_INDEX = 12  # Columns 36 to 38, which are in fact a ring finger joint.


def is_beat_skeleton(skeleton: Skeleton) -> bool:
    names = [skeleton.names[joint] for joint in select_joints(skeleton, "semgest")]
    return len(names) == 47 and names[_OFFICIAL_WRIST_INDEX] == "RightHandRing2"


def compute_euler_degrees(motion: Motion) -> Tensor:
    """(frames, joints, 3) XYZ angles of BEAT's 47 joints, or of another skeleton's upper body.

    BEAT's files store continuous curves, so a forearm angle can reach hundreds of degrees, and the
    metrics depend on that. The angles are therefore unwrapped, starting at the first frame.
    """
    local_rotations = motion.rotations[:, select_joints(motion.skeleton, "semgest")]
    principal = rotations.to_euler(local_rotations.double(), "XYZ").rad2deg().numpy()
    flipped = principal * [1, -1, 1] + 180  # The second Euler solution for the same rotation.
    principal_distance, flipped_distance = (
        np.abs((principal[1:] - previous[:-1] + 180) % 360 - 180).sum(-1)
        for previous in (principal, flipped)
    )
    is_flipped = np.pad(flipped_distance < principal_distance, ((1, 0), (0, 0))).cumsum(0) % 2
    return torch.from_numpy(
        np.unwrap(np.where(is_flipped[..., None], flipped, principal), period=360, axis=0)
    )


def compute_official_angles(sampled: Motion) -> Tensor:
    """`compute_euler_degrees` at 15 fps, for the result of `BeatProtocol.sample_motion`."""
    return compute_euler_degrees(sampled)[:: round(sampled.fps / FPS)]


def unfold_angle_windows(angles: Tensor) -> Tensor:
    """(frames, joints, 3) -> (windows, channels, 34)."""
    channels = angles.flatten(1)
    if len(channels) < WINDOW_FRAMES:
        return channels.new_zeros(0, channels.shape[1], WINDOW_FRAMES)
    return channels.unfold(0, WINDOW_FRAMES, _WINDOW_STRIDE)


class BeatProtocol:
    """The protocol of BEAT's code. `Beat2Protocol` has the same attributes and methods.

    `caveat` states why the results differ from the official code's, and is empty if they do not.
    `ridge` is added to both covariances' diagonals inside FGD's matrix square root.
    """

    fps, ridge, title = FPS, 0.0, "BEAT"

    def __init__(self, skeleton: Skeleton):
        self.joints = select_joints(skeleton, "semgest")
        elbow = self.joints.index(find_anatomy(skeleton).arms[1].middle)
        self.caveat = (
            "FGD, diversity and SRGR are approximate: Euler angles are reconstructed from "
            "rotations, and a forearm's angles may be unwrapped differently than in the file."
        )
        self._beat_joints = {"beat_alignment": _OFFICIAL_WRIST_INDEX, "beat_alignment_elbow": elbow}
        if not is_beat_skeleton(skeleton):
            self._beat_joints = {"beat_alignment": elbow}
            self.caveat = (
                "This is not BEAT's skeleton, so BEAT's formulas use the upper body and the right "
                "elbow, and the results are not comparable with published ones."
            )

    def sample_motion(self, motion: Motion, seconds: float) -> Motion:
        """Sample the first `seconds` as the official loader does, for `extract_values` and FGD."""
        # At the recorded frame rate, the official code samples frames 1, 9, 17 and so on.
        aligned = motion[1:] if round(motion.fps) == _RECORDED_FPS else motion
        fps = FPS * max(round(motion.fps / FPS), 1)  # Unwrapping needs the intermediate frames.
        return aligned.resample(fps, fps * max(math.floor(seconds + 1e-6), 1))

    def extract_values(self, sampled: Motion, betas: Sequence[float]) -> Tensor:
        """(frames, joints, 3): the angles (in BEAT2, positions) that the metrics compare."""
        return compute_official_angles(sampled)

    def detect_audio_beats(self, audio: np.ndarray, motion_frames: int) -> np.ndarray:
        """Return beat times in a take's full `audio`, in seconds on `compute_terms`' time axis."""
        samples = audio[
            _START_SECONDS * SAMPLE_RATE : min(motion_frames // FPS, _END_SECONDS) * SAMPLE_RATE
        ]
        if not len(samples):
            return np.zeros(0)
        # `pad_mode` and `fmax` are librosa 0.8's defaults, which leave some mel bands empty.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            strength = librosa.onset.onset_strength(
                y=samples, sr=SAMPLE_RATE, fmax=_ASSUMED_SAMPLE_RATE / 2, pad_mode="reflect"
            )
        onsets = librosa.onset.onset_detect(onset_envelope=strength, sr=_ASSUMED_SAMPLE_RATE)
        if not len(onsets):
            return np.zeros(0)
        rms = librosa.feature.rms(S=np.abs(librosa.stft(samples, pad_mode="reflect")))[0]
        return librosa.onset.onset_backtrack(onsets, rms) * _HOP_LENGTH / _ASSUMED_SAMPLE_RATE

    def compute_terms(
        self, values: Tensor, real_values: Tensor, beats: np.ndarray, semantic_scores: Tensor
    ) -> Tensors:
        """Return terms by metric key. `semantic_scores` is (frames,), or empty without labels."""
        windows = unfold_angle_windows(values)
        is_close = (values - real_values).abs().sum(-1) < _SRGR_THRESHOLD_DEGREES
        terms = {
            "diversity": make_mean_terms(
                (windows - windows.mean((0, 2), keepdim=True)).abs().sum(1).mean(1)
            ),
            "srgr": compute_srgr_terms(is_close, semantic_scores),
        }
        for key, joint in self._beat_joints.items() if len(beats) else ():
            speed = torch.diff(values[:, joint], dim=0).norm(dim=-1)
            minima = find_speed_minima(speed[_START_SECONDS * FPS : _END_SECONDS * FPS], 2)
            terms[key] = make_mean_terms(
                compute_beat_alignment(beats, minima / FPS), 1 / len(beats)
            )
        return terms
