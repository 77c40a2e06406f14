"""`Motion`, an animation clip of a skeleton, and the limits on its size."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from gestures.common.errors import InputError
from gestures.motion import rotations
from gestures.motion.skeleton import Skeleton, compute_forward_kinematics

MAX_FPS = 1000
MAX_FRAMES = 10_800_000  # Three hours at the highest rate.
MAX_JOINT_FRAMES = 100_000_000  # Frames × joints: three hours of 75 joints at 120 fps.
COMMON_FRAME_RATES = (15, 20, 24, 25, 30, 48, 50, 60, 90, 100, 120, 240)
_FRAMES_PER_BLOCK = 2048


def count_frames(seconds: float | Fraction, fps: float) -> int:
    """ceil(seconds × fps), ignoring the rounding error of a float product."""
    return math.ceil(seconds * fps - 1e-7)


def split_frame_blocks(total_frames: int) -> list[slice]:
    """Return slices of `_FRAMES_PER_BLOCK` frames, to bound the size of temporary tensors."""
    return [
        slice(start, start + _FRAMES_PER_BLOCK)
        for start in range(0, total_frames, _FRAMES_PER_BLOCK)
    ]


def check_fps(fps: float) -> None:
    if not 1 <= fps <= MAX_FPS:
        raise InputError(f"the frame rate must be between 1 and {MAX_FPS}, not {fps:g}")


def check_frame_count(total_frames: int, skeleton: Skeleton) -> None:
    """Check the size limit. Call this before allocating a resampled or retargeted clip."""
    joint_count = len(skeleton.joints)
    if total_frames > (max_frames := min(MAX_FRAMES, MAX_JOINT_FRAMES // joint_count)):
        raise InputError(
            f"the motion would have {total_frames:,} frames, "
            f"and the limit for {joint_count} joints is {max_frames:,}; "
            "lower the frame rate, or split the input"
        )


@dataclass(frozen=True, eq=False)
class Motion:
    """An animation clip in metres, Y up. Frame *n* is sampled at time *n* / `fps`."""

    skeleton: Skeleton
    rotations: Tensor  # (frames, joints, 4) parent-relative XYZW quaternions
    translations: Tensor  # (frames, translating joints, 3); replaces those joints' offsets
    fps: float

    def __len__(self) -> int:
        return len(self.rotations)

    def __getitem__(self, frames: slice) -> Motion:
        return replace(
            self, rotations=self.rotations[frames], translations=self.translations[frames]
        )

    @property
    def seconds(self) -> float:
        return len(self) / self.fps

    def compute_offsets(self) -> Tensor:
        """Return (frames, joints, 3) joint translations in the parent's coordinate frame."""
        offsets = self.skeleton.offsets.repeat(len(self), 1, 1)
        offsets[:, self.skeleton.translating_joints] = self.translations
        return offsets

    def positions(self) -> Tensor:
        """Return (frames, joints, 3) world-space joint positions."""
        return compute_forward_kinematics(self.skeleton, self.rotations, self.compute_offsets())

    def subsample(self, target_frames: int = 64) -> Motion:
        """Return about `target_frames` evenly spaced frames, for cheap pose statistics."""
        stride = max(1, len(self) // target_frames)
        return replace(self[::stride], fps=self.fps / stride)

    def rotate(self, rotation: Tensor) -> Motion:
        """Rotate the clip about the origin by the (4,) quaternion `rotation`."""
        local_rotations, translations = self.rotations.clone(), self.translations.clone()
        local_rotations[:, 0] = rotations.multiply(rotation, local_rotations[:, 0])
        translations[:, 0] = rotations.rotate(rotation, translations[:, 0])
        return replace(self, rotations=local_rotations, translations=translations)

    def resample(self, fps: float, output_frames: int | None = None) -> Motion:
        """Resample to `fps`. By default, `output_frames` preserves the duration."""
        check_fps(fps)
        output_frames = count_frames(self.seconds, fps) if output_frames is None else output_frames
        if fps == self.fps and output_frames <= len(self):
            return self[:output_frames]
        check_frame_count(output_frames, self.skeleton)
        source_frames = (torch.arange(output_frames, dtype=torch.float64) * self.fps / fps).clamp(
            max=len(self) - 1
        )
        lower, upper, weight = (
            source_frames.floor().long(),
            source_frames.ceil().long(),
            source_frames.frac().float()[:, None, None],
        )
        local_rotations = self.rotations[lower]
        for block in split_frame_blocks(output_frames if weight.any() else 0):
            endpoints = self.rotations[lower[block]], self.rotations[upper[block]]
            local_rotations[block] = rotations.slerp(*endpoints, weight[block])
        translations = torch.lerp(self.translations[lower], self.translations[upper], weight)
        return Motion(self.skeleton, local_rotations, translations, fps)


def concatenate_clips(clips: list[Motion]) -> Motion:
    """Concatenate clips that have the same skeleton and frame rate."""
    return replace(
        clips[0],
        rotations=torch.cat([clip.rotations for clip in clips]),
        translations=torch.cat([clip.translations for clip in clips]),
    )
