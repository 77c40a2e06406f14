"""Builds glTF characters as other tools export them, using SciPy and no project code."""

import json
import struct

import numpy as np
from scipy.spatial.transform import Rotation

SIDE_SIGNS = {"left": 1, "right": -1}
FINGER_Z_OFFSETS = {"Index": 0.03, "Middle": 0.01, "Ring": -0.01, "Little": -0.03}
PHALANGES = ("Proximal", "Intermediate", "Distal")
THUMB_PHALANGES = ("Metacarpal", "Proximal", "Distal")


def _make_naming_scheme(torso_names, limb_names, format_finger_name, format_side_name):
    parts = ["Shoulder", "UpperArm", "LowerArm", "Hand", "UpperLeg", "LowerLeg", "Foot", "Toes"]
    torso_bones = ["hips", "spine", "chest", "upperChest", "neck", "head"]
    names = dict(zip(torso_bones, torso_names.split(), strict=True))
    for side in SIDE_SIGNS:
        side_names = dict(zip(parts, limb_names.split(), strict=True))
        for digit in ("Thumb", *FINGER_Z_OFFSETS):
            for number, part in enumerate(
                THUMB_PHALANGES if digit == "Thumb" else PHALANGES, start=1
            ):
                side_names[digit + part] = format_finger_name(
                    digit.replace("Little", "Pinky"), number
                )
        names |= {side + part: format_side_name(side, name) for part, name in side_names.items()}
    return names


BEAT = _make_naming_scheme(
    "Hips Spine Spine1 Spine2 Neck Head",
    "Shoulder Arm ForeArm Hand UpLeg Leg Foot ToeBase",
    "Hand{}{}".format,
    lambda side, name: side.title() + name,
)
SMPLX = _make_naming_scheme(
    "pelvis spine1 spine2 spine3 neck head",
    "collar shoulder elbow wrist hip knee ankle foot",
    lambda digit, number: f"{digit.lower()}{number}",
    "{}_{}".format,
)
NAMING_SCHEMES = {
    "beat": BEAT,
    "mixamo": {bone: f"mixamorig:{name}" for bone, name in BEAT.items()},
    "sketchfab": {
        bone: f"mixamorig7{name}_0{index}" for index, (bone, name) in enumerate(BEAT.items())
    },
    "smplx": SMPLX,
    "vrm": {bone: bone for bone in BEAT},
    "unreal": _make_naming_scheme(
        "pelvis spine_01 spine_02 spine_03 neck_01 head",
        "clavicle upperarm lowerarm hand thigh calf foot ball",
        lambda digit, number: f"{digit.lower()}_0{number}",
        lambda side, name: f"{name}_{side[0]}",
    ),
    "vroid": _make_naming_scheme(
        "J_Bip_C_Hips J_Bip_C_Spine J_Bip_C_Chest J_Bip_C_UpperChest J_Bip_C_Neck J_Bip_C_Head",
        "Shoulder UpperArm LowerArm Hand UpperLeg LowerLeg Foot ToeBase",
        lambda digit, number: f"{digit.replace('Pinky', 'Little')}{number}",
        lambda side, name: f"J_Bip_{side[0].upper()}_{name}",
    ),
    "unknown": {bone: f"bone{number:03}" for number, bone in enumerate(BEAT)},
}
# Left-side rotations from the T-pose, in degrees about the world axes.
REST_POSES = {
    "T": {},
    "A": {"UpperArm": (0, 0, -50), "LowerArm": (0, -30, 0), "UpperLeg": (0, 0, 7)}
    | {"Foot": (0, 0, -7), "IndexProximal": (0, 0, -25)},
    "palms forward": {"UpperArm": (0, 0, -85), "LowerArm": (-90, 0, 0)},
}


def make_t_pose_tree(leg_segment_length=0.4):
    """Return each bone's parent and offset.

    Marker nodes locate palm normals, soles and the nose.
    """
    tree = {
        "hips": (None, (0, 2 * leg_segment_length + 0.13, 0)),
        "spine": ("hips", (0, 0.1, 0)),
        "chest": ("spine", (0, 0.12, -0.01)),
        "upperChest": ("chest", (0, 0.13, -0.01)),
        "neck": ("upperChest", (0, 0.15, 0)),
        "head": ("neck", (0, 0.1, 0.02)),
        "nose": ("head", (0, 0, 0.1)),
    }
    for side, x_sign in SIDE_SIGNS.items():
        chains = [
            ("upperChest", {"Shoulder": (0.05, 0.1, 0), "UpperArm": (0.12, 0, 0)}),
            (f"{side}UpperArm", {"LowerArm": (0.27, 0, 0), "Hand": (0.24, 0, 0)}),
            (f"{side}UpperArm", {"Twist": (0.13, 0, 0)}),
            (f"{side}Hand", {"Facing": (0, -0.05, 0)}),
            ("hips", {"UpperLeg": (0.09, -0.05, 0), "LowerLeg": (0, -leg_segment_length, 0)}),
            (f"{side}LowerLeg", {"Foot": (0, -leg_segment_length, 0), "Toes": (0, -0.06, 0.12)}),
            (f"{side}Foot", {"Heel": (0, -0.08, 0)}),
            (f"{side}Toes", {"Sole": (0, -0.02, 0)}),
            (f"{side}Hand", {f"Thumb{part}": (0.025, 0, 0.025) for part in THUMB_PHALANGES}),
        ]
        for finger, z in FINGER_Z_OFFSETS.items():
            offsets = [(0.09, 0, z - 0.01), (0.035, 0, 0), (0.025, 0, 0)]
            bones = dict(zip((finger + part for part in PHALANGES), offsets, strict=True))
            chains.append((f"{side}Hand", bones))
        for parent, bones in chains:
            for part, offset in bones.items():
                tree[side + part], parent = (
                    (parent, np.multiply(offset, (x_sign, 1, 1))),
                    side + part,
                )
    return tree


def pack_glb(document, binary=b""):
    text = json.dumps(document).encode()
    chunks = [(b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", binary)][: 1 + bool(binary)]
    body = b"".join(
        struct.pack("<I4s", len(data), chunk_type) + data for chunk_type, data in chunks
    )
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def unpack_glb(data):
    (length,) = struct.unpack_from("<I", data, 12)
    return json.loads(data[20 : 20 + length]), data[28 + length :]


def make_character(
    scheme="mixamo",
    pose="T",
    axes_seed=None,
    scale=1,
    heading=0,
    leg_segment_length=0.4,
    omitted_bones=(),
    vrm=None,
):
    """Return a glTF document.

    `axes_seed` seeds a random coordinate frame for each node. `vrm` is the VRM version, 0 or 1.
    """
    names, rng = NAMING_SCHEMES[scheme], np.random.default_rng(axes_seed)
    heading_rotation = Rotation.from_euler("y", heading, degrees=True)
    world_rotations, positions, parents = {None: heading_rotation}, {None: np.zeros(3)}, {}
    for bone, (parent, offset) in make_t_pose_tree(leg_segment_length).items():
        side = next((side for side in SIDE_SIGNS if bone.startswith(side)), "")
        x_sign = SIDE_SIGNS.get(side, 1)
        rotation_vector = np.multiply(
            REST_POSES[pose].get(bone.removeprefix(side), (0, 0, 0)), (1, x_sign, x_sign)
        )
        world_rotations[bone] = world_rotations[parent] * Rotation.from_rotvec(
            rotation_vector, degrees=True
        )
        positions[bone] = positions[parent] + world_rotations[parent].apply(offset)
        parents[bone] = parents[parent] if parent in omitted_bones else parent
    floor_height = min(positions[f"{side}Heel"][1] for side in SIDE_SIGNS)
    for bone in parents:
        positions[bone][1] -= floor_height

    included_bones = [None, *(bone for bone in parents if bone not in omitted_bones)]
    node_frames = {
        bone: Rotation.identity() if axes_seed is None else Rotation.random(rng=rng)
        for bone in included_bones
    }
    nodes = [
        {"name": "Armature", "rotation": node_frames[None].as_quat().tolist(), "scale": [scale] * 3}
    ]
    for bone in included_bones[1:]:
        parent = parents[bone]
        offset = node_frames[parent].inv().apply(positions[bone] - positions[parent]) / scale
        rotation = (node_frames[parent].inv() * node_frames[bone]).as_quat()
        nodes[included_bones.index(parent)].setdefault("children", []).append(len(nodes))
        name = names.get(bone, bone)
        nodes.append({"name": name, "translation": offset.tolist(), "rotation": rotation.tolist()})
    document = {"asset": {"version": "2.0"}, "scene": 0, "scenes": [{"nodes": [0]}], "nodes": nodes}
    bones = {bone: included_bones.index(bone) for bone in included_bones if bone in names}
    if vrm == 1:
        humanoid = {"humanBones": {bone: {"node": node} for bone, node in bones.items()}}
        meta = {"name": "test", "authors": ["test"], "licenseUrl": "https://vrm.dev/licenses/1.0/"}
        extensions = {"VRMC_vrm": {"specVersion": "1.0", "meta": meta, "humanoid": humanoid}}
    elif vrm == 0:
        vrm0_bones = (
            (bone.replace("bProximal", "bIntermediate").replace("Metacarpal", "Proximal"), node)
            for bone, node in bones.items()
        )
        humanoid = {"humanBones": [{"bone": bone, "node": node} for bone, node in vrm0_bones]}
        extensions = {"VRM": {"specVersion": "0.0", "meta": {}, "humanoid": humanoid}}
    else:
        return document
    return document | {"extensions": extensions, "extensionsUsed": list(extensions)}
