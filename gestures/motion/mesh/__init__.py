"""Builds a skinned mesh for any skeleton. GLB output, the HTML viewer and video all use it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gestures.common.errors import InputError
from gestures.motion import rotations
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion
from gestures.motion.kinematics import compute_mean_pose, compute_world_rotations, make_zero_pose
from gestures.motion.mesh.body_parts import (
    SHIRT_COLOR,
    SKIN_COLOR,
    MeshPart,
    PosedBody,
    build_arm,
    build_head,
    build_leg,
    build_torso,
)
from gestures.motion.mesh.hands import build_hand
from gestures.motion.mesh.primitives import make_capsule, normalize_vectors
from gestures.motion.skeleton import Skeleton


@dataclass(frozen=True, eq=False)
class SkinnedMesh:
    """A skinned mesh in metres, in the bind pose: identity rotations and rest offsets."""

    vertices: np.ndarray  # (vertices, 3) float32
    normals: np.ndarray  # (vertices, 3) float32, of unit length
    faces: np.ndarray  # (faces, 3) uint32, counterclockwise winding
    colors: np.ndarray  # (vertices, 3) float32 sRGB, from 0 to 1
    joints: np.ndarray  # (vertices, 4) uint16; 0 where the weight is 0
    weights: np.ndarray  # (vertices, 4) float32, largest first, summing to 1

    def blend_matrices(self, skinning_matrices: np.ndarray) -> np.ndarray:
        """Blend one frame of (joints, 3, 4) skinning matrices into (vertices, 3, 4)."""
        return np.einsum("vk,vkab->vab", self.weights, skinning_matrices[self.joints])

    def skin_vertices(self, skinning_matrices: np.ndarray) -> np.ndarray:
        """Apply one frame of (joints, 3, 4) skinning matrices; return (vertices, 3) positions."""
        vertex_matrices = self.blend_matrices(skinning_matrices)
        return (
            np.einsum("vab,vb->va", vertex_matrices[..., :3], self.vertices)
            + vertex_matrices[..., 3]
        )


def compute_rest_positions(skeleton: Skeleton) -> np.ndarray:
    """Return (joints, 3) world-space positions with identity rotations."""
    return make_zero_pose(skeleton).positions()[0].double().numpy()


def compute_skinning_matrices(motion: Motion) -> np.ndarray:
    """Return (frames, joints, 3, 4) float32 matrices from the bind pose to each frame's pose."""
    rotation_matrices = rotations.to_matrix(
        compute_world_rotations(motion.skeleton.parents, motion.rotations)
    ).numpy()
    joint_positions = compute_rest_positions(motion.skeleton)
    translations = (
        motion.positions().numpy()[..., None] - rotation_matrices @ joint_positions[..., None]
    )
    return np.concatenate([rotation_matrices, translations], -1, dtype=np.float32)


def build_skinned_mesh(skeleton: Skeleton, motion: Motion | None = None) -> SkinnedMesh:
    """Build a human mesh for a humanoid skeleton, or one capsule per bone for any other.

    Some rigs align every bone with one axis, so their rest pose is not a body pose. If `motion` is
    given, the mesh of such a rig is fitted in the mean pose instead.
    """
    joint_positions = compute_rest_positions(skeleton)
    with contextlib.suppress(InputError):  # The skeleton is not humanoid.
        anatomy = find_anatomy(skeleton)
        if (body := PosedBody(skeleton, anatomy, joint_positions)).is_upright:
            return _merge_parts(list(_build_humanoid_parts(body)))
        if motion is not None:
            pose = compute_mean_pose(motion)
            if (
                body := PosedBody(skeleton, anatomy, pose.positions()[0].double().numpy())
            ).is_upright:
                return _invert_skinning(
                    _merge_parts(list(_build_humanoid_parts(body))),
                    compute_skinning_matrices(pose)[0],
                )
    return _merge_parts(list(_build_bone_capsules(skeleton, joint_positions)))


def _build_humanoid_parts(body: PosedBody) -> Iterator[MeshPart]:
    yield from build_torso(body)
    yield from build_head(body)
    for limb, side in zip(body.anatomy.arms, (1, -1), strict=True):
        yield from build_arm(body, limb)
        yield from build_hand(body, limb, side)
    for limb, side in zip(body.anatomy.legs, (1, -1), strict=False):
        yield from build_leg(body, limb, side)


def _build_bone_capsules(skeleton: Skeleton, joint_positions: np.ndarray) -> Iterator[MeshPart]:
    # The bone from the root to a translating joint only positions the body, so it gets no mesh.
    root_motion_joints = (
        {1} & set(skeleton.translating_joints) if len(skeleton.children[0]) == 1 else set()
    )
    bones = [
        (parent, joint_positions[j])
        for j, parent in enumerate(skeleton.parents)
        if j and j not in root_motion_joints
    ]
    bones += [
        (j, joint_positions[j] + joint.tip) for j, joint in enumerate(skeleton.joints) if joint.tip
    ]
    lengths = [float(np.linalg.norm(end - joint_positions[joint])) for joint, end in bones]
    max_radius = 0.2 * float(np.median([length for length in lengths if length] or [0.25]))
    for (joint, end), length in zip(bones, lengths, strict=True):
        if length > 1e-3 * max_radius:
            radius = min(max_radius, 0.3 * length)
            yield MeshPart(
                make_capsule(joint_positions[joint], end, [radius, 0.7 * radius], 12),
                SHIRT_COLOR,
                [joint],
            )
    root = max(root_motion_joints, default=0)
    top = joint_positions[root] + [0, 0.1 * max_radius, 0]
    yield MeshPart(
        make_capsule(joint_positions[root], top, [1.3 * max_radius] * 2), SKIN_COLOR, [root]
    )


def _merge_parts(parts: list[MeshPart]) -> SkinnedMesh:
    vertex_counts = [len(part.mesh.vertices) for part in parts]
    vertex_offsets = np.cumsum([0, *vertex_counts[:-1]])
    faces = [part.mesh.faces + offset for part, offset in zip(parts, vertex_offsets, strict=True)]
    joints, weights = zip(*map(_select_top_weights, parts), strict=True)
    return SkinnedMesh(
        vertices=np.concatenate([part.mesh.vertices for part in parts], dtype=np.float32),
        normals=np.concatenate([part.mesh.compute_normals() for part in parts], dtype=np.float32),
        faces=np.concatenate(faces).astype(np.uint32),
        colors=np.repeat([part.color for part in parts], vertex_counts, 0).astype(np.float32),
        joints=np.concatenate(joints).astype(np.uint16),
        weights=np.concatenate(weights, dtype=np.float32),
    )


def _select_top_weights(part: MeshPart) -> tuple[np.ndarray, np.ndarray]:
    """Return the four distinct joints with the largest weights per vertex, and the weights."""
    joints, columns = np.unique(part.joints, return_inverse=True)
    part_weights = np.ones((len(part.mesh.vertices), 1)) if part.weights is None else part.weights
    merged_weights = part_weights @ np.eye(len(joints) + 3)[columns]
    order = np.argsort(-merged_weights, axis=1)[:, :4]
    weights = np.take_along_axis(merged_weights, order, 1)
    weights[weights < 0.004] = 0
    return np.pad(joints, (0, 3))[order] * (weights > 0), weights / weights.sum(1, keepdims=True)


def _invert_skinning(mesh: SkinnedMesh, skinning_matrices: np.ndarray) -> SkinnedMesh:
    """Return the bind-pose mesh that `skinning_matrices` deform into `mesh`."""
    # A blend of opposing rotations is singular, so bind those vertices to a single joint.
    is_singular = np.linalg.det(mesh.blend_matrices(skinning_matrices)[..., :3]) < 0.3
    weights = np.where(is_singular[:, None], np.eye(4, dtype=np.float32)[0], mesh.weights)
    mesh = replace(mesh, weights=weights, joints=mesh.joints * (weights > 0))
    vertex_matrices = mesh.blend_matrices(skinning_matrices)
    inverse_matrices = np.linalg.inv(vertex_matrices[..., :3])
    return replace(
        mesh,
        vertices=np.einsum("vab,vb->va", inverse_matrices, mesh.vertices - vertex_matrices[..., 3]),
        normals=normalize_vectors(np.einsum("vab,vb->va", inverse_matrices, mesh.normals)),
    )
