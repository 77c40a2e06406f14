"""Named joint sets for any humanoid skeleton."""

import re

from gestures.common.errors import InputError
from gestures.motion.anatomy import find_anatomy, strip_namespace
from gestures.motion.skeleton import Skeleton

JointSelection = str | tuple[str, ...]  # One or more names of joint sets or joints.

_FACE_OR_TIP_PATTERN = re.compile(
    r"(?i:jaw|eye|tongue|nub$)|End$|[_.]end$|Hand(Thumb|Index|Middle|Ring|Pinky)4$"
)
_BEAT_FINGERS = [
    *(
        f"{finger}{bone}"
        for finger in ("Middle", "Ring", "Pinky", "Index", "Thumb")
        for bone in "123"
    ),
    *("Ring", "Pinky", "Index"),
]
_BEAT_ARM = ["Shoulder", "Arm", "ForeArm", "Hand", *(f"Hand{finger}" for finger in _BEAT_FINGERS)]
_BEAT_47_JOINTS = {
    "Spine",
    "Neck",
    "Neck1",
    *(side + name for side in ("Left", "Right") for name in _BEAT_ARM),
}


def select_joints(skeleton: Skeleton, selection: JointSelection) -> list[int]:
    """Return the sorted joint indices of `selection`.

    Joint names take precedence over set names.
    """
    names = {selection} if isinstance(selection, str) else set(selection)
    selected = set(skeleton.get_joint_indices(names.intersection(skeleton.names)))
    if set_names := sorted(names.difference(skeleton.names)):
        joint_sets = _build_joint_sets(skeleton)
        if unknown := [name for name in set_names if name not in joint_sets]:
            raise InputError(
                f"the skeleton has no joint named {unknown[0][:60]}; the joint sets are "
                + ", ".join(joint_sets)
            )
        selected.update(*(joint_sets[name] for name in set_names))
    return sorted(selected)


def _build_joint_sets(skeleton: Skeleton) -> dict[str, set[int]]:
    anatomy = find_anatomy(skeleton)
    legs = {joint for leg in anatomy.legs for joint in skeleton.get_subtree(leg.root)}
    fingers = {joint for arm in anatomy.arms for joint in skeleton.get_subtree(arm.end)[1:]}
    torso = [anatomy.chest, *skeleton.get_ancestors(anatomy.chest)]
    spine = torso[: torso.index(anatomy.hips)]
    # Exclude props, which have no mirror joint and would make the set asymmetric.
    props = {
        j
        for limb in anatomy.arms + anatomy.legs
        for j in skeleton.get_subtree(limb.root)
        if anatomy.mirror_joints[j] == j
    }
    body_joints = {
        joint
        for joint in set(skeleton.get_subtree(anatomy.hips)) - props
        if not _FACE_OR_TIP_PATTERN.search(strip_namespace(skeleton, joint))
    }
    upper_body = body_joints & set(
        skeleton.get_subtree(spine[-1] if spine else anatomy.hips)
    ) - legs - {anatomy.hips}
    is_beat = set(skeleton.names) >= _BEAT_47_JOINTS
    return {
        "full": body_joints,
        "upper": upper_body,
        "semgest": set(skeleton.get_joint_indices(_BEAT_47_JOINTS)) if is_beat else upper_body,
        "stargate": upper_body - fingers,
        "arms": {joint for arm in anatomy.arms for joint in (arm.root, arm.upper, arm.middle)}
        | set(spine),
        "elbows": {arm.middle for arm in anatomy.arms},
        "wrists": {arm.end for arm in anatomy.arms},
        "fingers": fingers & upper_body,
    }
