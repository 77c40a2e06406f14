import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import gestures
from gestures import InputError
from gestures.motion import rotations
from gestures.motion.formats import bvh
from tests.support import get_synthetic_take, read_reference_positions

VALID_BVH = bvh.encode(get_synthetic_take().motion[:240]).decode()
HEADER, ROWS = VALID_BVH.splitlines()[:-240], VALID_BVH.splitlines()[-240:]

UNUSUAL_BVH = """HIERARCHY
ROOT floor
{
\tOFFSET 0 0 0
\tCHANNELS 0
\tJOINT rig:my hips {
\t\tOFFSET 0 90 0
\t\tCHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
\t\tJOINT limb
\t\t{
\t\t\tOFFSET 10 0 0
\t\t\tCHANNELS 6 Zrotation Yrotation Xrotation Xposition Yposition Zposition
\t\t\tJOINT hinge
\t\t\t{
\t\t\t\tOFFSET 0 20 0
\t\t\t\tCHANNELS 1 Yrotation
\t\t\t\tEnd Site
\t\t\t\t{
\t\t\t\t\tOFFSET 0 5 0
\t\t\t\t}
\t\t\t}
\t\t}
\t}
}
MOTION
Frames:\t1
Frame Time:\t.0083333
1\t92\t3\t10\t20\t30\t40\t50\t60\t11\t1\t2\t70
""".replace("\n", "\r\n")


def decode_text(text, encoding="utf-8"):
    messages = []
    return bvh.decode(text.encode(encoding), messages.append), messages


def test_written_bvh_matches_independent_reader(tmp_path):
    motion = get_synthetic_take().motion
    gestures.write_motion(motion, tmp_path / "take.bvh")
    names, positions, fps = read_reference_positions(tmp_path / "take.bvh")
    assert fps == pytest.approx(30)
    np.testing.assert_allclose(
        positions / 100, motion.positions()[:, motion.skeleton.get_joint_indices(names)], atol=1e-5
    )


def test_unusual_channel_layouts_round_trip():
    motion, _ = decode_text(UNUSUAL_BVH)
    hips = Rotation.from_euler("ZXY", [10, 20, 30], degrees=True)
    limb = np.array([1, 92, 3]) + hips.apply([11, 1, 2])
    hinge = limb + (hips * Rotation.from_euler("ZYX", [40, 50, 60], degrees=True)).apply([0, 20, 0])
    assert motion.fps == 120 and motion.skeleton.names[1] == "rig:my hips"
    for decoded in (motion, bvh.decode(bvh.encode(motion), print)):
        np.testing.assert_allclose(
            decoded.positions()[0] * 100, [[0, 0, 0], [1, 92, 3], limb, hinge], atol=1e-3
        )


@pytest.mark.parametrize("declared_frames", [239, 320])
def test_row_count_overrides_declared_frame_count(declared_frames):
    motion, messages = decode_text(
        VALID_BVH.replace("Frames: 240", f"Frames: {declared_frames}   ")
    )
    assert len(motion) == 240
    assert messages == [f"the header declares {declared_frames} frames, but the file contains 240"]


def test_truncated_last_row_is_dropped():
    motion, messages = decode_text(VALID_BVH[:-700])
    assert len(motion) == 239 and "truncated" in messages[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 2 3", "has 3 values"),
        (" ".join(["nan"] * 168), "contains nan"),
        (" ".join(["1,5"] * 168), "contains 1,5"),
    ],
)
def test_invalid_row_error_gives_line_number(row, message):
    with pytest.raises(InputError, match=f"line {len(HEADER) + 11} {message}"):
        decode_text("\n".join([*HEADER, *ROWS[:10], row, *ROWS[10:]]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_encodings_decode_identically(encoding):
    torch.testing.assert_close(
        decode_text(VALID_BVH, encoding)[0].rotations, decode_text(VALID_BVH)[0].rotations
    )


@pytest.mark.parametrize(
    ("unit", "up_axis"), [(1.0, "Y"), (0.0254, "Z"), (0.001, "Y"), (0.01, "Z")]
)
def test_unit_and_up_axis_are_detected_and_preserved(unit, up_axis):
    motion = get_synthetic_take().motion[:20]
    skeleton = motion.skeleton.model_copy(update={"file_unit": unit, "file_up": up_axis})
    decoded = bvh.decode(
        bvh.encode(gestures.Motion(skeleton, motion.rotations, motion.translations, 30)), print
    )
    assert (decoded.skeleton.file_unit, decoded.skeleton.file_up) == (unit, up_axis)
    torch.testing.assert_close(
        decoded.positions()[:, decoded.skeleton.get_joint_indices(skeleton.names)],
        motion.positions(),
        atol=1e-4,
        rtol=0,
    )


def test_written_euler_angles_are_continuous():
    motion = get_synthetic_take().motion[:60]
    local_rotations = motion.rotations.clone()
    local_rotations[:, 0] = rotations.from_expmap(
        torch.linspace(0, 9, 60)[:, None] * torch.eye(3)[1]
    )
    text = bvh.encode(
        gestures.Motion(motion.skeleton, local_rotations, motion.translations, 30)
    ).decode()
    assert np.abs(np.diff(np.loadtxt(text.splitlines()[-60:])[:, 3:6], axis=0)).max() < 10


def test_npz_has_blender_add_on_fields_and_round_trips(tmp_path):
    motion = get_synthetic_take().motion
    gestures.write_motion(motion, tmp_path / "take.npz")
    arrays = np.load(tmp_path / "take.npz")
    assert arrays["poses"].shape == (len(motion), 165) and arrays["betas"].shape == (300,)
    assert (arrays["gender"], arrays["mocap_frame_rate"]) == ("neutral", 30)
    torch.testing.assert_close(
        gestures.read_motion(tmp_path / "take.npz").positions(), motion.positions()
    )


def test_pickled_array_in_npz_is_rejected(tmp_path):
    np.savez(
        tmp_path / "take.npz",
        poses=np.array([{}], dtype=object),
        trans=np.zeros((1, 3)),
        mocap_frame_rate=30,
    )
    with pytest.raises(InputError, match="take.npz: is not a readable"):
        gestures.read_motion(tmp_path / "take.npz")


def test_failed_write_creates_no_file(tmp_path):
    with pytest.raises(InputError, match="SMPL-X skeleton"):
        gestures.write_motion(decode_text(UNUSUAL_BVH)[0], tmp_path / "take.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cmu_walk", "mixed_rotation_orders"])
def test_real_bvh_round_trip_matches_independent_reader(samples, tmp_path, name):
    source = samples / "bvh" / f"{name}.bvh"
    gestures.write_motion(gestures.read_motion(source), tmp_path / "output.bvh")
    expected, actual = (
        read_reference_positions(source),
        read_reference_positions(tmp_path / "output.bvh"),
    )
    assert expected[0] == actual[0]
    np.testing.assert_allclose(actual[1], expected[1], atol=2e-3)


def test_real_beat2_npz_round_trips(samples, tmp_path):
    source = next(samples.glob("beat2/*/smplxflame_30/2_scott_0_1_1.npz"))
    gestures.write_motion(gestures.read_motion(source), tmp_path / "output.npz")
    for key in ("poses", "trans", "betas"):
        np.testing.assert_allclose(
            np.load(tmp_path / "output.npz")[key], np.load(source)[key], atol=1e-5
        )
