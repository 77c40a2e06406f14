"""Limb detection on rigs with twist joints, props, hair and IK targets."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from gestures import InputError, read_motion
from gestures.motion import anatomy
from gestures.motion.anatomy import find_anatomy
from gestures.motion.formats import bvh
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.joint_sets import select_joints
from gestures.motion.skeleton import Joint, Skeleton


def make_chain(*bones, children=()):
    """Nest (name, offset) pairs, in centimetres, into a (name, offset, children) tree."""
    name, offset = bones[0]
    return (
        name,
        offset,
        [make_chain(*bones[1:], children=children)] if bones[1:] else list(children),
    )


def make_humanoid(legs=True, roll_joints=False, prop=(), hair=(), hips=(0, 0, 0)):
    def make_limb_segment(side, parent, name, offset):
        half_offset = tuple(value / 2 for value in offset)
        return (
            [(f"{side}{parent}Roll", half_offset), (side + name, half_offset)]
            if roll_joints
            else [(side + name, offset)]
        )

    def make_arm(side, x_sign, hand_children):
        bones = make_limb_segment(side, "Arm", "ForeArm", (28 * x_sign, 0, 0)) + make_limb_segment(
            side, "ForeArm", "Hand", (26 * x_sign, 0, 0)
        )
        return make_chain(
            (f"{side}Shoulder", (4 * x_sign, 12, 0)),
            (f"{side}Arm", (13 * x_sign, 0, 0)),
            *bones,
            children=hand_children,
        )

    def make_leg(side, x_sign):
        bones = make_limb_segment(side, "UpLeg", "Leg", (0, -44, 0)) + make_limb_segment(
            side, "Leg", "Foot", (0, -42, 0)
        )
        return make_chain(
            (f"{side}UpLeg", (9 * x_sign, -5, 0)), *bones, (f"{side}Toe", (0, -7, 13))
        )

    head = make_chain(("Neck", (0, 15, 0)), ("Head", (0, 10, 0)), children=hair)
    spine = make_chain(
        ("Spine", (0, 10, 0)),
        ("Chest", (0, 25, 0)),
        children=[head, make_arm("Left", 1, ()), make_arm("Right", -1, prop)],
    )
    return "Hips", hips, [spine, *([make_leg("Left", 1), make_leg("Right", -1)] if legs else [])]


def decode_hierarchy(root, rename=str, position_channels=False):
    lines, channel_count = ["HIERARCHY"], 0

    def append_joint(name, offset, children, keyword="JOINT"):
        nonlocal channel_count
        channels = ["Xposition", "Yposition", "Zposition"] * (
            position_channels or keyword == "ROOT"
        ) + [
            "Zrotation",
            "Xrotation",
            "Yrotation",
        ]
        channel_count += len(channels)
        lines.extend(
            [
                f"{keyword} {rename(name)}",
                "{",
                "OFFSET {} {} {}".format(*offset),
                f"CHANNELS {len(channels)} {' '.join(channels)}",
            ]
        )
        for child in children:
            append_joint(*child)
        lines.append("}")

    append_joint(*root, "ROOT")
    return bvh.decode(
        "\n".join(
            [*lines, "MOTION", "Frames: 1", "Frame Time: 0.017", "0 " * channel_count]
        ).encode(),
        print,
    )


PROP = [make_chain(("Sword", (-60, 0, 0)))]
HAIR_COLOR = [
    make_chain(*((f"Hair{x}{n}", (0, -15, 0) if n else (8 * x, 10, 0)) for n in range(7)))
    for x in (1, -1)
]
IK_TARGETS = make_chain(
    ("ik_hand_root", (0, 0, 0)), ("ik_hand_gun", (-56, 111, 0)), ("ik_hand_l", (113, 0, 0))
)
RIGS = {
    "plain": make_humanoid(),
    "prop": make_humanoid(prop=PROP),
    "upper body with a prop": make_humanoid(legs=False, prop=PROP),
    "roll joints": make_humanoid(roll_joints=True),
    "long hair": make_humanoid(hair=HAIR_COLOR),
    "IK targets": ("root", (0, 0, 0), [make_humanoid(hips=(0, 97, 0)), IK_TARGETS]),
    "far from the origin": ("Reference", (0, 0, 0), [make_humanoid(hips=(250, 97, 200))]),
}
NAMING_SCHEMES = {
    "standard": str,
    "namespace": "Hawkeye:{}".format,
    "opaque": lambda name: f"j{name.encode().hex()}",
}


@pytest.mark.parametrize(
    ("rig", "naming"),
    [
        (rig, naming)
        for rig in RIGS
        for naming in NAMING_SCHEMES
        if (rig, naming) != ("roll joints", "opaque")
    ],
)
def test_limbs_and_unit_are_detected(rig, naming):
    rename = NAMING_SCHEMES[naming]
    motion = decode_hierarchy(RIGS[rig], rename)
    skeleton, limbs = motion.skeleton, find_anatomy(motion.skeleton)
    actual = [
        skeleton.names[j]
        for limb in (limbs.arms[0], *limbs.legs[1:])
        for j in (limb.upper, limb.middle, limb.end)
    ]
    expected = ["LeftArm", "LeftForeArm", "LeftHand", "RightUpLeg", "RightLeg", "RightFoot"]
    assert actual == list(map(rename, expected[: 3 if "upper body" in rig else 6]))
    assert (skeleton.file_unit, skeleton.file_up, motion.fps) == (0.01, "Y", 60)
    upper = {skeleton.names[joint] for joint in select_joints(skeleton, "upper")}
    assert rename("RightHand") in upper and not upper & {rename("Sword"), rename("LeftLeg")}


def test_zero_position_channels_preserve_offsets():
    torch.testing.assert_close(
        decode_hierarchy(make_humanoid(), position_channels=True).positions(),
        decode_hierarchy(make_humanoid()).positions(),
    )


def test_skeleton_with_only_legs_is_rejected():
    with pytest.raises(InputError, match="no symmetric pair of arms"):
        find_anatomy(decode_hierarchy(("Hips", (0, 0, 0), make_humanoid()[2][1:])).skeleton)


def test_short_leg_is_not_paired_with_spine():
    def make_limb(side, x_sign, *bones):
        return make_chain(*((side + name, (x_sign * x, y, 0)) for name, x, y in bones))

    arm_bones = [("Shoulder", 8, 23), ("Arm", 9, 0), ("ForeArm", 22, 0), ("Hand", 22, 0)]
    leg_bones = [("UpLeg", 11, 6), ("Leg", 0, -20), ("Foot", 0, -35)]
    sides = (("Left", 1), ("Right", -1))
    chest_children = [
        make_chain(("Neck", (0, 30, 0))),
        *(make_limb(*side, *arm_bones) for side in sides),
    ]
    spine = make_chain(("Spine", (0, 12, 0)), ("Chest", (0, 20, 0)), children=chest_children)
    skeleton = decode_hierarchy(
        ("Hips", (0, 0, 0), [spine, *(make_limb(*side, *leg_bones) for side in sides)])
    ).skeleton
    limbs = find_anatomy(skeleton)
    end_joints = [skeleton.names[limb.end] for limb in limbs.arms + limbs.legs]
    assert end_joints == ["LeftHand", "RightHand", "LeftFoot", "RightFoot"]


@pytest.mark.parametrize("bone_length", [3, 60])
def test_limb_detection_is_subquadratic_in_branch_count(bone_length, monkeypatch):
    trace_calls, trace_limb = [], anatomy._trace_limb
    monkeypatch.setattr(
        anatomy, "_trace_limb", lambda *args: trace_calls.append(1) or trace_limb(*args)
    )
    skirt = [
        make_chain(*((f"Skirt{n}_{k}", (1, -bone_length, 0)) for k in range(3))) for n in range(650)
    ]
    skeleton = decode_hierarchy(("Hips", (0, 0, 0), skirt + make_humanoid()[2])).skeleton
    limbs = find_anatomy(skeleton)
    end_joints = [skeleton.names[limb.end] for limb in limbs.arms + limbs.legs]
    assert end_joints == ["LeftHand", "RightHand", "LeftFoot", "RightFoot"]
    assert len(trace_calls) < len(skirt)


def test_limbs_are_detected_without_joint_names():
    joints = tuple(
        joint.model_copy(update={"name": f"n{index}"})
        for index, joint in enumerate(SKELETON.joints)
    )
    limbs = find_anatomy(Skeleton(joints=joints))
    assert [SKELETON.names[arm.middle] for arm in limbs.arms] == ["left_elbow", "right_elbow"]
    assert [SKELETON.names[leg.end] for leg in limbs.legs] == ["left_ankle", "right_ankle"]
    assert SKELETON.names[limbs.mirror_joints[SKELETON.names.index("left_ring2")]] == "right_ring2"


def test_real_skeletons_are_upright_and_human_sized(samples):
    for path in (samples / "bvh").iterdir():
        motion = read_motion(path)
        limbs, heights = find_anatomy(motion.skeleton), motion.positions()[..., 1].mean(0)
        assert 1.0 < heights[limbs.arms[0].upper] - heights[limbs.legs[0].end] < 1.6, path
        assert any(
            substring in motion.skeleton.names[limbs.arms[0].middle]
            for substring in ("LeftFore", "left_elbow", "LowerArm_L")
        )


@pytest.mark.parametrize("offset_range", [0.01, 0])
def test_mirror_joint_matching_is_subquadratic(monkeypatch, offset_range):
    offsets = np.random.default_rng(0).uniform(0, offset_range, (500, 3))
    joints = list(SKELETON.joints)
    for side, sign, order in (("left", 1, range(500)), ("right", -1, range(499, -1, -1))):
        [wrist] = SKELETON.get_joint_indices([f"{side}_wrist"])
        joints += [
            Joint(name=f"{side}_{index}", parent=wrist, offset=tuple(offsets[index] * [sign, 1, 1]))
            for index in order
        ]
    dist_spy = mock.Mock(wraps=math.dist)
    monkeypatch.setattr(math, "dist", dist_spy)
    skeleton = Skeleton(joints=tuple(joints))
    mirror_joints = find_anatomy(skeleton).mirror_joints
    assert dist_spy.call_count < 20 * 500
    assert all(
        mirror_joints[mirror_joints[index]] == index != mirror_joints[index]
        for index in range(len(SKELETON.joints), len(joints))
    )
    left = list(range(len(SKELETON.joints), len(SKELETON.joints) + 500))
    mirrored = skeleton.offsets[[mirror_joints[index] for index in left]] * torch.tensor([-1, 1, 1])
    torch.testing.assert_close(mirrored, skeleton.offsets[left])
