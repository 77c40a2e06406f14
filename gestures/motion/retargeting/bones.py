"""VRM humanoid bones, whose names identify corresponding joints across rigs."""

import difflib
import itertools
from collections.abc import Mapping
from typing import Any

from gestures.common.errors import InputError

SIDES = ("left", "right")
SPINE = ("spine", "chest", "upperChest")
ARM = ("UpperArm", "LowerArm", "Hand")
LEG = ("UpperLeg", "LowerLeg", "Foot")
FINGERS = {
    "Thumb": ("ThumbMetacarpal", "ThumbProximal", "ThumbDistal"),
    **{
        finger: (f"{finger}Proximal", f"{finger}Intermediate", f"{finger}Distal")
        for finger in ("Index", "Middle", "Ring", "Little")
    },
}

type BoneIndices = dict[str, int]  # Bone name -> joint index.
type BoneMap = Mapping[str, str | None]  # Bone name -> joint name, or None to not animate it.


def _build_bone_parents() -> dict[str, str | None]:
    chains = [["hips", *SPINE, "neck", "head"]]
    for side in SIDES:
        chains.append(["hips", *(side + part for part in (*LEG, "Toes"))])
        chains.append(["upperChest", *(side + part for part in ("Shoulder", *ARM))])
        chains += [[side + part for part in ("Hand", *finger)] for finger in FINGERS.values()]
    edges = (edge for chain in chains for edge in itertools.pairwise(chain))
    return {"hips": None, **{child: parent for parent, child in edges}}


BONE_PARENTS = _build_bone_parents()  # Parents come before their children.


def find_nearest_bone(bone: str | None, available_bones: Mapping[str, object]) -> str | None:
    """Return `bone` or its nearest ancestor that is in `available_bones`, or None."""
    while bone is not None and bone not in available_bones:
        bone = BONE_PARENTS[bone]
    return bone


def get_knuckle_joints(bones: BoneIndices, side: str) -> list[int]:
    """Return the proximal joints of one hand's fingers, from index to little finger."""
    names = (side + parts[0] for finger, parts in FINGERS.items() if finger != "Thumb")
    return [bones[name] for name in names if name in bones]


def parse_bone_map(values: Mapping[Any, Any]) -> BoneMap:
    """Parse `bone: joint` pairs, or `joint: bone` pairs as in the three.js examples."""
    if any(isinstance(value, list | dict) for value in values.values()):
        raise InputError("must map each bone to one joint name")
    bone_key_count = sum(key in BONE_PARENTS for key in values)
    if sum(value in BONE_PARENTS for value in values.values()) > bone_key_count:
        values = {bone: joint for joint, bone in values.items() if bone is not None}
    pairs = {
        str(bone): None if joint is None else str(joint)
        for bone, joint in values.items()
        if bone not in ("jaw", "leftEye", "rightEye")  # Valid VRM bones that are never animated.
    }
    for bone in pairs:
        if bone not in BONE_PARENTS:
            close_matches = difflib.get_close_matches(bone[:60], BONE_PARENTS, n=1)
            hint = f"; did you mean {close_matches[0]}?" if close_matches else ""
            raise InputError(f"{bone[:60]} is not the name of a VRM bone{hint}")
    return pairs
