import pytest
import torch

from gestures import InputError
from gestures.motion import rotations
from gestures.motion.clip import concatenate_clips
from gestures.motion.controls import Controls
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.kinematics import compute_mean_pose
from tests.motion.retargeting.test_retargeting import make_noisy_motion


def apply_controls(motion=None, **values):
    return Controls.parse(values).apply(
        make_noisy_motion() if motion is None else motion, compute_mean_pose(make_noisy_motion())
    )


def compute_angles_from_rest(motion):
    return rotations.compute_geodesic_angle(
        motion.rotations, compute_mean_pose(make_noisy_motion()).rotations
    )


def get_animated_joints(motion):
    return {
        SKELETON.names[joint]
        for joint in compute_angles_from_rest(motion).amax(0).gt(1e-5).nonzero()
    }


@pytest.mark.parametrize("intensity", [0, 0.4, 1, 1.5])
def test_intensity_scales_rotation_from_rest_pose(intensity):
    expected = intensity * compute_angles_from_rest(make_noisy_motion())
    torch.testing.assert_close(
        compute_angles_from_rest(apply_controls(intensity=intensity)), expected
    )


def test_only_selected_joints_are_animated():
    motion = apply_controls(joints="elbows, head")
    assert get_animated_joints(motion) == {"left_elbow", "right_elbow", "head"}
    assert (
        get_animated_joints(apply_controls(joints="head"))
        == get_animated_joints(apply_controls(joints=["head"]))
        == {"head"}
    )
    assert motion.translations.diff(dim=0).abs().max() == 0


def test_in_place_fixes_root_and_legs():
    fixed_joints = SKELETON.get_joint_indices(["pelvis", "left_knee", "right_ankle", "left_foot"])
    assert make_noisy_motion().positions()[:, fixed_joints].std(0).norm(dim=-1).min() > 0
    assert apply_controls(in_place=True).positions()[:, fixed_joints].diff(dim=0).abs().max() == 0
    assert {"spine1", "left_wrist"} <= get_animated_joints(apply_controls(in_place=True))


def test_chunked_result_equals_whole_clip():
    values = {"intensity": 0.5, "joints": "upper", "in_place": True}
    chunks = [
        apply_controls(make_noisy_motion()[start:stop], **values)
        for start, stop in ((0, 0), (0, 5), (5, 12))
    ]
    torch.testing.assert_close(
        concatenate_clips(chunks).rotations, apply_controls(**values).rotations
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"intensity": -1}, "intensity: "),
        ({"intensity": float("nan")}, "intensity: "),
        ({"fps": 0}, "fps: the frame rate must be between"),
        ({"joints": "uper"}, "no joint named uper; the joint sets are full, upper"),
    ],
)
def test_invalid_control_error_names_the_field(values, message):
    with pytest.raises(InputError, match=message):
        apply_controls(**values)
