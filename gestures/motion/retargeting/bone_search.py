"""Maps the joints of a skeleton to VRM humanoid bones.

Limbs and fingers are matched by name. The spine, neck and collars are derived from the hierarchy,
so one set of rules covers Mixamo, VRM, Unreal, SMPL-X, BEAT and similar naming schemes.
"""

import contextlib
import itertools
import re

from gestures.common.errors import InputError
from gestures.motion.anatomy import find_anatomy, strip_namespace
from gestures.motion.kinematics import get_joints_between
from gestures.motion.retargeting.bones import (
    ARM,
    BONE_PARENTS,
    FINGERS,
    LEG,
    SIDES,
    SPINE,
    BoneIndices,
    BoneMap,
    find_nearest_bone,
)
from gestures.motion.skeleton import Skeleton

# Name patterns for each limb joint, most reliable first: "shoulder" often means the collar.
_LIMB_NAME_PATTERNS = {
    "UpperArm": ("upper_?arm", "up_?arm", "arm", "shoulder"),
    "LowerArm": ("fore_?arm", "low(er)?_?arm", "elbow"),
    "Hand": ("wrist", "hand"),
    "UpperLeg": ("upper_?leg", "up_?leg", "thigh", "hip", "leg"),
    "LowerLeg": ("low(er)?_?leg", "knee", "calf", "shin", "leg"),
    "Foot": ("ankle", "foot"),
}
_FINGER_NAME_PATTERNS = dict(
    zip(FINGERS, ("thumb", "index", "mid(?:dle)?", "ring", "little|pinkie|pinky"), strict=True)
)
_HELPER_JOINT_PATTERN = re.compile(r"twist|roll|(^|_)(end|nub|tip|top)(_|$)")


def find_bones(
    skeleton: Skeleton, bone_map: BoneMap | None = None, by_shape: bool = False, search: bool = True
) -> BoneIndices:
    """Return the joint index of each VRM bone in `skeleton`. Arms are required; legs are optional.

    `bone_map` overrides the name search, and `search=False` disables it. With `by_shape`, limbs
    with unknown names are detected from their proportions. That cannot distinguish left from right,
    so it is not used for user-supplied target rigs.
    """
    bone_map = bone_map or {}
    mapped_names = {bone: name for bone, name in bone_map.items() if name is not None}
    mapped_bones = dict(
        zip(mapped_names, skeleton.get_joint_indices(mapped_names.values()), strict=True)
    )
    joint_names = [
        _to_snake_case(strip_namespace(skeleton, joint)) for joint in range(len(skeleton.joints))
    ]
    matched_bones = dict(mapped_bones)
    for side, limb in itertools.product(SIDES, (ARM, LEG)) if search else ():
        matched_bones |= _find_limb_by_name(skeleton, joint_names, side, limb, mapped_bones)
    if by_shape and _list_missing_bones(matched_bones, ARM):
        matched_bones |= _find_limbs_by_shape(skeleton)
    elif by_shape and _list_missing_bones(matched_bones, LEG):
        with contextlib.suppress(InputError):  # The joint names already identify a humanoid.
            matched_bones = _find_limbs_by_shape(skeleton) | matched_bones
    has_legs = len(_list_missing_bones(matched_bones, LEG)) < len(SIDES) * len(LEG)
    if missing := _list_missing_bones(matched_bones, ARM + LEG if has_legs else ARM):
        raise InputError(
            f"no joint was recognised as {', '.join(missing)}; name them in a bone map"
        )
    if search:
        derived = _find_torso_bones(skeleton, joint_names, matched_bones)
        for side in SIDES:
            derived |= _find_fingers_and_toes(skeleton, joint_names, matched_bones, side)
        used_joints = set(matched_bones.values())
        matched_bones = {
            bone: joint for bone, joint in derived.items() if joint not in used_joints
        } | matched_bones
    required_bones = {"hips", *(side + part for side in SIDES for part in ARM + LEG)}
    bones = {
        bone: matched_bones[bone]
        for bone in BONE_PARENTS
        if bone in matched_bones and (bone in required_bones or bone_map.get(bone, "") is not None)
    }
    _check_hierarchy(skeleton, bones)
    return bones


def _list_missing_bones(matched_bones: BoneIndices, parts: tuple[str, ...]) -> list[str]:
    return [side + part for side in SIDES for part in parts if side + part not in matched_bones]


def _to_snake_case(name: str) -> str:
    """`mixamorigLeftUpLeg` -> `mixamorig_left_up_leg`."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name[-100:])).lower()


def _find_limb_by_name(
    skeleton: Skeleton,
    joint_names: list[str],
    side: str,
    parts: tuple[str, ...],
    mapped_bones: BoneIndices,
) -> BoneIndices:
    """Match three joints by name. They must form an ancestor chain, which excludes IK handles."""

    def find_candidates(part: str) -> list[int]:
        if side + part in mapped_bones:
            return [mapped_bones[side + part]]
        side_pattern = f"({side}|{side[0]})"
        patterns = (
            re.compile(
                rf"(^|_)({side_pattern}_?{name_pattern}|{name_pattern}_?{side_pattern})(_(\d+|jnt|joint|bind|bone))*$"
            )
            for name_pattern in _LIMB_NAME_PATTERNS[part]
        )
        return [
            index
            for pattern in patterns
            for index, name in enumerate(joint_names)
            if pattern.search(name)
        ]

    upper_joints, middle_joints, end_joints = map(find_candidates, parts)
    for end in end_joints[:20]:
        for middle in filter(set(skeleton.get_ancestors(end)).__contains__, middle_joints):
            for upper in filter(set(skeleton.get_ancestors(middle)).__contains__, upper_joints):
                return {
                    side + part: joint
                    for part, joint in zip(parts, (upper, middle, end), strict=True)
                }
    return {}


def _find_limbs_by_shape(skeleton: Skeleton) -> BoneIndices:
    anatomy = find_anatomy(skeleton)
    return {
        side + part: joint
        for parts, limbs in ((ARM, anatomy.arms), (LEG, anatomy.legs))
        for side, limb in zip(SIDES, limbs, strict=False)
        for part, joint in zip(parts, (limb.upper, limb.middle, limb.end), strict=True)
    }


def _find_common_ancestor(skeleton: Skeleton, joints: list[int]) -> int:
    # Parents precede children, so the largest index is the deepest.
    return max(set.intersection(*({joint, *skeleton.get_ancestors(joint)} for joint in joints)))


def _find_torso_bones(
    skeleton: Skeleton, joint_names: list[str], matched_bones: BoneIndices
) -> BoneIndices:
    arms = [matched_bones[f"{side}UpperArm"] for side in SIDES]
    chest = _find_common_ancestor(skeleton, arms)
    if "hips" in matched_bones:
        hips = matched_bones["hips"]
    elif "leftUpperLeg" in matched_bones:
        hips = _find_common_ancestor(
            skeleton, [chest, *(matched_bones[f"{side}UpperLeg"] for side in SIDES)]
        )
    else:
        hip_candidates = (
            j for j in skeleton.get_ancestors(chest) if re.search("hip|pelvis", joint_names[j])
        )
        hips = next(hip_candidates, 0)
    bones = {"hips": hips}
    for side, arm in zip(SIDES, arms, strict=True):
        if collars := get_joints_between(skeleton, chest, arm):
            bones[f"{side}Shoulder"] = collars[0]
    if "neck" in joint_names[chest] and chest != hips:  # 3ds Max parents the collars to the neck.
        chest = skeleton.parents[chest]
    spine = [*get_joints_between(skeleton, hips, chest), chest] if chest != hips else []
    if len(spine) > len(SPINE):
        spine = [spine[0], spine[len(spine) // 2], spine[-1]]
    bones |= dict(zip(SPINE, spine, strict=False))

    limbs = {
        j
        for bone, limb_root in matched_bones.items()
        if "Upper" in bone
        for j in skeleton.get_subtree(limb_root)
    }
    other_joints = [
        j for j in skeleton.get_subtree(chest)[1:] if j not in limbs and j not in bones.values()
    ]
    heads = [j for j in other_joints if re.search(r"(^|_)head(_|$)", joint_names[j])]
    if not heads:  # Use the longest non-arm branch: its first joints are the neck and the head.
        branches = [skeleton.get_subtree(j) for j in skeleton.children[chest]]
        heads = max(
            (branch for branch in branches if not limbs.intersection(branch)), key=len, default=[]
        )[:2][::-1]
    if (head := matched_bones.get("head", heads[0] if heads else None)) is not None:
        bones["head"] = head
        if necks := get_joints_between(skeleton, chest, head):
            bones["neck"] = necks[0]
    return bones


def _find_fingers_and_toes(
    skeleton: Skeleton, joint_names: list[str], matched_bones: BoneIndices, side: str
) -> BoneIndices:
    def get_descendants(part: str) -> list[int]:
        joints = (
            skeleton.get_subtree(matched_bones[side + part])[1:]
            if side + part in matched_bones
            else []
        )
        return [joint for joint in joints if not _HELPER_JOINT_PATTERN.search(joint_names[joint])]

    bones, foot, hand = {}, get_descendants("Foot"), get_descendants("Hand")
    if toes := [joint for joint in foot if re.search("toe|ball", joint_names[joint])] or foot:
        bones[f"{side}Toes"] = toes[0]
    for finger, parts in FINGERS.items():
        pattern = re.compile(rf"(?:{_FINGER_NAME_PATTERNS[finger]})(?:_finger)?(?:_(\d+))?")
        numbers = {j: match[1] for j in hand if (match := pattern.search(joint_names[j]))}
        # Skip metacarpals: named "carpal" or "palm", unnumbered, or numbered 0 in a chain of four.
        chain = [
            j for j in numbers if finger == "Thumb" or not re.search("carpal|palm", joint_names[j])
        ]
        chain = [joint for joint in chain if numbers[joint]] or chain
        if len(chain) > len(parts) and not int(numbers[chain[0]] or 1):
            del chain[0]
        chain = [j for j in chain if j == chain[0] or chain[0] in skeleton.get_ancestors(j)]
        bones |= {side + part: joint for part, joint in zip(parts, chain, strict=False)}
    return bones


def _check_hierarchy(skeleton: Skeleton, bones: BoneIndices) -> None:
    if "hips" not in bones:
        raise InputError("no joint was recognised as hips; name it in a bone map")
    bone_by_joint: dict[int, str] = {}
    for bone, joint in bones.items():
        if bone_by_joint.setdefault(joint, bone) != bone:
            raise InputError(
                f"{skeleton.names[joint]} cannot be both {bone_by_joint[joint]} and {bone}"
            )
        parent = find_nearest_bone(BONE_PARENTS[bone], bones)
        if parent and bones[parent] not in skeleton.get_ancestors(joint):
            raise InputError(
                f"{bone} ({skeleton.names[joint]}) is not a descendant of "
                f"{parent} ({skeleton.names[bones[parent]]})"
            )
