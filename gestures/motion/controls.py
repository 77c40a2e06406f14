"""Post-processing options for generated motion, shared by the CLI, Python and HTTP APIs."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor

from gestures.common.settings import Settings
from gestures.motion import rotations
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion, check_fps
from gestures.motion.joint_sets import JointSelection, select_joints
from gestures.motion.skeleton import Skeleton

MAX_INTENSITY = 3


class Controls(Settings):
    """Construct with `Controls.parse`, which raises `InputError` for an invalid value."""

    intensity: float = Field(default=1.0, ge=0, le=MAX_INTENSITY)  # 0 gives the rest pose.
    # Joint sets and joints to animate: a list, or comma-separated.
    joints: JointSelection | None = None
    in_place: bool = False  # Fixes the hips and the legs at the rest pose.
    fps: float | None = None
    smooth: bool | None = None

    @field_validator("joints", mode="before")
    @classmethod
    def _split_joint_names(cls, joints: Any) -> Any:
        if isinstance(joints, str):
            names = tuple(filter(None, map(str.strip, joints.split(","))))
            return names[0] if len(names) == 1 else names or None
        return joints

    @field_validator("fps")
    @classmethod
    def _check_fps(cls, fps: float | None) -> float | None:
        if fps is not None:
            check_fps(fps)
        return fps

    def apply(self, motion: Motion, rest: Motion) -> Motion:
        """Apply `intensity`, `joints` and `in_place` relative to the one-frame pose `rest`.

        Frames are processed independently, so streamed chunks equal the result for the whole clip.
        """
        local_rotations, translations = motion.rotations, motion.translations
        if self.intensity != 1:
            local_rotations = rotations.slerp(
                rest.rotations, local_rotations, torch.tensor([self.intensity])
            )
            translations = torch.lerp(rest.translations, translations, self.intensity)
        if self.joints is not None or self.in_place:
            is_animated = _get_animated_mask(motion.skeleton, self.joints, self.in_place)
            local_rotations = torch.where(is_animated, local_rotations, rest.rotations)
            translations = torch.where(
                is_animated[motion.skeleton.translating_joints], translations, rest.translations
            )
        return replace(motion, rotations=local_rotations, translations=translations)


@lru_cache(maxsize=64)
def _get_animated_mask(skeleton: Skeleton, joints: JointSelection | None, in_place: bool) -> Tensor:
    """Return a (joints, 1) bool mask of the joints that stay animated."""
    anatomy = find_anatomy(skeleton)
    is_animated = torch.full([len(skeleton.joints), 1], joints is None)
    if joints is not None:
        is_animated[select_joints(skeleton, joints)] = True
    if in_place:
        # Fixing only the root would leave the legs stepping in place.
        for leg in anatomy.legs:
            is_animated[[*skeleton.get_subtree(leg.root), *skeleton.get_ancestors(leg.root)]] = (
                False
            )
        is_animated[anatomy.hips] = False
    is_animated[skeleton.get_ancestors(anatomy.hips)] = bool(is_animated[anatomy.hips])
    return is_animated
