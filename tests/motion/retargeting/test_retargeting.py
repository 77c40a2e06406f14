"""Retargeting to third-party rigs, verified by the joint positions that three.js computes."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from gestures import InputError, read_motion
from gestures.motion import rotations
from gestures.motion.clip import concatenate_clips
from gestures.motion.formats import bvh
from gestures.motion.formats.files import encode_motion
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.retargeting.humanoid import to_humanoid
from gestures.motion.retargeting.rig import read_rig, retarget_motion
from tests.motion.characters import (
    BEAT,
    NAMING_SCHEMES,
    SMPLX,
    make_character,
    pack_glb,
    unpack_glb,
)
from tests.motion.players import (
    compute_angle_degrees,
    compute_limb_error,
    compute_palm_error,
    compute_palm_normal,
    get_joint_positions,
    index_by_bone,
    play_in_threejs,
)
from tests.motion.test_anatomy import decode_hierarchy, make_humanoid
from tests.support import get_synthetic_take, read_reference_positions

SIDES = ("left", "right")
CHARACTERS = {
    "Mixamo, in centimetres": {"scheme": "mixamo", "axes_seed": 1, "scale": 0.01},
    "Sketchfab, facing away": {"scheme": "sketchfab", "axes_seed": 2, "heading": 180},
    "Unreal, A-pose": {"scheme": "unreal", "pose": "A", "axes_seed": 3, "scale": 100},
    "SMPL-X, short legs": {"scheme": "smplx", "leg_segment_length": 0.15, "heading": 60},
    "BEAT, palms forward": {"scheme": "beat", "pose": "palms forward", "axes_seed": 4},
    "VRoid, few bones": {
        "scheme": "vroid",
        "omitted_bones": ("upperChest", "neck", "leftShoulder"),
    },
    "VRM names": {"scheme": "vrm", "pose": "A"},
    "VRM 0.x": {"scheme": "unknown", "vrm": 0, "heading": 180},
    "VRM 1.0": {"scheme": "unknown", "vrm": 1, "axes_seed": 5},
}


@cache
def make_noisy_motion(total_frames=12):
    """Return motion with rotation noise (small for the legs) and the lower foot at y = 0."""
    motion, generator = (
        get_synthetic_take().motion[: 20 * total_frames : 20],
        torch.Generator().manual_seed(0),
    )
    noise_std = torch.full((55, 1), 0.3)
    noise_std[[0, 1, 2, 4, 5, 7, 8, 10, 11]] = 0.04
    noise = rotations.from_expmap(noise_std * torch.randn(total_frames, 55, 3, generator=generator))
    motion = replace(motion, rotations=rotations.multiply(motion.rotations, noise))
    feet = SKELETON.get_joint_indices(["left_foot", "right_foot", "left_ankle", "right_ankle"])
    sole_heights = motion.positions()[:, feet, 1] - torch.tensor([0.02, 0.02, 0.08, 0.08])
    floor_offset = sole_heights.amin(1)[:, None, None] * torch.eye(3)[1]
    return replace(motion, translations=motion.translations - floor_offset)


def get_frame_times(motion):
    return (np.arange(len(motion)) / motion.fps).tolist()


def get_source_positions():
    return index_by_bone(get_joint_positions(make_noisy_motion()), SMPLX)


@pytest.fixture(scope="module")
def playback_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("characters")
    for name, options in CHARACTERS.items():
        rig = read_rig(pack_glb(make_character(**options)))
        (output_directory / name).write_bytes(encode_motion(make_noisy_motion(), "glb", rig))
    jobs = (
        {"file": output_directory / name, "times": get_frame_times(make_noisy_motion())}
        for name in CHARACTERS
    )
    return dict(zip(CHARACTERS, play_in_threejs(*jobs), strict=True))


@pytest.mark.parametrize("name", CHARACTERS)
def test_retargeted_character_matches_source_directions(playback_results, name):
    options, result, source = CHARACTERS[name], playback_results[name], get_source_positions()
    assert not result.errors
    # A character keeps the heading of its rest pose.
    inverse_rotation = Rotation.from_euler("y", -options.get("heading", 0), degrees=True)
    world_positions = {
        node: inverse_rotation.apply(positions) for node, positions in result.positions.items()
    }
    bone_positions = index_by_bone(world_positions, NAMING_SCHEMES[options["scheme"]])
    assert compute_limb_error(source, bone_positions) < 0.1
    for side in SIDES:
        assert (
            compute_angle_degrees(
                world_positions[f"{side}Facing"] - bone_positions[f"{side}Hand"],
                compute_palm_normal(source, side),
            ).max()
            < 0.5
        )
        for first, second in (
            ("IndexProximal", "IndexIntermediate"),
            ("ThumbProximal", "ThumbDistal"),
        ):
            actual, expected = (
                joints[side + second] - joints[side + first] for joints in (bone_positions, source)
            )
            assert compute_angle_degrees(actual, expected).max() < 0.1
    sole_heights = np.min(
        [world_positions[side + part][:, 1] for side in SIDES for part in ("Heel", "Sole")], 0
    )
    assert np.abs(sole_heights).max() < 0.005

    head_rotation = Rotation.identity(len(make_noisy_motion()))
    for joint in SKELETON.get_joint_indices(
        ["pelvis", "spine1", "spine2", "spine3", "neck", "head"]
    ):
        head_rotation = head_rotation * Rotation.from_quat(
            make_noisy_motion().rotations[:, joint].numpy()
        )
    assert (
        compute_angle_degrees(
            world_positions["nose"] - bone_positions["head"], head_rotation.apply([0, 0, 1])
        ).max()
        < 0.1
    )


def test_error_metrics_detect_naively_copied_rotations():
    rig = read_rig(pack_glb(make_character("vrm", "A")))
    copied = retarget_motion(make_noisy_motion(), rig)
    for bone, joint in rig.pose.bones.items():
        copied.rotations[:, joint] = make_noisy_motion().rotations[
            :, SKELETON.names.index(SMPLX[bone])
        ]
    assert compute_limb_error(get_source_positions(), get_joint_positions(copied)) > 30
    assert compute_palm_error(get_source_positions(), get_joint_positions(copied)) > 30


def test_vrma_plays_on_avatars_in_three_vrm(tmp_path):
    avatars = {
        "vrm1": make_character("unknown", vrm=1, axes_seed=1),
        "vrm0": make_character(
            "unknown", vrm=0, heading=180, leg_segment_length=0.25, omitted_bones=("upperChest",)
        ),
        "a_pose": make_character(
            "unknown", "A", vrm=0, heading=180, omitted_bones=("leftShoulder",)
        ),
    }
    jobs = []
    for name, avatar in avatars.items():
        (tmp_path / f"{name}.vrm").write_bytes(pack_glb(avatar))
        rig = read_rig(pack_glb(avatar)) if name == "a_pose" else None
        (tmp_path / f"{name}.vrma").write_bytes(encode_motion(make_noisy_motion(), "vrma", rig))
        files = {"file": tmp_path / f"{name}.vrma", "avatar": tmp_path / f"{name}.vrm"}
        jobs.append(files | {"times": get_frame_times(make_noisy_motion())})
    for name, result in zip(avatars, play_in_threejs(*jobs), strict=True):
        assert not result.errors and not [text for text in result.warnings if "LookAt" not in text]
        axis_signs = [1, 1, 1] if name == "vrm1" else [-1, 1, -1]
        bone_positions = {
            bone: positions * axis_signs
            for bone, positions in index_by_bone(
                result.positions, NAMING_SCHEMES["unknown"]
            ).items()
        }
        assert (
            compute_limb_error(get_source_positions(), bone_positions) < 0.1
            and compute_palm_error(get_source_positions(), bone_positions) < 0.5
        )
        sole_heights = [
            result.positions[side + part][:, 1] for side in SIDES for part in ("Heel", "Sole")
        ]
        assert np.abs(np.min(sole_heights, 0)).max() < 0.02


def test_glb_export_preserves_character_document(tmp_path):
    document, binary = unpack_glb(encode_motion(make_noisy_motion(), "glb"))
    document["nodes"][3]["extras"] = {"empty": [], "nothing": None, "text": "é"}
    document["extensions"], document["extensionsUsed"] = {"X_own": {"a": {}}}, ["X_own"]
    elbow_node = next(node for node in document["nodes"] if node["name"] == "left_elbow")
    del document["animations"]
    elbow_node["matrix"] = [0, 0, 1, 0, 0, 1, 0, 0, -1, 0, 0, 0, *elbow_node.pop("translation"), 1]
    rig = read_rig(pack_glb(document, binary))
    encoded = encode_motion(make_noisy_motion(), "glb", rig)
    assert encoded == encode_motion(make_noisy_motion(), "glb", rig)
    (tmp_path / "twice.glb").write_bytes(
        encode_motion(make_noisy_motion()[:5], "glb", read_rig(encoded))
    )

    output_document, output_binary = unpack_glb((tmp_path / "twice.glb").read_bytes())
    assert output_binary.startswith(binary)
    assert [animation["name"] for animation in output_document["animations"]] == [
        "gestures.1",
        "gestures",
    ]
    node_index = document["nodes"].index(elbow_node)
    assert output_document["nodes"].pop(node_index)["rotation"] == pytest.approx(
        [0, -(0.5**0.5), 0, 0.5**0.5], abs=1e-6
    )
    del document["nodes"][node_index], document["buffers"]
    for key, value in document.items():
        assert (
            output_document[key][: len(value)] if isinstance(value, list) else output_document[key]
        ) == value
    [result] = play_in_threejs(
        {"file": tmp_path / "twice.glb", "times": get_frame_times(make_noisy_motion()[:5])}
    )
    source = index_by_bone(get_joint_positions(make_noisy_motion()[:5]), SMPLX)
    assert (
        not result.errors
        and compute_limb_error(source, index_by_bone(result.positions, SMPLX)) < 0.1
    )


@pytest.mark.parametrize("roll_joints", [False, True])
def test_bvh_target_preserves_joint_names_and_unit(tmp_path, roll_joints):
    rig = read_rig(bvh.encode(decode_hierarchy(make_humanoid(roll_joints=roll_joints))))
    (tmp_path / "out.bvh").write_bytes(encode_motion(make_noisy_motion(), "bvh", rig))
    names, positions, _ = read_reference_positions(tmp_path / "out.bvh")
    bone_positions = index_by_bone(dict(zip(names, positions.swapaxes(0, 1), strict=True)), BEAT)
    assert (
        names == list(rig.skeleton.names)
        and compute_limb_error(get_source_positions(), bone_positions) < 0.1
    )
    # In centimetres. The rig's ankles are 7 above its toes, which are about 2 above the soles.
    toes = positions[:, [names.index("LeftToe"), names.index("RightToe")], 1].min(1)
    heels = np.minimum(bone_positions["leftFoot"], bone_positions["rightFoot"])[:, 1] - 7
    assert np.minimum(toes, heels) == pytest.approx(2, abs=2)


def test_single_axis_rig_uses_frames_for_t_pose():
    """Each joint's local X axis points along its bone, so the offsets do not form a body pose."""
    motion = retarget_motion(
        get_synthetic_take().motion[::5], read_rig(pack_glb(make_character("beat")))
    )
    skeleton, joint_frames = motion.skeleton, []
    for joint, children in enumerate(skeleton.children):
        bone = skeleton.offsets[children[0] if children else joint].numpy()
        axis = np.eye(3)[np.abs(bone).argmax()] * np.sign(bone[np.abs(bone).argmax()] + 1e-9)
        joint_frames.append(Rotation.align_vectors([axis], [[1, 0, 0]])[0].as_quat())
    joint_bases = torch.tensor(np.array(joint_frames)).float()
    inverse_rotation = rotations.invert(
        torch.cat([joint_bases, rotations.make_identity(1)])[list(skeleton.parents)]
    )
    offsets = rotations.rotate(inverse_rotation, skeleton.offsets).tolist()
    joints = [
        joint.model_copy(update={"offset": offset})
        for joint, offset in zip(skeleton.joints, map(tuple, offsets), strict=True)
    ]
    single_axis_motion = replace(
        motion,
        skeleton=type(skeleton)(joints=joints),
        rotations=rotations.multiply(
            rotations.multiply(inverse_rotation, motion.rotations), joint_bases
        ),
        translations=rotations.rotate(
            inverse_rotation[skeleton.translating_joints], motion.translations
        ),
    )
    torch.testing.assert_close(
        single_axis_motion.positions(), motion.positions(), atol=1e-5, rtol=0
    )
    expected = to_humanoid(motion).rotations
    reference_pose = single_axis_motion[:1]
    chunked = concatenate_clips(
        [
            to_humanoid(single_axis_motion[start : start + 7], reference_pose)
            for start in range(0, len(single_axis_motion), 7)
        ]
    )
    for actual in (to_humanoid(single_axis_motion), chunked):
        joint_indices = [
            j for j, name in enumerate(actual.skeleton.names) if "Arm" in name or "Leg" in name
        ]
        joint_indices += actual.skeleton.get_joint_indices(
            ["hips", "chest", "head", "leftHand", "rightFoot"]
        )
        assert (
            rotations.compute_geodesic_angle(actual.rotations, expected)[:, joint_indices].max()
            < 0.02
        )


def test_humanoid_rests_in_vrm_t_pose_and_is_chunk_invariant():
    whole = to_humanoid(make_noisy_motion())
    rest = replace(whole[:1], rotations=rotations.make_identity(1, 52))
    joint_positions = {name: position[0] for name, position in get_joint_positions(rest).items()}
    for first, second, direction in [
        ("leftUpperArm", "leftMiddleDistal", [1, 0, 0]),
        ("rightUpperArm", "rightHand", [-1, 0, 0]),
        ("leftUpperLeg", "leftFoot", [0, -1, 0]),
        ("rightThumbMetacarpal", "rightThumbDistal", [-1, 0, 1]),
    ]:
        assert (
            compute_angle_degrees(
                joint_positions[second] - joint_positions[first], np.array(direction)
            )
            < 0.01
        )
    assert (
        compute_angle_degrees(compute_palm_normal(joint_positions, "right"), np.array([0, -1, 0]))
        < 0.01
    )
    assert 0.8 < whole.skeleton.joints[0].offset[1] < 1.1  # The source's root offset is zero.
    assert compute_limb_error(get_source_positions(), get_joint_positions(whole)) < 0.1

    chunked = concatenate_clips(
        [
            to_humanoid(make_noisy_motion()[start:stop])
            for start, stop in ((0, 0), (0, 1), (1, 5), (5, 12))
        ]
    )
    torch.testing.assert_close(chunked.positions(), whole.positions())


def test_retargeting_preserves_foot_contacts_and_jumps():
    motion = get_synthetic_take().motion[:20]
    local_rotations, translations = motion.rotations.clone(), motion.translations.clone()
    local_rotations[:, 0] = rotations.from_expmap(
        torch.linspace(-0.1, 0.1, 20)[:, None] * torch.eye(3)[2]
    )
    ankles = SKELETON.get_joint_indices(["left_ankle", "right_ankle"])
    translations -= (
        replace(motion, rotations=local_rotations).positions()[:, ankles].mean(1, keepdim=True)
    )
    translations[10, 0, 1] += 0.4
    rig = read_rig(pack_glb(make_character("vrm", leg_segment_length=0.2)))
    joint_positions = get_joint_positions(
        retarget_motion(replace(motion, rotations=local_rotations, translations=translations), rig)
    )
    assert (
        np.ptp(
            (joint_positions["leftFoot"] + joint_positions["rightFoot"])[:, [0, 2]], axis=0
        ).max()
        < 1e-4
    )
    lower_foot_heights = np.minimum(joint_positions["leftFoot"], joint_positions["rightFoot"])[:, 1]
    assert (
        lower_foot_heights[10] > 0.22
        and np.abs(np.delete(lower_foot_heights, 10) - 0.08).max() < 0.005
    )


def test_upper_body_rig_gets_vertical_legs():
    motion = retarget_motion(
        make_noisy_motion(), decode_hierarchy(make_humanoid(legs=False)).skeleton
    )
    assert (
        compute_limb_error(get_source_positions(), index_by_bone(get_joint_positions(motion), BEAT))
        < 0.1
    )
    joint_positions = get_joint_positions(to_humanoid(motion))
    assert (
        compute_angle_degrees(
            joint_positions["leftFoot"] - joint_positions["leftUpperLeg"], np.array([0, -1, 0])
        ).max()
        < 0.1
    )
    assert (
        0 < np.minimum(joint_positions["leftFoot"], joint_positions["rightFoot"])[:, 1].mean() < 0.1
    )


def test_source_with_unknown_names_is_matched_by_shape():
    joints = [
        joint.model_copy(update={"name": f"n{index}"})
        for index, joint in enumerate(SKELETON.joints)
    ]
    actual = to_humanoid(replace(make_noisy_motion(), skeleton=type(SKELETON)(joints=joints)))
    assert (
        compute_limb_error(get_source_positions(), get_joint_positions(actual)) < 0.1
        and "head" in actual.skeleton.names
    )


LIMB_BONES = ("UpperArm", "LowerArm", "Hand", "UpperLeg", "LowerLeg", "Foot")
LIMB_MAP = {
    side + part: NAMING_SCHEMES["unknown"][side + part] for side in SIDES for part in LIMB_BONES
}


@pytest.mark.parametrize(
    "bone_map",
    [
        LIMB_MAP,
        json.dumps(LIMB_MAP, indent="\t").encode("utf-16"),
        "".join(f"{joint}: {bone}\r\n" for bone, joint in LIMB_MAP.items()).encode("utf-8-sig"),
    ],
    ids=["mapping", "JSON", "reversed YAML"],
)
def test_limb_bone_map_determines_remaining_body_bones(bone_map):
    actual = read_rig(pack_glb(make_character("unknown")), bone_map).bones
    assert actual == dict(list(NAMING_SCHEMES["unknown"].items())[:6]) | {
        side + part: NAMING_SCHEMES["unknown"][side + part]
        for side in SIDES
        for part in (*LIMB_BONES, "Shoulder", "Toes")
    }


def test_null_in_bone_map_excludes_bone():
    assert "head" not in read_rig(pack_glb(make_character()), b"head: null").bones


@pytest.mark.parametrize(
    ("bone_map", "message"),
    [
        (None, "no joint was recognised as leftUpperArm, .* name them in a bone map"),
        ({"leftUperArm": "a"}, "leftUperArm is not .* did you mean leftUpperArm"),
        (LIMB_MAP | {"head": "skull"}, "no joint named skull"),
        (LIMB_MAP | {"leftHand": LIMB_MAP["rightHand"]}, r"leftHand .* is not a descendant of"),
        (LIMB_MAP | {"rightFoot": None}, "no joint was recognised as rightFoot"),
        (b"- hips", "must contain `bone: joint` lines"),
        (b"hips: [a, b]", "one joint name"),
        (b"[" * 10_000, "nests over"),
        (b"leftHand: a\nleftHand:\xc2\xa0b", "line 2 sets leftHand again"),
    ],
    ids=range(9),
)
def test_invalid_bone_map_error_states_the_cause(bone_map, message):
    with pytest.raises(InputError, match=message):
        read_rig(pack_glb(make_character("unknown")), bone_map)


@pytest.mark.parametrize("scale", [[-1, 1, 1], [1, 2, 1], [0, 0, 0]])
def test_negative_zero_or_non_uniform_scale_is_rejected(scale):
    document = make_character()
    document["nodes"][0]["scale"] = scale
    with pytest.raises(InputError, match="Armature has a negative, zero or non-uniform scale"):
        read_rig(pack_glb(document))


def test_z_up_character_is_retargeted_upright():
    document = make_character("vrm")
    document["nodes"][0]["rotation"] = [0.5**0.5, 0, 0, 0.5**0.5]
    joint_positions = get_joint_positions(
        retarget_motion(make_noisy_motion(), read_rig(pack_glb(document)))
    )
    assert compute_limb_error(get_source_positions(), joint_positions) < 0.1
    assert np.minimum(joint_positions["leftToes"], joint_positions["rightToes"])[
        :, 1
    ] == pytest.approx(0.025, abs=0.02)


BANDAI_BONE_NAMES = {"UpperArm": "UpperArm", "LowerArm": "LowerArm", "Hand": "Hand", "Foot": "Foot"}
BANDAI_BONE_NAMES |= {"UpperLeg": "UpperLeg", "LowerLeg": "LowerLeg", "Toes": "Toes"}
REAL_RIG_BONE_NAMES = {
    "beat_wrong_header": BEAT,
    "mixed_rotation_orders": BEAT,
    "cmu_walk": BEAT,
    "blender_smplx_z_up": SMPLX,
    "bandai_six_channels": {
        side + bone: f"{name}_{side[0].upper()}"
        for side in SIDES
        for bone, name in BANDAI_BONE_NAMES.items()
    },
}


def test_real_rigs_as_source_and_as_target(samples):
    rigs = {name: read_rig(samples / f"bvh/{name}.bvh") for name in REAL_RIG_BONE_NAMES}
    for source, names in REAL_RIG_BONE_NAMES.items():
        motion = read_motion(samples / f"bvh/{source}.bvh", print).subsample(20)
        expected = index_by_bone(get_joint_positions(motion), names)
        for target, rig in rigs.items():
            written = bvh.decode(encode_motion(replace(motion, fps=30), "bvh", rig), print)
            actual = index_by_bone(get_joint_positions(written), REAL_RIG_BONE_NAMES[target])
            assert compute_limb_error(expected, actual) < 0.1, (source, target)
            if "leftLittleProximal" in expected and "leftLittleProximal" in actual:
                assert compute_palm_error(expected, actual) < 0.5, (source, target)
            ankle_heights = np.minimum(actual["leftFoot"], actual["rightFoot"])[:, 1]
            assert ankle_heights.min() > 0 and np.median(ankle_heights) < 0.13, (source, target)


def test_single_axis_rig_elbows_and_knees_rotate_about_hinge_axes(samples):
    motion = to_humanoid(read_motion(samples / "bvh/bandai_six_channels.bvh"))
    hinge_axes = {"leftLowerArm": [0, -1, 0], "rightLowerArm": [0, 1, 0], "leftLowerLeg": [1, 0, 0]}
    for bone, axis in hinge_axes.items():
        mean_rotation = rotations.to_expmap(
            motion.rotations[:, motion.skeleton.names.index(bone)]
        ).mean(0)
        assert compute_angle_degrees(mean_rotation.numpy(), np.array(axis)) < 15
