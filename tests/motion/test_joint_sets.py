import gestures
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.joint_sets import select_joints


def test_upper_joint_set_equals_beat2_mask():
    assert select_joints(SKELETON, "upper") == [3, 6, 9, *range(12, 22), *range(25, 55)]


def test_paper_joint_sets_on_real_beat_skeleton(samples):
    skeleton = gestures.read_motion(samples / "bvh/beat_wrong_header.bvh").skeleton
    index_ranges = [
        (1, 1),
        (5, 6),
        (9, 15),
        (17, 20),
        (22, 25),
        (27, 30),
        (32, 34),
        (36, 42),
        (44, 47),
        (49, 52),
        (54, 57),
        (59, 61),
    ]
    assert select_joints(skeleton, "semgest") == [
        joint for first, last in index_ranges for joint in range(first, last + 1)
    ]
    assert select_joints(skeleton, "stargate") == [*range(1, 8), *range(9, 13), *range(36, 40)]
