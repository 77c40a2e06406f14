import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gestures import InputError
from gestures.motion import rotations
from gestures.motion.formats import bvh, bvh_rows
from tests.motion.formats.test_files import UNUSUAL_BVH, VALID_BVH, decode_text
from tests.properties import BYTE_EDITS, apply_edits, given_seeded

ROTATION_CHANNELS = [f"{axis}rotation" for axis in "XYZ"]
POSITION_CHANNELS = [f"{axis}position" for axis in "XYZ"]


def compute_reference_positions(text):
    """Return joint names and (frames, joints, 3) positions in file units, by Blender's rules."""
    header, _, rows = text.partition("Frame Time:")
    columns = iter(np.loadtxt(rows.splitlines()[1:], ndmin=2).T)
    total_frames = len(rows.strip().splitlines()) - 1
    names, positions, stack = (
        [],
        [],
        [(Rotation.identity(total_frames), np.zeros((total_frames, 3)))],
    )
    for keyword, *tokens in filter(None, map(str.split, header.splitlines())):
        if keyword in ("ROOT", "JOINT"):
            names.append(" ".join(tokens))
        elif keyword == "End":
            stack.append(None)
        elif keyword == "OFFSET":
            offset = np.tile(np.array(tokens, float), (total_frames, 1))
        elif keyword == "CHANNELS":
            parent_rotation, origin = stack[-1]
            rotation = parent_rotation
            for channel in tokens[1:]:
                if channel in POSITION_CHANNELS:
                    offset[:, POSITION_CHANNELS.index(channel)] = next(columns)
                else:
                    rotation *= Rotation.from_euler(
                        channel[0], next(columns)[:, None], degrees=True
                    )
            positions.append(origin + parent_rotation.apply(offset))
            stack.append((rotation, positions[-1]))
        elif keyword == "}":
            stack.pop()
    return names, np.stack(positions, 1)


def assert_round_trip(text):
    """Assert that decoding and encoding moves no joint by over 0.01% of the skeleton's height."""
    expected = compute_reference_positions(text)
    actual = compute_reference_positions(bvh.encode(decode_text(text)[0]).decode())
    assert expected[0] == actual[0]
    height = np.ptp(expected[1][0], axis=0).max()
    assert np.linalg.norm(actual[1] - expected[1], axis=-1).max() < 1e-4 * height


@st.composite
def bvh_files(draw):
    """Generate a BVH file with an arbitrary hierarchy, and arbitrary channels on each joint."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    scale, joint_ids, columns = draw(st.sampled_from([0.1, 4, 10, 100])), itertools.count(), []

    def draw_joint_lines(depth):
        channel_set = draw(
            st.sampled_from(
                [
                    ROTATION_CHANNELS,
                    ROTATION_CHANNELS,
                    ROTATION_CHANNELS + POSITION_CHANNELS,
                    [],
                    ROTATION_CHANNELS[:2],
                    POSITION_CHANNELS[1:],
                ]
            )
        )
        channels = draw(
            st.permutations(channel_set if depth != 1 else channel_set or ROTATION_CHANNELS)
        )
        offset = rng.uniform(1, 2, 3) * rng.choice([-scale, scale], 3)
        for channel in channels:
            if channel in POSITION_CHANNELS:
                columns.append(offset[POSITION_CHANNELS.index(channel)] * rng.uniform(0.8, 1.2, 4))
            else:
                columns.append([*rng.uniform(-400, 400, 2), *rng.choice([0, 90, -90], 2)])
        name = draw(st.sampled_from(["j", "rig:Left Arm ", "Bip01 End ", "骨"])) + str(
            next(joint_ids)
        )
        lines = [f"{'JOINT' if depth else 'ROOT'} {name}", "{", "OFFSET {} {} {}".format(*offset)]
        lines.append(f"CHANNELS {len(channels)} {' '.join(channels)}")
        for _ in range(draw(st.integers(depth == 0, 2)) if depth < 4 else 0):
            lines += draw_joint_lines(depth + 1)
        return [*lines, "}"]

    lines = ["HIERARCHY", *draw_joint_lines(0), "MOTION", "Frames: 4", "Frame Time: 0.04"]
    return "\n".join(lines + [" ".join(map(str, row)) for row in np.transpose(columns)])


@given_seeded(100, text=bvh_files())
def test_arbitrary_skeleton_round_trips(text):
    assert_round_trip(text)


def test_real_files_round_trip(samples):
    paths = sorted([*samples.glob("bvh/*.bvh"), *samples.glob("beat/**/*.bvh")])
    assert len(paths) == 6
    for path in paths:
        assert_round_trip(path.read_text())


@given_seeded(
    100, values=st.lists(st.floats(-(2.0**29), 2.0**29, width=32), min_size=1, max_size=6)
)
def test_row_encoding_matches_python_formatting(values):
    written = bvh_rows.encode_rows(b"", np.array([values] * 2, np.float32)).decode()
    assert written == (" ".join(f"{value:z.5f}" for value in values) + "\n") * 2


FRAME_RATES = st.sampled_from([15, 23.976, 24, 29.97, 30, 60, 120])


@given_seeded(40, source_fps=FRAME_RATES, target_fps=FRAME_RATES, total_frames=st.integers(1, 50))
def test_resampling_preserves_duration_across_angle_wrap(source_fps, target_fps, total_frames):
    """The root rotates at 200° per second, and its angle wraps at 180° in the file."""
    angles = (170 + 200 * np.arange(total_frames) / source_fps + 180) % 360 - 180
    text = (
        UNUSUAL_BVH[: UNUSUAL_BVH.index("Frames")]
        + f"Frames: {total_frames}\nFrame Time: {1 / source_fps:.9f}\n"
    )
    text += "".join(f"0 90 0 0 {angle} 0 0 0 0 10 0 0 0\n" for angle in angles)
    decoded = bvh.decode(bvh.encode(decode_text(text)[0].resample(target_fps)), pytest.fail)
    assert decoded.fps == pytest.approx(target_fps)
    assert -1e-6 < decoded.seconds - total_frames / source_fps < 1 / target_fps
    times = (torch.arange(len(decoded)) / target_fps).clamp(max=(total_frames - 1) / source_fps)
    expected = rotations.from_expmap((170 + 200 * times).deg2rad()[:, None] * torch.eye(3)[0])
    assert rotations.compute_geodesic_angle(decoded.rotations[:, 1], expected).max() < math.radians(
        0.01
    )


@pytest.mark.parametrize(
    "text", [UNUSUAL_BVH, "\n".join(VALID_BVH.splitlines()[:-238])], ids=["unusual", "humanoid"]
)
@given_seeded(150, edits=BYTE_EDITS)
def test_mutated_file_decodes_to_finite_motion_or_raises_input_error(text, edits):
    try:
        motion = bvh.decode(apply_edits(text.encode(), edits), lambda _: None)
    except InputError as error:
        assert len(str(error)) < 300
        return
    assert len(motion) and motion.positions().isfinite().all()


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace(".", ","),
        lambda text: text.replace("Frames:", "frames :").replace("rotation", "Rotation"),
        lambda text: text.replace("\n", " ", text[: text.index("MOTION")].count("\n")),
        lambda text: "# exported\n" + text + "\x1a\0\0",
    ],
)
def test_exporter_format_variants_decode_identically(transform):
    motion, messages = decode_text(transform(VALID_BVH))
    assert torch.equal(motion.positions(), decode_text(VALID_BVH)[0].positions()) and not messages


def test_duplicate_joint_names_are_renamed():
    motion, messages = decode_text(UNUSUAL_BVH.replace("hinge", "limb"))
    assert motion.skeleton.names[2:] == ("limb", "limb_3") and "limb_3" in messages[0]


def test_file_without_frames_decodes_to_rest_pose():
    motion, messages = decode_text(
        UNUSUAL_BVH[: UNUSUAL_BVH.index("Frames")] + "Frames: 0\nFrame Time: 0.04\n"
    )
    np.testing.assert_allclose(motion.positions()[:, -1], [[0.1, 1.1, 0]], atol=1e-6)
    assert "no frames" in messages[0]


def test_scale_channels_must_equal_one():
    text = UNUSUAL_BVH.replace("1 Yrotation", "2 Yrotation Xscale").rstrip()
    assert torch.equal(
        decode_text(text + " 1")[0].positions(), decode_text(UNUSUAL_BVH)[0].positions()
    )
    with pytest.raises(InputError, match="scales the joint hinge"):
        decode_text(text + " 2")
