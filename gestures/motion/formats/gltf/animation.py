"""Converts between `Motion` and glTF animations."""

from collections import Counter
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from gestures.common.errors import InputError
from gestures.motion import kinematics, rotations
from gestures.motion.clip import MAX_FPS, Motion
from gestures.motion.formats.gltf.armature import read_armature
from gestures.motion.formats.gltf.container import Glb, GltfObject, get_item
from gestures.motion.skeleton import Skeleton

ANIMATION_NAME = "gestures"
MAX_ROTATIONS = 40_000_000  # Frames × joints: two hours of 90 joints at 60 fps.
_DEFAULT_FPS = 30.0
_COMPONENT_COUNTS = {"rotation": 4, "translation": 3}

type Tracks = dict[int, Tensor]  # Keyed by node: (frames, 4) rotations or (frames, 3) translations.


def add_animation(
    glb: Glb, rotation_tracks: Tracks, translation_tracks: Tracks, fps: float
) -> None:
    """Insert an animation at index 0, because players start the first animation."""
    total_frames = len(next(iter(translation_tracks.values())))
    times = (np.arange(total_frames) / fps).astype(np.float32)[:, None]
    if not total_frames or (times[1:] <= times[:-1]).any():
        raise InputError(
            f"glTF's float32 keyframe times cannot represent {total_frames} frames at {fps:g} fps"
        )
    time_accessors: dict[int, int] = {}
    samplers: list[dict[str, int]] = []
    channels = []
    for path, tracks in (("rotation", rotation_tracks), ("translation", translation_tracks)):
        for node, track in tracks.items():
            values, key_times = track.numpy(), times
            # Translation tracks keep every keyframe, so a static clip preserves its frame rate.
            if path == "rotation" and total_frames > 2 and (values == values[0]).all():
                values, key_times = values[:2], times[[0, -1]]
            if len(key_times) not in time_accessors:
                time_accessors[len(key_times)] = glb.add_array(key_times, with_bounds=True)
            channels.append({"sampler": len(samplers), "target": {"node": node, "path": path}})
            samplers.append(
                {"input": time_accessors[len(key_times)], "output": glb.add_array(values)}
            )
    animations = glb.document.setdefault("animations", [])
    is_name_used = any(animation.get("name") == ANIMATION_NAME for animation in animations)
    name = f"{ANIMATION_NAME}.{len(animations)}" if is_name_used else ANIMATION_NAME
    animations.insert(0, {"name": name, "samplers": samplers, "channels": channels})


def to_rotation_tracks(local_rotations: Tensor) -> Tensor:
    """(frames, joints, 4) -> (joints, frames, 4), normalized and without sign flips."""
    return rotations.unroll_quaternions(
        torch.nn.functional.normalize(local_rotations, dim=-1)
    ).transpose(0, 1)


class _Target(GltfObject):
    node: NonNegativeInt | None = None
    path: str


class _Channel(GltfObject):
    sampler: NonNegativeInt
    target: _Target


class _Sampler(GltfObject):
    input: NonNegativeInt
    output: NonNegativeInt
    interpolation: Literal["LINEAR", "STEP", "CUBICSPLINE"] = "LINEAR"


class _Animation(GltfObject):
    channels: list[_Channel] = Field(fail_fast=True)
    samplers: list[_Sampler] = Field(fail_fast=True)


def read_animation(glb: Glb) -> Motion:
    """Read the first animation. In a VRM file, joints are renamed to their VRM bone names."""
    if not glb.document.get("animations"):
        raise InputError("contains no animation")
    animation = _Animation.parse(glb.document["animations"][0])
    samplers = {
        (node, channel.target.path): get_item(animation.samplers, channel.sampler, "sampler")
        for channel in animation.channels
        if channel.target.path in _COMPONENT_COUNTS and (node := channel.target.node) is not None
    }
    if not samplers:
        raise InputError("the first animation has no rotation or translation channel")
    armature = read_armature(glb, (node for node, _ in samplers))
    times, fps = _infer_frame_times(
        glb, [sampler.input for sampler in samplers.values()], len(armature.nodes)
    )

    bone_by_joint = {joint: bone for bone, joint in armature.vrm_bones.items()}
    names = [
        bone_by_joint.get(name, f"{name}.node" if name in armature.vrm_bones else name)
        for name in armature.skeleton.names
    ]
    skeleton = Skeleton(
        joints=tuple(
            joint.model_copy(update={"name": name, "translates": (node, "translation") in samplers})
            for joint, name, node in zip(
                armature.skeleton.joints, names, armature.nodes, strict=True
            )
        )
    )
    rest = kinematics.make_zero_pose(skeleton)
    local_rotations = rest.rotations.repeat(len(times), 1, 1)
    translations = rest.translations.repeat(len(times), 1, 1)
    for (node, path), sampler in samplers.items():
        joint, values = (
            armature.nodes.index(node),
            _evaluate_sampler(glb, sampler, _COMPONENT_COUNTS[path], times),
        )
        parent_rotation = armature.parent_rotations[joint]
        if path == "rotation":
            values = values / values.norm(dim=1, keepdim=True)
            local_rotations[:, joint] = kinematics.change_basis(
                values, parent_rotation, armature.node_rotations[joint]
            )
        else:
            track = rotations.rotate(parent_rotation, values * armature.parent_scales[joint])
            translations[:, skeleton.translating_joints.index(joint)] = track
    if not (local_rotations.isfinite().all() and (translations.abs() < 1e6).all()):
        raise InputError("is corrupt: the animation contains an invalid rotation or translation")
    return Motion(skeleton, local_rotations, translations, fps)


def _infer_frame_times(
    glb: Glb, time_accessors: list[int], joint_count: int
) -> tuple[np.ndarray, float]:
    """Return frame times and fps: the keyframe rate if it is uniform, or else `_DEFAULT_FPS`."""
    duration, key_times, keyframe_count = 0.0, np.zeros(1), 0
    for accessor, use_count in Counter(time_accessors).items():
        times = glb.read_accessor(accessor, 1)[:, 0].astype(float)
        if (keyframe_count := keyframe_count + use_count * len(times)) > 2 * MAX_ROTATIONS:
            raise InputError(f"is too long: it has over {2 * MAX_ROTATIONS:,} keyframes")
        if times[0] < 0 or (times[1:] < times[:-1]).any():
            raise InputError("is corrupt: keyframe times must be non-negative and ascending")
        duration, key_times = max(duration, times[-1]), max(key_times, times, key=len)
    fps = (len(key_times) - 1) / max(key_times[-1] - key_times[0], 1e-9)
    is_uniform = np.abs(np.diff(key_times) * fps - 1).max(initial=0) < 0.1
    fps = round(float(fps), 3) if is_uniform and 10 <= round(fps, 3) <= MAX_FPS else _DEFAULT_FPS
    total_frames = round(duration * fps) + 1
    if total_frames * joint_count > MAX_ROTATIONS:
        raise InputError(f"is too long: frames × joints is over {MAX_ROTATIONS:,}")
    return np.arange(total_frames) / fps, fps


def _evaluate_sampler(
    glb: Glb, sampler: _Sampler, component_count: int, times: np.ndarray
) -> Tensor:
    key_times = glb.read_accessor(sampler.input, 1)[:, 0]
    values = torch.from_numpy(glb.read_accessor(sampler.output, component_count))
    if len(values) != len(key_times) * (3 if sampler.interpolation == "CUBICSPLINE" else 1):
        raise InputError(f"is corrupt: accessor {sampler.output} does not match the keyframe count")
    key_positions = torch.from_numpy(
        np.interp(times.astype(np.float32), key_times, np.arange(len(key_times)))
    )
    lower, upper, t = (
        key_positions.floor().long(),
        key_positions.ceil().long(),
        key_positions.frac().float()[:, None],
    )
    if sampler.interpolation == "STEP":
        return values[lower]
    if sampler.interpolation == "LINEAR":
        interpolate = rotations.slerp if component_count == 4 else torch.lerp
        return interpolate(values[lower], values[upper], t)
    in_tangents, points, out_tangents = values.view(-1, 3, component_count).unbind(1)
    interval = (torch.from_numpy(key_times)[upper] - torch.from_numpy(key_times)[lower])[:, None]
    tangent_term = interval * t * (1 - t) * ((1 - t) * out_tangents[lower] - t * in_tangents[upper])
    return torch.lerp(points[lower], points[upper], t * t * (3 - 2 * t)) + tangent_term
