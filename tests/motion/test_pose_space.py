from dataclasses import replace

import pytest
import torch

from gestures.motion import rotations
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.joint_sets import select_joints
from gestures.motion.pose_space import PoseSpace
from tests.support import get_synthetic_take


def fit_pose_space(motion, joints="upper", representation="expmap", mirror=False):
    space = PoseSpace(motion.skeleton, select_joints(motion.skeleton, joints), representation)
    space.set_mean_pose(
        rotations.average(rotations.compute_scatter_matrices(motion.rotations)),
        motion.translations.mean(0),
    )
    angles = space.compute_angles(motion.rotations)
    space.set_statistics(angles.mean(0), angles.std(0), mirror)
    return space, space.standardize(angles)


@pytest.mark.parametrize("representation", ["euler", "expmap"])
@pytest.mark.parametrize("mirror", [False, True])
def test_poses_round_trip(representation, mirror):
    motion = get_synthetic_take().motion
    space, poses = fit_pose_space(motion, representation=representation, mirror=mirror)
    torch.testing.assert_close(
        space.to_motion(poses, 30).positions(), motion.positions(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("representation", ["euler", "expmap"])
def test_mirroring_reflects_positions(representation):
    space, poses = fit_pose_space(
        get_synthetic_take().motion, representation=representation, mirror=True
    )
    reflected = space.compute_positions(poses)[:, space.anatomy.mirror_joints] * torch.tensor(
        [-1, 1, 1]
    )
    torch.testing.assert_close(
        space.compute_positions(space.mirror_poses(poses))[:, space.joints],
        reflected[:, space.joints],
        atol=1e-4,
        rtol=0,
    )


def test_constant_channels_ignore_network_output():
    motion = get_synthetic_take().motion
    space, poses = fit_pose_space(motion, mirror=True)
    assert poses.isfinite().all()
    fingers = select_joints(SKELETON, "fingers")
    random_motion = space.to_motion(torch.randn_like(poses), 30)
    assert (
        rotations.compute_geodesic_angle(
            random_motion.rotations[:, fingers], motion.rotations[:, fingers]
        ).max()
        < 1e-4
    )


def test_full_body_poses_keep_feet_planted():
    motion = get_synthetic_take().motion
    local_rotations = motion.rotations.clone()
    local_rotations[:, 0] = rotations.from_expmap(
        torch.linspace(-0.1, 0.1, len(motion))[:, None] * torch.eye(3)[0]
    )
    space, poses = fit_pose_space(replace(motion, rotations=local_rotations), "full")
    positions = space.to_motion(poses, 30).positions()
    assert positions[:, SKELETON.names.index("left_ankle")].std(0).max() < 1e-3
    assert positions[:, 0, 2].std() > 0.03
