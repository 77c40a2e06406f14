from dataclasses import replace

import pytest
import torch

from gestures.motion import rotations
from gestures.motion.conform import conform_motion, estimate_heading
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.skeleton import Skeleton
from tests.support import get_synthetic_take


def make_rotation(*degrees):
    return rotations.from_expmap(torch.tensor(degrees).float().deg2rad())


def change_rest_pose(motion, rest_rotations):
    """Return equivalent motion for a rest pose whose joints are rotated by `rest_rotations`."""
    parent_rotations = torch.cat(
        [rotations.make_identity(1), rest_rotations[list(SKELETON.parents[1:])]]
    )
    offsets = rotations.rotate(parent_rotations, SKELETON.offsets).tolist()
    joints = tuple(
        joint.model_copy(update={"offset": tuple(offset)})
        for joint, offset in zip(SKELETON.joints, offsets, strict=True)
    )
    local_rotations = rotations.multiply(
        rotations.multiply(parent_rotations, motion.rotations), rotations.invert(rest_rotations)
    )
    return replace(motion, skeleton=Skeleton(joints=joints), rotations=local_rotations)


@pytest.mark.parametrize("rest_pose", ["backwards", "a_pose"])
def test_conform_converts_different_rest_pose(rest_pose):
    motion, rest_rotations = get_synthetic_take().motion[:100], rotations.make_identity(55)
    if rest_pose == "backwards":
        rest_rotations[:] = make_rotation(0, 180, 0)
    for side, angle in (("left", -45), ("right", 45)) if rest_pose == "a_pose" else ():
        rest_rotations[SKELETON.get_subtree(SKELETON.names.index(f"{side}_shoulder"))] = (
            make_rotation(0, 0, angle)
        )
    reposed_motion = change_rest_pose(motion, rest_rotations)
    torch.testing.assert_close(reposed_motion.positions(), motion.positions(), atol=1e-5, rtol=0)
    messages = []
    conformed = conform_motion(reposed_motion, SKELETON, estimate_heading(motion), messages.append)
    assert "rest pose differs" in messages[0]
    torch.testing.assert_close(conformed.positions(), motion.positions(), atol=1e-3, rtol=0)


def test_conform_rotates_only_mismatched_heading():
    motion, messages = get_synthetic_take().motion, []
    assert conform_motion(
        motion, SKELETON, estimate_heading(motion), messages.append
    ).rotations.equal(motion.rotations)
    assert not messages
    conformed = conform_motion(
        motion.rotate(make_rotation(0, 120, 0)), SKELETON, estimate_heading(motion), messages.append
    )
    torch.testing.assert_close(conformed.positions(), motion.positions(), atol=1e-4, rtol=0)
