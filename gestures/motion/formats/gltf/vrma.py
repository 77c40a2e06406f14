"""VRM Animation writer: glTF with a node-to-bone mapping, playable on any VRM avatar."""

from dataclasses import replace

from gestures.motion import kinematics, rotations
from gestures.motion.clip import Motion
from gestures.motion.formats import gltf
from gestures.motion.retargeting.humanoid import build_humanoid, transfer_motion
from gestures.motion.retargeting.rig import Rig
from gestures.motion.retargeting.t_pose import TPose, compute_t_pose
from gestures.motion.skeleton import Skeleton

EXTENSION_NAME = "VRMC_vrm_animation"


def encode(motion: Motion, avatar: Rig | None = None) -> bytes:
    """Encode `motion` for any avatar, or fitted to the bones and rest pose of `avatar`."""
    source = compute_t_pose(motion)
    if avatar is None:
        # Players skip bones that the avatar lacks, and many lack `upperChest`, so its rotation is
        # merged into `chest`.
        humanoid = build_humanoid(source, omitted_bone="upperChest")
    elif avatar.character and avatar.character.armature.vrm_bones:
        humanoid = _build_rest_pose_humanoid(avatar.pose)
    else:
        humanoid = build_humanoid(avatar.pose)
    glb = gltf.build_animated_skeleton(transfer_motion(motion, source, humanoid))
    bones = {bone: {"node": node} for bone, node in humanoid.bones.items()}
    glb.document |= {
        "extensionsUsed": [EXTENSION_NAME],
        "extensions": {EXTENSION_NAME: {"specVersion": "1.0", "humanoid": {"humanBones": bones}}},
    }
    return glb.encode()


def _build_rest_pose_humanoid(avatar: TPose) -> TPose:
    """Return a humanoid in the avatar's rest pose, which players assume to be an exact T-pose."""
    humanoid = build_humanoid(avatar)
    joint_rotations = humanoid.joint_rotations.clone()
    for bone, joint in avatar.bones.items():
        joint_rotations[humanoid.bones[bone]] = rotations.multiply(
            avatar.joint_rotations[joint], avatar.heading
        )
    parent_inverse = rotations.invert(
        kinematics.gather_parent_values(humanoid.skeleton.parents, joint_rotations)
    )
    offsets = rotations.rotate(parent_inverse, humanoid.skeleton.offsets).tolist()
    joints = tuple(
        joint.model_copy(update={"offset": tuple(offset)})
        for joint, offset in zip(humanoid.skeleton.joints, offsets, strict=True)
    )
    return replace(
        humanoid,
        rest=kinematics.make_zero_pose(Skeleton(joints=joints)),
        joint_rotations=joint_rotations,
    )
