"""Retargets motion to a user's rig: a GLB or VRM character, or a BVH skeleton."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.text_files import check_size, decode_plain_text, read_bytes_with_limit
from gestures.common.yaml_parsing import parse_yaml
from gestures.motion import kinematics
from gestures.motion.clip import Motion
from gestures.motion.formats import bvh
from gestures.motion.formats.gltf import Character
from gestures.motion.formats.gltf.armature import read_armature
from gestures.motion.formats.gltf.container import MAGIC, Glb
from gestures.motion.retargeting.bone_search import find_bones
from gestures.motion.retargeting.bones import BoneMap, parse_bone_map
from gestures.motion.retargeting.humanoid import transfer_motion
from gestures.motion.retargeting.t_pose import TPose, compute_scene_t_pose, compute_t_pose
from gestures.motion.skeleton import Skeleton

MAX_RIG_BYTES = 512 << 20
MAX_BONE_MAP_BYTES = 1 << 20

_UNSUPPORTED_SIGNATURES = {
    b"Kaydara FBX": "FBX",
    b"; FBX": "FBX",
    b"BLENDER": "a Blender file",
    b"{": "JSON",
}


@dataclass(frozen=True, eq=False)
class Rig:
    pose: TPose
    character: Character | None = None  # None for a BVH skeleton, which has no mesh.

    @property
    def skeleton(self) -> Skeleton:
        return self.pose.skeleton

    @property
    def bones(self) -> dict[str, str]:
        """The joint name that was matched to each VRM bone."""
        return {bone: self.skeleton.names[joint] for bone, joint in self.pose.bones.items()}

    @property
    def missing_parts(self) -> list[str]:
        """Common body parts that were not matched in this rig, and so are not animated."""
        expected_parts = {"spine": "spine", "head": "head", "leftFoot": "legs"}
        return [part for bone, part in expected_parts.items() if bone not in self.pose.bones]


def read_rig(
    source: storage.Location | bytes, bone_map: storage.Location | bytes | BoneMap | None = None
) -> Rig:
    """Read a GLB, VRM or BVH file. The format is detected from the content.

    `bone_map` maps bones to nonstandard joint names, as a mapping or as YAML or JSON `bone: joint`
    pairs.
    """
    overrides = {} if bone_map is None else _read_bone_map(bone_map)
    data = source if isinstance(source, bytes) else read_bytes_with_limit(source, MAX_RIG_BYTES)
    with add_error_context("target" if source is data else source):
        if data.startswith(MAGIC):
            return _read_character(Glb.decode(data), overrides)
        for signature, format_name in _UNSUPPORTED_SIGNATURES.items():
            if data.startswith(signature):
                raise InputError(f"is {format_name}; export the character as binary glTF (.glb)")
        motion = bvh.decode(data, lambda message: None)  # Frame defects do not affect the rig.
        return Rig(compute_t_pose(motion, find_bones(motion.skeleton, overrides)))


def retarget_motion(motion: Motion, target: Skeleton | Motion | Rig) -> Motion:
    """Retarget `motion` to another humanoid, preserving limb directions and floor contact.

    If the target's offsets do not form a body pose, pass a `Motion` of it instead of its
    `Skeleton`.
    """
    if isinstance(target, Skeleton):
        target = kinematics.make_zero_pose(target)
    pose = target.pose if isinstance(target, Rig) else compute_t_pose(target)
    return transfer_motion(motion, compute_t_pose(motion), pose)


def _read_bone_map(source: storage.Location | bytes | BoneMap) -> BoneMap:
    data = (
        source
        if isinstance(source, bytes | Mapping)
        else read_bytes_with_limit(source, MAX_BONE_MAP_BYTES)
    )
    with add_error_context("bone_map" if source is data else source):
        if isinstance(data, Mapping):
            return parse_bone_map(data)
        check_size(len(data), MAX_BONE_MAP_BYTES)
        values = parse_yaml(decode_plain_text(data), as_text=True)
        if not isinstance(values, dict):
            raise InputError("must contain `bone: joint` lines")
        return parse_bone_map(
            {key: None if value in ("", "null", "~") else value for key, value in values.items()}
        )


def _read_character(glb: Glb, overrides: BoneMap) -> Rig:
    armature = read_armature(glb)
    bones = find_bones(
        armature.skeleton, {**armature.vrm_bones, **overrides}, search=not armature.vrm_bones
    )
    joint_indices = kinematics.include_ancestors(armature.skeleton, list(bones.values()))
    armature = armature.select_joints(joint_indices)
    armature.check_scales()
    bones = {bone: joint_indices.index(joint) for bone, joint in bones.items()}
    joints = tuple(
        joint.model_copy(update={"translates": index == bones["hips"]})
        for index, joint in enumerate(armature.skeleton.joints)
    )
    armature = replace(armature, skeleton=Skeleton(joints=joints))
    return Rig(compute_scene_t_pose(armature.skeleton, bones), Character(glb, armature))
