"""Converts a recording to a dataset's skeleton, so that equal rotations give equal poses."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gestures.common.errors import InputError
from gestures.motion import rotations
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion
from gestures.motion.skeleton import Skeleton

# Short bones vary in direction between performers; limbs follow the rest pose's axes in all.
_LIMB_TOLERANCE = math.radians(1)
_BONE_TOLERANCE = math.radians(25)
HEADING_TOLERANCE = math.radians(45)


def estimate_heading(motion: Motion) -> float:
    """Return the mean heading: the yaw of the body in radians, where zero faces +Z."""
    left, right = (arm.upper for arm in find_anatomy(motion.skeleton).arms)
    positions = motion.subsample().positions().mean(0)
    x, _, z = (positions[left] - positions[right]).tolist()
    return math.atan2(-z, x)


def conform_motion(
    motion: Motion, skeleton: Skeleton, heading: float, notify: Callable[[str], None]
) -> Motion:
    """Convert `motion` to the joints and rest pose of `skeleton`, approximately at `heading`."""
    source = motion.skeleton
    if mismatched_names := set(source.names) ^ set(skeleton.names):
        raise InputError(
            f"its joints differ from the data set's: {', '.join(sorted(mismatched_names)[:4])}"
        )
    source_indices = source.get_joint_indices(skeleton.names)
    if [source.parents[joint] for joint in source_indices[1:]] != [
        source_indices[parent] for parent in skeleton.parents[1:]
    ]:
        raise InputError("its joint hierarchy differs from the data set's")
    local_rotations = (
        motion.rotations
        if source_indices == sorted(source_indices)
        else motion.rotations[:, source_indices]
    )
    offsets = source.offsets[source_indices]
    translations = motion.translations
    if [
        source_indices[joint] for joint in skeleton.translating_joints
    ] != source.translating_joints:
        translations = motion.compute_offsets()[:, source_indices][:, skeleton.translating_joints]

    if has_different_rest_pose(skeleton, offsets):
        alignment = _compute_rest_alignment(skeleton, offsets)
        parent_inverse = rotations.invert(
            torch.cat([rotations.make_identity(1), alignment[list(skeleton.parents[1:])]])
        )
        local_rotations = rotations.multiply(
            rotations.multiply(parent_inverse, local_rotations), alignment
        )
        translations = rotations.rotate(parent_inverse[skeleton.translating_joints], translations)
        offsets = rotations.rotate(parent_inverse, offsets)
        notify("its rest pose differs from the data set's, and its rotations were converted")
    anatomy = find_anatomy(skeleton)
    # Use the dataset's bone lengths, and preserve animated translation relative to them.
    offset_deltas = offsets - skeleton.offsets
    offset_deltas[[anatomy.hips, *skeleton.get_ancestors(anatomy.hips)]] = 0
    translations = translations - offset_deltas[skeleton.translating_joints]
    conformed = Motion(skeleton, local_rotations, translations, motion.fps)

    yaw = math.remainder(heading - estimate_heading(conformed), math.tau)
    if abs(yaw) > HEADING_TOLERANCE:
        notify(f"it was rotated by {math.degrees(yaw):.0f}° to match the data set's heading")
        return conformed.rotate(rotations.from_expmap(torch.tensor([0.0, yaw, 0.0])))
    return conformed


def has_different_rest_pose(skeleton: Skeleton, offsets: Tensor) -> bool:
    """Return whether (joints, 3) `offsets` differ in direction from `skeleton.offsets`."""
    anatomy = find_anatomy(skeleton)
    tolerance = torch.full([len(offsets)], _BONE_TOLERANCE)
    tolerance[[j for limb in anatomy.arms + anatomy.legs for j in (limb.middle, limb.end)]] = (
        _LIMB_TOLERANCE
    )
    # These offsets position the body; they are not bones.
    tolerance[[anatomy.hips, *skeleton.get_ancestors(anatomy.hips)]] = math.pi
    angles = torch.atan2(
        torch.linalg.cross(offsets, skeleton.offsets).norm(dim=-1),
        (offsets * skeleton.offsets).sum(-1),
    )
    return bool(((angles > tolerance) & (offsets.norm(dim=-1) > 0.005)).any())


def _compute_rest_alignment(skeleton: Skeleton, offsets: Tensor) -> Tensor:
    """Return (joints, 4) rotations that align the bones of `skeleton` with `offsets`."""
    from scipy.spatial.transform import Rotation  # Slow to import, and rarely needed.

    reference_directions, source_directions = (
        torch.nn.functional.normalize(bones.double(), dim=-1).numpy()
        for bones in (skeleton.offsets, offsets)
    )
    joint_rotations: list[Rotation] = []
    for parent, children in zip(skeleton.parents, skeleton.children, strict=True):
        # One bone leaves the twist undetermined; a small weight on the parent's rotation fixes it.
        parent_axes = joint_rotations[parent].as_matrix().T if parent >= 0 else np.eye(3)
        rotation = Rotation.align_vectors(
            np.concatenate([source_directions[children], parent_axes]),
            np.concatenate([reference_directions[children], np.eye(3)]),
            weights=[1.0] * len(children) + [1e-5, 2e-5, 1e-5],
        )[0]
        joint_rotations.append(rotation)
    return torch.from_numpy(np.stack([rotation.as_quat() for rotation in joint_rotations])).float()
