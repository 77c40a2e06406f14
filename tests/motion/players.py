"""Plays files in third-party glTF loaders, and compares bodies by joint positions only."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

JS_TOOLS_DIRECTORY = Path(__file__).parents[1] / "js"
LIMB_SEGMENTS = [("UpperArm", "LowerArm"), ("LowerArm", "Hand"), ("UpperLeg", "LowerLeg")]
LIMB_SEGMENTS += [("LowerLeg", "Foot")]


@dataclass
class PlaybackResult:
    errors: list  # From the Khronos validator, as are `validator_warnings`.
    validator_warnings: list
    warnings: list  # From three.js.
    seconds: float
    rest_positions: dict  # Node name -> (3,) world position.
    positions: dict  # Node name -> (frames, 3) world positions.
    rest_bounding_box: list  # Minimum and maximum corner of the skinned mesh.
    bounding_boxes: list


def require_js_tools():
    """Fail instead of skipping: these loaders are the only independent check of the glTF."""
    if not (shutil.which("node") and (JS_TOOLS_DIRECTORY / "node_modules").is_dir()):
        pytest.fail("needs Node, and `npm ci` in tests/js", pytrace=False)


def play_in_threejs(*jobs):
    """Each job has a `file`, the `times` to sample and, for a VRMA file, an optional `avatar`."""
    require_js_tools()
    request = json.dumps(jobs, default=str)
    process = subprocess.run(
        ["node", JS_TOOLS_DIRECTORY / "play.js"],
        input=request,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return [
        PlaybackResult(
            *(result.get(key) for key in ("errors", "validatorWarnings", "warnings", "seconds")),
            dict(zip(result["names"], np.array(result["rest"]["positions"]), strict=True)),
            {
                name: np.array([frame["positions"][node] for frame in result["frames"]])
                for node, name in enumerate(result["names"])
            },
            result["rest"]["box"],
            [frame["box"] for frame in result["frames"]],
        )
        for result in json.loads(process.stdout)
    ]


def get_joint_positions(motion):
    return dict(zip(motion.skeleton.names, motion.positions().numpy().swapaxes(0, 1), strict=True))


def index_by_bone(positions, joint_names):
    return {bone: positions[name] for bone, name in joint_names.items() if name in positions}


def compute_angle_degrees(first, second):
    sine = np.linalg.norm(np.cross(first, second), axis=-1)
    return np.degrees(np.arctan2(sine, (first * second).sum(-1)))


def compute_limb_error(first, second):
    """Return the largest angle in degrees between corresponding limb segments.

    `first` and `second` map bone names to (frames, 3) positions.
    """
    pairs = [
        (side + parent, side + child)
        for side in ("left", "right")
        for parent, child in LIMB_SEGMENTS
    ]
    return max(
        compute_angle_degrees(first[child] - first[parent], second[child] - second[parent]).max()
        for parent, child in pairs
        if parent in first and parent in second
    )


def compute_palm_normal(positions, side):
    """Return the (frames, 3) palm normal, computed from the wrist and three knuckles."""
    wrist_to_knuckle = positions[f"{side}MiddleProximal"] - positions[f"{side}Hand"]
    knuckle_span = positions[f"{side}IndexProximal"] - positions[f"{side}LittleProximal"]
    return np.cross(wrist_to_knuckle, knuckle_span) * (1 if side == "left" else -1)


def compute_palm_error(first, second):
    return max(
        compute_angle_degrees(
            compute_palm_normal(first, side), compute_palm_normal(second, side)
        ).max()
        for side in ("left", "right")
    )
