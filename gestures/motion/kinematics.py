"""Operations on joint hierarchies: world rotations, changes of basis, poses and pruning."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gestures.motion import rotations
from gestures.motion.clip import Motion
from gestures.motion.skeleton import Skeleton


def compute_world_rotations(parents: Sequence[int], local_rotations: Tensor) -> Tensor:
    """Convert (..., joints, 4) parent-relative rotations to world-space rotations."""
    # Pointer jumping: each iteration doubles the chain length. The last entry is the world frame.
    world = torch.cat(
        [local_rotations, rotations.make_identity(*local_rotations.shape[:-2], 1)], -2
    )
    ancestors = [*parents, -1]
    while max(ancestors) >= 0:
        world = rotations.multiply(world[..., ancestors, :], world)
        ancestors = [ancestors[joint] for joint in ancestors]
    return world[..., :-1, :]


def gather_parent_values(parents: Sequence[int], joint_rotations: Tensor) -> Tensor:
    """Index (joints, 4) `joint_rotations` by parent. The root gets the identity."""
    return torch.cat([joint_rotations, rotations.make_identity(1)])[list(parents)]


def change_basis(local_rotations: Tensor, parent_basis: Tensor, joint_basis: Tensor) -> Tensor:
    """Return `parent_basis * local_rotations * inverse(joint_basis)`, all (..., 4) quaternions."""
    return rotations.multiply(
        rotations.multiply(parent_basis, local_rotations), rotations.invert(joint_basis)
    )


def from_matrix(matrices: Tensor) -> Tensor:
    """Convert (joints, 3, 3) matrices to the nearest (joints, 4) unit quaternions."""
    trace = matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    skew = (matrices - matrices.mT)[:, [2, 0, 1], [1, 2, 0]][:, None]
    upper = torch.cat([matrices + matrices.mT - trace * torch.eye(3), skew.mT], 2)
    return rotations.average(torch.cat([upper, torch.cat([skew, trace], 2)], 1))


def make_zero_pose(skeleton: Skeleton) -> Motion:
    return Motion(
        skeleton,
        rotations=rotations.make_identity(1, len(skeleton.joints)),
        translations=skeleton.offsets[None, skeleton.translating_joints],
        fps=30,
    )


def compute_mean_pose(motion: Motion) -> Motion:
    subsampled = motion.subsample()
    return replace(
        motion,
        rotations=rotations.average(rotations.compute_scatter_matrices(subsampled.rotations))[None],
        translations=subsampled.translations.mean(0, keepdim=True),
    )


def get_joints_between(skeleton: Skeleton, ancestor: int, descendant: int) -> list[int]:
    """Return the joints on the path from `ancestor` to `descendant`, excluding both."""
    ancestors = skeleton.get_ancestors(descendant)
    return ancestors[: ancestors.index(ancestor)][::-1] if ancestor in ancestors else []


def include_ancestors(skeleton: Skeleton, joints: Sequence[int]) -> list[int]:
    """Return `joints` and all their ancestors, in skeleton order."""
    return sorted(
        {*joints, *(ancestor for joint in joints for ancestor in skeleton.get_ancestors(joint))}
    )


def prune_skeleton(skeleton: Skeleton, joint_indices: list[int]) -> Skeleton:
    """Keep only `joint_indices`, which must be sorted and include all their ancestors."""
    new_indices = {joint: index for index, joint in enumerate(joint_indices)}
    joints = (
        skeleton.joints[j].model_copy(update={"parent": new_indices.get(skeleton.parents[j], -1)})
        for j in joint_indices
    )
    return Skeleton(joints=tuple(joints))
