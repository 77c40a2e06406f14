"""Transfers motion between humanoids through their T-poses.

Each target bone receives its source bone's world rotation relative to the T-pose. Limbs therefore
have the same directions on both bodies, and the rotation of a bone that the target lacks is
absorbed by the adjacent bones.
"""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from gestures.motion import kinematics, rotations
from gestures.motion.clip import Motion, check_frame_count, concatenate_clips, split_frame_blocks
from gestures.motion.retargeting.bones import (
    BONE_PARENTS,
    LEG,
    SIDES,
    SPINE,
    find_nearest_bone,
    get_knuckle_joints,
)
from gestures.motion.retargeting.t_pose import TPose, compute_t_pose
from gestures.motion.skeleton import Joint, Skeleton, Vector

# In leg lengths. Captured feet deviate this far from the floor while in contact.
_FLOOR_TOLERANCE = 0.06

# Bones that VRM requires, added if missing. Offsets are from the parent bone, in leg lengths.
_DEFAULT_BONE_OFFSETS = {
    "spine": (0, 0.05, 0),
    "head": (0, 0.25, 0),
    **{
        side + part: offset
        for side, x in zip(SIDES, (0.1, -0.1), strict=True)
        for part, offset in zip(LEG, ((x, 0, 0), (0, -0.5, 0), (0, -0.5, 0)), strict=True)
    },
}


def transfer_motion(motion: Motion, source: TPose, target: TPose) -> Motion:
    """Retarget `motion` from the T-pose `source` to `target`, with the feet on the floor."""
    if not len(motion):
        return replace(target.rest[:0], fps=motion.fps)
    check_frame_count(len(motion), target.skeleton)
    # Tracking the feet instead of the hips keeps them planted when the proportions differ.
    support_points = (
        source.compute_support_points(motion) - source.ground_origin
    ) / source.leg_length
    support_points[:, 1] = (
        support_points[:, 1] - _estimate_floor_height(support_points) - _FLOOR_TOLERANCE
    ).clamp_min(0)
    support_points = target.ground_origin + rotations.rotate(
        target.heading, support_points * target.leg_length
    )
    return concatenate_clips(
        [
            _translate_to_support(
                _transfer_rotations(motion[block], source, target), target, support_points[block]
            )
            for block in split_frame_blocks(len(motion))
        ]
    )


def _estimate_floor_height(support_points: Tensor) -> Tensor:
    """Estimate the floor height, which varies by file, as the lower quartile of foot height."""
    return support_points[:, 1].quantile(0.25)


def _transfer_rotations(motion: Motion, source: TPose, target: TPose) -> Motion:
    bones, joints = list(target.bones), list(target.bones.values())
    # The top spine bone is the parent of the shoulders, so it always follows `upperChest`.
    top_spine_bone = find_nearest_bone(SPINE[-1], target.bones)
    source_bones = (
        SPINE[-1] if bone == top_spine_bone and top_spine_bone in SPINE else bone for bone in bones
    )
    source_joints = [
        source.bones[find_nearest_bone(bone, source.bones) or "hips"] for bone in source_bones
    ]
    global_rotations = kinematics.compute_world_rotations(motion.skeleton.parents, motion.rotations)
    world_deltas = rotations.multiply(
        global_rotations[:, source_joints], rotations.invert(source.joint_rotations[source_joints])
    )
    for side in SIDES:
        hand_index = bones.index(f"{side}Hand")
        world_deltas[:, hand_index] = _correct_palm_roll(
            world_deltas[:, hand_index], global_rotations, source, side
        )
    # The source has no legs, so keep the target's legs vertical.
    if "leftFoot" not in source.bones:
        leg_indices = [index for index, bone in enumerate(bones) if bone.endswith((*LEG, "Toes"))]
        yaw_only = (
            world_deltas[:, :1] * torch.tensor([0, 1, 0, 1]) + 1e-6 * rotations.make_identity()
        )
        world_deltas[:, leg_indices] = torch.nn.functional.normalize(yaw_only, dim=-1)

    parent_indices = [bones.index("hips")] + [
        next(joints.index(j) for j in target.skeleton.get_ancestors(joint) if j in joints)
        for joint in joints[1:]
    ]
    local_deltas = rotations.multiply(
        rotations.invert(world_deltas[:, parent_indices]), world_deltas
    )
    local_deltas[:, 0] = rotations.multiply(target.heading, world_deltas[:, 0])
    t_pose_inverse = rotations.invert(target.joint_rotations)
    local_rotations = target.rest.rotations.repeat(len(motion), 1, 1)
    local_rotations[:, joints] = kinematics.change_basis(
        local_deltas,
        kinematics.gather_parent_values(target.skeleton.parents, t_pose_inverse)[joints],
        t_pose_inverse[joints],
    )
    translations = target.rest.translations.repeat(len(motion), 1, 1)
    return Motion(target.skeleton, local_rotations, translations, motion.fps)


def _correct_palm_roll(
    hand_rotations: Tensor, global_rotations: Tensor, source: TPose, side: str
) -> Tensor:
    """Add the roll of metacarpal joints, as in BEAT, to (frames, 4) `hand_rotations`."""
    skeleton, wrist = source.skeleton, source.bones[f"{side}Hand"]
    chains = [
        [*kinematics.get_joints_between(skeleton, wrist, j), j]
        for j in get_knuckle_joints(source.bones, side)
    ]
    if len(chains) < 2 or len(chains[0] + chains[-1]) == 2:
        return hand_rotations
    first_knuckle, last_knuckle = (
        rotations.rotate(global_rotations[:, [wrist, *chain[:-1]]], skeleton.offsets[chain]).sum(1)
        for chain in (chains[0], chains[-1])
    )
    _, y, z = rotations.rotate(
        rotations.invert(hand_rotations), first_knuckle - last_knuckle
    ).unbind(1)
    roll = torch.atan2(-y, z)[:, None] * torch.tensor([1, 0, 0])
    return rotations.multiply(hand_rotations, rotations.from_expmap(roll))


def _translate_to_support(motion: Motion, pose: TPose, support_points: Tensor) -> Motion:
    """Translate `motion` in place so that its support points equal (frames, 3) `support_points`."""
    parent_rotations = kinematics.gather_parent_values(pose.skeleton.parents, pose.joint_rotations)[
        pose.root_motion_joint
    ]
    shift = rotations.rotate(
        rotations.invert(parent_rotations), support_points - pose.compute_support_points(motion)
    )
    motion.translations[:, pose.skeleton.translating_joints.index(pose.root_motion_joint)] += shift
    return motion


def to_humanoid(motion: Motion, reference_pose: Motion | None = None) -> Motion:
    """Retarget `motion` to a T-pose skeleton whose joints are the VRM bones.

    For streamed chunks, pass one `reference_pose`, such as the model's rest pose. It determines the
    T-pose of a rig whose offsets do not form a body pose.
    """
    source = (
        compute_t_pose(motion) if reference_pose is None else _get_cached_t_pose(reference_pose)
    )
    return transfer_motion(motion, source, build_humanoid(source))


_get_cached_t_pose = lru_cache(maxsize=32)(compute_t_pose)


@lru_cache(maxsize=32)
def build_humanoid(pose: TPose, omitted_bone: str | None = None) -> TPose:
    """Return a humanoid with the proportions of `pose`, only VRM bones, and a T-pose at rest."""
    bone_positions: dict[str, Tensor] = {}
    joints = []
    for bone in BONE_PARENTS:
        parent = find_nearest_bone(BONE_PARENTS[bone], bone_positions)
        parent_position = bone_positions[parent] if parent else torch.zeros(3)
        if bone in pose.bones and bone != omitted_bone:
            bone_positions[bone] = pose.joint_positions[pose.bones[bone]]
        elif bone in _DEFAULT_BONE_OFFSETS:
            bone_positions[bone] = parent_position + pose.leg_length * torch.tensor(
                _DEFAULT_BONE_OFFSETS[bone]
            )
        else:
            continue
        joints.append(
            Joint(
                name=bone,
                parent=list(bone_positions).index(parent) if parent else -1,
                offset=tuple((bone_positions[bone] - parent_position).tolist()),
                tip=_compute_tip_offset(pose, pose.bones[bone]) if bone in pose.bones else None,
                translates=not parent,
            )
        )
    rest = kinematics.make_zero_pose(Skeleton(joints=tuple(joints)))
    ankle_sum = bone_positions["leftFoot"] + bone_positions["rightFoot"]
    return TPose(
        rest=rest,
        bones={bone: joint for joint, bone in enumerate(bone_positions)},
        joint_rotations=rest.rotations[0],
        joint_positions=torch.stack(list(bone_positions.values())),
        leg_length=pose.leg_length,
        ground_origin=ankle_sum * torch.tensor([0.5, 0, 0.5]),
        heading=rotations.make_identity(),
    )


def _compute_tip_offset(pose: TPose, joint: int) -> Vector | None:
    if (tip := pose.skeleton.joints[joint].tip) is None:
        return None
    x, y, z = rotations.rotate(pose.joint_rotations[joint], torch.tensor(tip)).tolist()
    return x, y, z


def rebase_to_t_pose(motion: Motion) -> Motion:
    """Convert `motion` to a skeleton whose zero pose is a T-pose on the floor.

    Joint positions are preserved, except that a clip whose floor is more than `_FLOOR_TOLERANCE`
    from y = 0 is translated vertically onto it.
    """
    pose, skeleton = compute_t_pose(motion), motion.skeleton
    parent_rotations = kinematics.gather_parent_values(skeleton.parents, pose.joint_rotations)
    offsets = rotations.rotate(parent_rotations, pose.rest.compute_offsets()[0])
    root_chain = [pose.root_motion_joint, *skeleton.get_ancestors(pose.root_motion_joint)]
    offsets[root_chain[0]] += pose.joint_positions[root_chain[0]] - offsets[root_chain].sum(0)
    joints = tuple(
        joint.model_copy(update={"offset": tuple(offset), "tip": _compute_tip_offset(pose, index)})
        for index, (joint, offset) in enumerate(zip(skeleton.joints, offsets.tolist(), strict=True))
    )
    translations = rotations.rotate(
        parent_rotations[skeleton.translating_joints], motion.translations
    )
    floor_height = _estimate_floor_height(pose.compute_support_points(motion.subsample()))
    if abs(floor_height) > _FLOOR_TOLERANCE * pose.leg_length:
        translations[:, 0, 1] -= floor_height
    local_rotations = kinematics.change_basis(
        motion.rotations, parent_rotations, pose.joint_rotations
    )
    return Motion(Skeleton(joints=joints), local_rotations, translations, motion.fps)
