"""Computes the VRM T-pose of a humanoid, for any rest pose and any joint axes.

The T-pose is the reference for retargeting: upright and facing +Z, legs straight down, arms and
fingers along X, palms down. The spine, head, collars and feet keep their rest orientation.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from gestures.common.errors import InputError
from gestures.motion import kinematics, rotations
from gestures.motion.clip import Motion
from gestures.motion.retargeting.bone_search import find_bones
from gestures.motion.retargeting.bones import (
    ARM,
    FINGERS,
    LEG,
    SIDES,
    BoneIndices,
    get_knuckle_joints,
)
from gestures.motion.skeleton import Skeleton, compute_forward_kinematics

_X, _Y, _Z = np.eye(3)
_AXES = np.concatenate([np.eye(3), -np.eye(3)])
_AXIS_ALIGNED_ROTATIONS = np.array(
    [[x, y, np.cross(x, y)] for x, y in itertools.product(_AXES, _AXES) if not x @ y]
)
_LEG_TO_ARM_RATIO = 1.55
_TOE_HEIGHT, _ANKLE_HEIGHT = 0.02, 0.08  # Height above the sole, in leg lengths.
_MAX_STANCE_ANGLE = math.radians(15)  # Above this angle, the feet rotate with the legs.


@dataclass(frozen=True, eq=False)
class TPose:
    rest: Motion  # One frame. Joints that are not humanoid bones keep this pose.
    bones: BoneIndices
    joint_rotations: Tensor  # (joints, 4) world rotations
    # (joints, 3) metres, with the hips above the origin and the soles at y = 0
    joint_positions: Tensor
    leg_length: float  # Hip-to-ankle distance in metres; the unit of body size.
    ground_origin: Tensor  # (3,) default floor position, midway between the ankles
    heading: Tensor  # (4,) rotation from +Z to the default forward direction

    @property
    def skeleton(self) -> Skeleton:
        return self.rest.skeleton

    @cached_property
    def root_motion_joint(self) -> int:
        """The joint that positions the body: the hips or their nearest translating ancestor."""
        chain = (self.bones["hips"], *self.skeleton.get_ancestors(self.bones["hips"]))
        return next(joint for joint in chain if joint in self.skeleton.translating_joints)

    @cached_property
    def _leg_skeleton(self) -> tuple[Skeleton, list[int], list[int]]:
        """The root-to-feet skeleton, its indices in the full skeleton, and its contact joints."""
        contact_joints = _get_contact_joints(self.bones)
        joint_indices = kinematics.include_ancestors(self.skeleton, contact_joints)
        return (
            kinematics.prune_skeleton(self.skeleton, joint_indices),
            joint_indices,
            [joint_indices.index(j) for j in contact_joints],
        )

    def compute_support_points(self, motion: Motion) -> Tensor:
        """Return the (frames, 3) midpoint of the ankles, at the height of the lower sole."""
        leg_skeleton, joint_indices, contact_joints = self._leg_skeleton
        joint_positions = compute_forward_kinematics(
            leg_skeleton,
            motion.rotations[:, joint_indices],
            motion.compute_offsets()[:, joint_indices],
        )
        x, y, z = joint_positions[:, contact_joints].unbind(-1)
        sole_heights = y - self.joint_positions[joint_indices][contact_joints, 1]
        return torch.stack([x[:, :2].mean(1), sole_heights.amin(1), z[:, :2].mean(1)], 1)


def _get_contact_joints(bones: BoneIndices) -> list[int]:
    """Return the ankles and then the toes, or the hips if the skeleton has no legs."""
    feet = (side + part for part in ("Foot", "Toes") for side in SIDES)
    return [bones[bone] for bone in feet if bone in bones] or [bones["hips"]]


def compute_t_pose(motion: Motion, bones: BoneIndices | None = None) -> TPose:
    """Return the T-pose of `motion.skeleton`.

    The frames are used only if the skeleton's offsets do not form a standing pose.
    """
    skeleton = motion.skeleton
    matched_bones, rest_t_pose = _compute_rest_t_pose(
        skeleton, tuple(bones.items()) if bones else None
    )
    if rest_t_pose:
        return rest_t_pose
    pose = (
        kinematics.compute_mean_pose(motion) if len(motion) else kinematics.make_zero_pose(skeleton)
    )
    return _solve_t_pose(pose, matched_bones, is_rest=False)


@lru_cache(maxsize=32)
def _compute_rest_t_pose(
    skeleton: Skeleton, bone_items: tuple[tuple[str, int], ...] | None
) -> tuple[BoneIndices, TPose | None]:
    bones = dict(bone_items) if bone_items else find_bones(skeleton, by_shape=True)
    pose = kinematics.make_zero_pose(skeleton)
    is_standing = _is_standing(pose.positions()[0].double().numpy(), bones)
    return bones, _solve_t_pose(pose, bones, is_rest=True) if is_standing else None


def compute_scene_t_pose(skeleton: Skeleton, bones: BoneIndices) -> TPose:
    """Return a T-pose that preserves a character's floor height, position and heading."""
    rest = kinematics.make_zero_pose(skeleton)
    pose, positions = _solve_t_pose(rest, bones, is_rest=True), rest.positions()[0]
    axes = _compute_body_axes(positions.double().numpy(), bones)
    if axes[1] @ _Y < 1:  # The rest pose is not upright, so it defines no floor or heading.
        return pose
    contact_joints = _get_contact_joints(bones)
    floor_height = float(
        positions[contact_joints, 1].min() - pose.joint_positions[contact_joints, 1].min()
    )
    ground_origin, joint_positions = (
        positions[contact_joints[:2]].mean(0),
        pose.joint_positions.clone(),
    )
    # Prefer the file's y = 0 to the estimated sole height.
    if abs(floor_height) < 0.2 * pose.leg_length and len(contact_joints) > 1:
        joint_positions[:, 1], floor_height = joint_positions[:, 1] + floor_height, 0.0
    ground_origin[1] = floor_height
    return replace(
        pose,
        joint_positions=joint_positions,
        ground_origin=ground_origin,
        heading=kinematics.from_matrix(torch.from_numpy(axes.T)[None])[0],
    )


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / max(math.hypot(*vector), 1e-12)


def _compute_swing(
    start: np.ndarray, end: np.ndarray, fallback_axis: np.ndarray = _Z
) -> np.ndarray:
    """Return the shortest rotation from `start` to `end`.

    If they are opposite, it is 180° about `fallback_axis`.
    """
    bisector = _normalize_vector(start) + end
    if not start.any():
        return np.eye(3)
    if bisector @ bisector < 1e-10:
        fallback_axis = _normalize_vector(fallback_axis - (fallback_axis @ end) * end)
        return 2 * np.outer(fallback_axis, fallback_axis) - np.eye(3)
    bisector = _normalize_vector(bisector)
    return (np.eye(3) - 2 * np.outer(end, end)) @ (np.eye(3) - 2 * np.outer(bisector, bisector))


def _get_pair_positions(positions: np.ndarray, bones: BoneIndices, part: str) -> np.ndarray:
    """Return (2, 3) left and right positions of `part`, or of the hips if it is missing."""
    return positions[[bones.get(side + part, bones["hips"]) for side in SIDES]]


def _is_standing(positions: np.ndarray, bones: BoneIndices) -> bool:
    """Return False for rigs that align every bone with one axis and pose the body per frame."""
    shoulders, hands, hips, feet = (
        _get_pair_positions(positions, bones, part)
        for part in ("UpperArm", "Hand", "UpperLeg", "Foot")
    )
    up, left = (
        _normalize_vector((shoulders - hips).mean(0)),
        _normalize_vector(shoulders[0] - shoulders[1]),
    )
    arms = np.array([_normalize_vector(arm) for arm in hands - shoulders])
    legs_point_down = "leftFoot" not in bones or (
        all(_normalize_vector(leg) @ up < -0.7 for leg in feet - hips)
        and _normalize_vector(hips[0] - hips[1]) @ left > 0.7
    )
    arms_spread = (arms @ up < 0.7).all() and (arms @ left * [1, -1] > -0.3).all()
    return bool(legs_point_down and arms_spread and arms.any())


def _compute_body_axes(positions: np.ndarray, bones: BoneIndices) -> np.ndarray:
    """Return rows for the body's left, up and forward, snapped to nearby coordinate axes."""

    def snap_to_axis(vector: np.ndarray, max_degrees: float) -> np.ndarray:
        axis = _AXES[(_AXES @ vector).argmax()]
        return axis if axis @ vector > math.cos(math.radians(max_degrees)) else vector

    shoulders, hips, feet = (
        _get_pair_positions(positions, bones, part) for part in ("UpperArm", "UpperLeg", "Foot")
    )
    up = snap_to_axis(_normalize_vector((shoulders - feet).mean(0)), 25)
    lateral = (shoulders + hips)[0] - (shoulders + hips)[1]
    left = snap_to_axis(_normalize_vector(lateral - (lateral @ up) * up), 4)
    left = _normalize_vector(left - (left @ up) * up)
    axes = np.stack([left, up, np.cross(left, up)])
    if np.linalg.det(axes) < 0.5:
        raise InputError("the skeleton is degenerate: its shoulders, hips and feet are collinear")
    return axes


def _solve_t_pose(pose: Motion, bones: BoneIndices, is_rest: bool) -> TPose:
    skeleton = pose.skeleton
    positions = pose.positions()[0].double().numpy()
    global_rotations = kinematics.compute_world_rotations(skeleton.parents, pose.rotations[0])
    axes = rotations.to_matrix(global_rotations).double().numpy()
    # Per-joint rotation from `pose` to the T-pose.
    corrections = np.tile(np.eye(3), (len(positions), 1, 1))

    def rotate_subtree(bone: str, matrix: np.ndarray) -> None:
        subtree = skeleton.get_subtree(bones[bone])
        corrections[subtree] = matrix @ corrections[subtree]

    def compute_bone_vector(bone: str, end: np.ndarray) -> np.ndarray:
        return corrections[bones[bone]] @ (end - positions[bones[bone]])

    def snap_rotation(bone: str) -> None:
        """Snap to the axes: a rig without a rest pose is axis-aligned only in the T-pose."""
        if not is_rest and bone in bones:
            orientation = corrections[bones[bone]] @ axes[bones[bone]]
            traces = (_AXIS_ALIGNED_ROTATIONS * orientation).sum((1, 2))
            if traces.max() > 1 + 2 * math.cos(math.radians(40)):
                rotate_subtree(bone, _AXIS_ALIGNED_ROTATIONS[traces.argmax()] @ orientation.T)

    def align_chain(chain: list[str], direction: np.ndarray, is_limb: bool = True) -> None:
        for bone, child_bone in itertools.pairwise(bone for bone in chain if bone in bones):
            end = positions[bones[child_bone]]
            rotate_subtree(bone, _compute_swing(compute_bone_vector(bone, end), direction))
            if is_limb and not is_rest:
                snap_rotation(bone)
                rotate_subtree(bone, _compute_swing(compute_bone_vector(bone, end), direction))

    body_axes = _compute_body_axes(positions, bones)
    rotate_subtree("hips", body_axes)
    for bone in ("hips", "spine", "chest", "upperChest", "neck", "head"):
        snap_rotation(bone)
    for side, outward in zip(SIDES, (_X, -_X), strict=True):
        snap_rotation(f"{side}Shoulder")
        align_chain([side + part for part in ARM], outward)
        hand = f"{side}Hand"
        snap_rotation(hand)
        if len(knuckles := positions[get_knuckle_joints(bones, side)]):
            knuckle_center = knuckles[1] if len(knuckles) == 4 else knuckles.mean(0)
            rotate_subtree(hand, _compute_swing(compute_bone_vector(hand, knuckle_center), outward))
            lateral = corrections[bones[hand]] @ (knuckles[0] - knuckles[-1]) * [0, 1, 1]
            # Roll the forearm to orient the palm.
            rotate_subtree(f"{side}LowerArm", _compute_swing(lateral, _Z, fallback_axis=_X))
        for finger, parts in FINGERS.items():
            direction = _normalize_vector(outward + _Z) if finger == "Thumb" else outward
            align_chain([side + part for part in parts], direction, is_limb=False)
        if (foot := f"{side}Foot") in bones:
            leg_direction = _normalize_vector(
                compute_bone_vector(f"{side}UpperLeg", positions[bones[foot]])
            )
            align_chain([side + part for part in LEG], -_Y)
            if not is_rest or abs(leg_direction[0]) < math.sin(_MAX_STANCE_ANGLE):
                rotate_subtree(foot, body_axes @ corrections[bones[foot]].T)

    joint_positions = positions.copy()
    for joint, parent in enumerate(skeleton.parents[1:], start=1):
        joint_positions[joint] = joint_positions[parent] + corrections[parent] @ (
            positions[joint] - positions[parent]
        )
    leg_length, sole_height = _estimate_leg_and_sole(joint_positions, bones)
    joint_positions -= joint_positions[bones["hips"]] * [1, 0, 1] + sole_height * _Y
    ground_origin = joint_positions[_get_contact_joints(bones)[:2]].mean(0) * [1, 0, 1]
    return TPose(
        rest=pose,
        bones=bones,
        joint_rotations=kinematics.from_matrix(torch.from_numpy(corrections @ axes)),
        joint_positions=torch.from_numpy(joint_positions).float(),
        leg_length=leg_length,
        ground_origin=torch.from_numpy(ground_origin).float(),
        heading=rotations.make_identity(),
    )


def _estimate_leg_and_sole(joint_positions: np.ndarray, bones: BoneIndices) -> tuple[float, float]:
    """Estimate the leg length and the sole height, in metres, from (joints, 3) positions."""
    hip, ankle, shoulder, wrist = (
        _get_pair_positions(joint_positions, bones, part)
        for part in ("UpperLeg", "Foot", "UpperArm", "Hand")
    )
    has_legs = "leftFoot" in bones
    lengths = np.linalg.norm(
        hip - ankle if has_legs else _LEG_TO_ARM_RATIO * (shoulder - wrist), axis=1
    )
    if not 1e-6 < (leg_length := float(lengths.mean())) < 1e6:
        raise InputError(
            f"the skeleton's limb length must be between 1e-6 and 1e6 m, not {leg_length:g}"
        )
    if not has_legs:
        return leg_length, hip[0, 1] - (1 + _ANKLE_HEIGHT) * leg_length
    contact_joints = _get_contact_joints(bones)
    clearance = _TOE_HEIGHT if len(contact_joints) > 2 else _ANKLE_HEIGHT
    return leg_length, joint_positions[contact_joints, 1].min() - clearance * leg_length
