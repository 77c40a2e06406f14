from collections import Counter

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gestures.motion import kinematics
from gestures.motion.anatomy import find_anatomy
from gestures.motion.formats.files import read_motion
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.mesh import (
    build_skinned_mesh,
    compute_rest_positions,
    compute_skinning_matrices,
)
from gestures.motion.mesh.body_parts import EYE_COLOR, SHOE_COLOR, SKIN_COLOR
from gestures.motion.skeleton import Joint, Skeleton
from tests.support import get_synthetic_take


def transform_skeleton(skeleton, rotation_degrees=(0, 0, 0), scale=1.0):
    def transform_vector(vector):
        return vector and tuple(
            scale * Rotation.from_rotvec(rotation_degrees, degrees=True).apply(vector)
        )

    joints = (
        joint.model_copy(
            update={"offset": transform_vector(joint.offset), "tip": transform_vector(joint.tip)}
        )
        for joint in skeleton.joints
    )
    return Skeleton(joints=tuple(joints))


def remove_subtrees(*names):
    removed_joints = {
        joint for root in SKELETON.get_joint_indices(names) for joint in SKELETON.get_subtree(root)
    }
    return kinematics.prune_skeleton(
        SKELETON, [joint for joint in range(55) if joint not in removed_joints]
    )


def make_chain_skeleton(joint_count, bone_length=0.1):
    return Skeleton(
        joints=tuple(
            Joint(name=f"j{index}", parent=index - 1, offset=(bone_length, 0, 0))
            for index in range(joint_count)
        )
    )


def compute_color_mask(mesh, color):
    return np.isclose(mesh.colors, color).all(1)


HUMANOIDS = {
    "smplx": SKELETON,
    "z up": transform_skeleton(SKELETON, (90, 0, 0)),
    "facing x, tiny": transform_skeleton(SKELETON, (0, 90, 0), 0.01),
    "upper body": remove_subtrees("left_hip", "right_hip"),
    "no fingers": remove_subtrees(*SKELETON.names[25::3]),
    "no head": remove_subtrees("neck"),
}
NON_HUMANOIDS = {
    "snake": make_chain_skeleton(40),
    "one joint": make_chain_skeleton(1),
    "no lengths": make_chain_skeleton(3, 0),
}


def assert_valid_mesh(mesh, skeleton):
    assert np.isfinite(mesh.vertices).all()
    assert np.allclose(np.linalg.norm(mesh.normals, axis=1), 1, atol=1e-4)
    assert np.allclose(mesh.weights.sum(1), 1, atol=1e-6) and mesh.weights.min() >= 0
    assert mesh.joints.max() < len(skeleton.joints)
    # The mesh is closed and consistently wound: each edge occurs once in each direction.
    edges = Counter(map(tuple, mesh.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist()))
    assert all(count == 1 == edges[b, a] for (a, b), count in edges.items())


def assert_humanoid_mesh(mesh, skeleton, vertices, joints):
    """Assert that the eyes face forward and that the mesh stays close to the limb joints."""
    anatomy = find_anatomy(skeleton)
    left, right = (joints[arm.upper] for arm in anatomy.arms)
    forward = np.cross(left - right, (left + right) / 2 - joints[anatomy.hips])
    eyes = vertices[compute_color_mask(mesh, EYE_COLOR)].mean(0)
    head_vertices = vertices[KDTree(vertices).query_ball_point(eyes, 0.3 * anatomy.arms[0].length)]
    assert (eyes - head_vertices.mean(0)) @ forward > 0
    limb_joints = [
        joint for limb in anatomy.arms + anatomy.legs for joint in (limb.middle, limb.end)
    ]
    assert KDTree(vertices).query(joints[limb_joints])[0].max() < 0.15 * anatomy.arms[0].length


@pytest.mark.parametrize("name", [*HUMANOIDS, *NON_HUMANOIDS])
def test_mesh_is_closed_with_outward_normals_for_any_skeleton(name):
    skeleton = (HUMANOIDS | NON_HUMANOIDS)[name]
    mesh = build_skinned_mesh(skeleton)
    assert_valid_mesh(mesh, skeleton)
    a, b, c = mesh.vertices[mesh.faces.T].astype(float)
    assert (np.cross(b - a, c - a) * mesh.normals[mesh.faces].sum(1)).sum(1).min() > -1e-6
    assert (a * np.cross(b, c)).sum() > 0
    assert compute_color_mask(mesh, EYE_COLOR).any() == (name in HUMANOIDS)
    if name in HUMANOIDS:
        assert_humanoid_mesh(mesh, skeleton, mesh.vertices, compute_rest_positions(skeleton))
        assert compute_color_mask(mesh, SHOE_COLOR).any() == (name != "upper body")


def test_smplx_mesh_has_adult_height_and_arm_span():
    arm_span, height, depth = np.ptp(build_skinned_mesh(SKELETON).vertices, axis=0)
    assert 1.7 < height < 1.8 and 0.95 < arm_span / height < 1.05 and depth < 0.35


def test_every_finger_joint_has_nearby_skinned_vertices():
    mesh = build_skinned_mesh(SKELETON)
    for joint in range(25, 55):
        vertex_mask = mesh.joints[:, 0] == joint
        assert vertex_mask.any() and compute_color_mask(mesh, SKIN_COLOR)[vertex_mask].all()
        assert (
            np.linalg.norm(
                mesh.vertices[vertex_mask] - compute_rest_positions(SKELETON)[joint], axis=1
            ).max()
            < 0.06
        )


def test_skinning_matrices_match_forward_kinematics():
    motion = get_synthetic_take().motion[40:43]
    rest_joints = np.pad(compute_rest_positions(SKELETON), ((0, 0), (0, 1)), constant_values=1)
    skinned_by_parent = (
        compute_skinning_matrices(motion)[:, [0, *SKELETON.parents[1:]]] @ rest_joints[..., None]
    )
    assert np.allclose(skinned_by_parent[..., 0], motion.positions(), atol=1e-5)


def test_every_sample_rig_gets_a_humanoid_mesh(samples):
    paths = sorted((samples / "bvh").glob("*.bvh"))
    assert paths
    for path in paths:
        motion = read_motion(path)
        mesh, frame = build_skinned_mesh(motion.skeleton, motion), motion[50:51]
        assert_valid_mesh(mesh, motion.skeleton)
        vertices = mesh.skin_vertices(compute_skinning_matrices(frame)[0])
        assert_humanoid_mesh(mesh, motion.skeleton, vertices, frame.positions()[0].numpy())
        assert 1.5 < np.ptp(vertices[:, 1]) < 2.0, path
