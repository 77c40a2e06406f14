"""BVH reader and writer. Position channels replace a joint's offset, as in Blender."""

import codecs
import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.common.text_files import parse_number
from gestures.motion import rotations
from gestures.motion.anatomy import Anatomy, find_anatomy
from gestures.motion.clip import COMMON_FRAME_RATES, MAX_FPS, Motion, split_frame_blocks
from gestures.motion.formats import bvh_hierarchy, bvh_rows, euler_curves
from gestures.motion.skeleton import Joint, Skeleton

_ADULT_ARM_LENGTH = 0.53  # Metres from shoulder to wrist.
_COMMON_UNITS = (1.0, 0.0254, 0.01, 0.001)
_Z_UP_TO_Y_UP = rotations.from_expmap(torch.tensor([-math.pi / 2, 0, 0]))
_MOTION_HEADER = re.compile(
    rb"\bMOTION\s++Frames\s*+:?\s*+(\S{1,20})\s++Frame\s*+Time\s*+:?\s*+(\S++)[^\n]*+\n?", re.I
)
_MAX_HIERARCHY_BYTES = 4 << 20


def decode(data: bytes, notify: Callable[[str], None]) -> Motion:
    """Parse a BVH file. `notify` receives a message for each defect that was repaired."""
    try:
        return _parse_motion(data, notify)
    except MemoryError:
        raise InputError("does not fit in this machine's memory") from None


def _parse_motion(data: bytes, notify: Callable[[str], None]) -> Motion:
    # The frame rows make up most of a file, so they are parsed as bytes without decoding.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = storage.decode_text(data).encode(errors="replace")
    if b"\n" not in data[:1000]:
        data = data.replace(b"\r", b"\n")
    header = _MOTION_HEADER.search(data, 0, _MAX_HIERARCHY_BYTES)
    if header is None:
        raise InputError("is not a BVH file: the MOTION, Frames and Frame Time lines are missing")
    declared_frames, frame_time = (token.decode(errors="replace") for token in header.groups())
    joints, channels = bvh_hierarchy.parse_hierarchy(
        storage.decode_text(data[: header.start()]), notify
    )
    fps = _parse_frame_rate(frame_time.replace(",", "."))
    column_indices = {
        key: column
        for column, key in enumerate(
            (joint, name) for joint, names in enumerate(channels) for name in names
        )
    }
    # A locale-dependent exporter writes decimal commas throughout the file.
    decimal_comma = "," in frame_time
    values = bvh_rows.parse_rows(
        data, header.end(), len(column_indices), len(joints), decimal_comma, notify
    )
    if not len(values):
        if parse_number(declared_frames) != 0:
            raise InputError("has no frames in its MOTION section")
        notify("the file has a skeleton but no frames; it was read as one rest-pose frame")
        values = np.array(
            [[_get_rest_value(joints[j], name) for j, name in column_indices]], np.float32
        )
    elif len(values) != parse_number(declared_frames):
        notify(f"the header declares {declared_frames} frames, but the file contains {len(values)}")
    for (joint, name), column in column_indices.items():
        if name.endswith("SCALE") and abs(values[:, column] - 1).max() > 1e-4:
            raise InputError(f"scales the joint {joints[joint].name}; scale channels must be 1")

    joints, translations = _read_positions(joints, values, column_indices)
    try:
        anatomy = find_anatomy(Skeleton(joints=tuple(joints)))
    except InputError:
        anatomy = None
    unit = _infer_unit(anatomy)
    skeleton = Skeleton(joints=tuple(_scale_joint(joint, unit) for joint in joints), file_unit=unit)
    motion = Motion(
        skeleton, _read_rotations(skeleton, values, column_indices), translations * unit, fps
    )
    if anatomy and _is_z_up(motion, anatomy):
        z_up_skeleton = Skeleton(joints=skeleton.joints, file_unit=unit, file_up="Z")
        return replace(motion, skeleton=z_up_skeleton).rotate(_Z_UP_TO_Y_UP)
    return motion


def _get_rest_value(joint: Joint, channel: str) -> float:
    if channel.endswith("POSITION"):
        return joint.offset["XYZ".index(channel[0])]
    return float(channel.endswith("SCALE"))


type ColumnIndices = dict[tuple[int, str], int]  # Keyed by (joint index, channel name).


def _read_positions(
    joints: list[Joint], values: np.ndarray, column_indices: ColumnIndices
) -> tuple[list[Joint], Tensor]:
    """Return the updated joints, and translations (frames, translating joints, 3) in file units."""
    updated_joints, tracks = [], []
    for index, joint in enumerate(joints):
        if joint.translates or not index:
            offset = np.array(joint.offset, np.float32)
            axes = [
                axis for axis in range(3) if (index, f"{'XYZ'[axis]}POSITION") in column_indices
            ]
            channel_values = values[
                :, [column_indices[index, f"{'XYZ'[axis]}POSITION"] for axis in axes]
            ]
            track = np.tile(offset, (len(values), 1))
            # Some exporters write channels relative to the offset, so the values are near zero.
            is_additive = (
                index
                and np.linalg.norm(channel_values, axis=1).max() < np.linalg.norm(offset[axes]) / 4
            )
            track[:, axes] = channel_values + offset[axes] if is_additive else channel_values
            if is_additive and not channel_values.any():
                # Readers interpret all-zero position channels differently, so drop them.
                joint = joint.model_copy(update={"translates": False})
            else:
                tracks.append(track)
        updated_joints.append(joint)
    return updated_joints, torch.from_numpy(np.stack(tracks, 1))


def _read_rotations(
    skeleton: Skeleton, values: np.ndarray, column_indices: ColumnIndices
) -> Tensor:
    local_rotations = torch.from_numpy(np.empty((len(values), len(skeleton.joints), 4), np.float32))
    for order, joint_indices in _group_by_euler_order(skeleton).items():
        columns = np.array(
            [
                [column_indices.get((j, f"{axis}ROTATION"), -1) for j in joint_indices]
                for axis in order
            ]
        )
        to_radians = np.where(columns >= 0, math.pi / 180, 0).astype(np.float32)[:, :, None]
        for block in split_frame_blocks(len(values)):
            # Trigonometric functions are several times faster when each channel is contiguous.
            angles = torch.from_numpy(values[block].T[columns] * to_radians).permute(2, 1, 0)
            local_rotations[block, joint_indices] = rotations.from_euler(angles, order)
    return local_rotations


def encode(motion: Motion) -> bytes:
    """Encode `motion` as BVH, in the unit and up axis of the skeleton's source file."""
    skeleton = motion.skeleton
    if skeleton.file_up == "Z":
        motion = motion.rotate(rotations.invert(_Z_UP_TO_Y_UP))
    translations = (motion.translations / skeleton.file_unit).detach().cpu().numpy()
    position_joints = set(skeleton.translating_joints)
    if len(position_joints) > 1 and not skeleton.joints[0].translates:
        # Some readers add the root's position channels to its offset; omit them if it is static.
        root_offset = np.array(skeleton.joints[0].offset) / skeleton.file_unit
        position_joints -= {0} if np.allclose(translations[:, 0], root_offset, atol=1e-6) else set()
    start_columns, column_count = {}, 0  # Column of each joint's first rotation channel.
    for joint in skeleton.get_subtree(0):
        start_columns[joint] = column_count + 3 * (joint in position_joints)
        column_count = start_columns[joint] + 3
    table = np.empty((len(motion), column_count), np.float32)
    for track, joint in enumerate(skeleton.translating_joints):
        if joint in position_joints:
            table[:, start_columns[joint] - 3 : start_columns[joint]] = translations[:, track]
    for order, joint_indices in _group_by_euler_order(skeleton).items():
        columns = np.array([[start_columns[joint]] for joint in joint_indices]) + np.arange(3)
        for block, degrees in euler_curves.iter_euler_blocks(
            motion.rotations, joint_indices, order
        ):
            table[block, columns] = degrees
    lines = ["HIERARCHY", *bvh_hierarchy.format_joint(skeleton, position_joints), "MOTION"]
    lines += [f"Frames: {len(motion)}", f"Frame Time: {1 / motion.fps:.9f}", ""]
    return bvh_rows.encode_rows("\n".join(lines).encode(), table)


def _group_by_euler_order(skeleton: Skeleton) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for index, joint in enumerate(skeleton.joints):
        groups.setdefault(joint.order, []).append(index)
    return groups


def _parse_frame_rate(frame_time: str) -> float:
    if not 0.999 / MAX_FPS <= (seconds := parse_number(frame_time)) <= 1:
        raise InputError(
            f"Frame Time must be between {1 / MAX_FPS} and 1 second, not {frame_time[:20]}"
        )
    # "0.008333" means 120 fps, not 120.005, which would drift by three frames in ten minutes.
    precision = 10.0 ** -min(len(frame_time.partition(".")[2]), 7)
    candidates = (
        fps
        for fps in (*COMMON_FRAME_RATES, round(1 / seconds))
        if abs(1 / fps - seconds) < min(precision, seconds / 20)
    )
    return float(
        min(
            candidates,
            key=lambda fps: (fps not in COMMON_FRAME_RATES, abs(1 / fps - seconds)),
            default=1 / seconds,
        )
    )


def _infer_unit(anatomy: Anatomy | None) -> float:
    """Return metres per file unit: a common unit that gives adult size, or else an exact scale."""
    if anatomy is None:
        return 0.01
    arm_length = max(anatomy.arms[0].length, 1e-9)
    unit = min(_COMMON_UNITS, key=lambda unit: abs(math.log(arm_length * unit / _ADULT_ARM_LENGTH)))
    return (
        unit
        if 0.6 < arm_length * unit / _ADULT_ARM_LENGTH < 1.5
        else _ADULT_ARM_LENGTH / arm_length
    )


def _scale_joint(joint: Joint, unit: float) -> Joint:
    offset, tip = (
        vector and tuple(unit * value for value in vector) for vector in (joint.offset, joint.tip)
    )
    return joint.model_copy(update={"offset": offset, "tip": tip})


def _is_z_up(motion: Motion, anatomy: Anatomy) -> bool:
    positions = motion.subsample().positions().mean(0)
    _, y, z = positions[[arm.upper for arm in anatomy.arms]].mean(0) - positions[anatomy.hips]
    return bool(z > abs(y))
