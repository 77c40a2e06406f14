"""The joint hierarchy of a body, and its forward kinematics."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from gestures.common.errors import InputError
from gestures.common.settings import Settings
from gestures.motion import rotations
from gestures.motion.indexing import select_indices

Vector = tuple[float, float, float]


class Joint(Settings):
    name: str
    parent: int  # An earlier joint's index, or -1 for the root.
    offset: Vector  # Metres from the parent, in the parent's frame.
    tip: Vector | None = None  # Offset of the end of a leaf bone (the BVH End Site).
    order: str = "ZXY"  # The Euler order that BVH output uses.
    translates: bool = False  # Whether a `Motion` stores a per-frame translation for it.


class Skeleton(Settings):
    """A joint hierarchy in metres, with the unit and up axis of its source file."""

    joints: tuple[Joint, ...]
    file_unit: float = 0.01  # Metres per unit of the file.
    file_up: Literal["Y", "Z"] = "Y"
    betas: tuple[float, ...] = ()  # SMPL-X body shape, where the source had one.

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(joint.name for joint in self.joints)

    @cached_property
    def parents(self) -> tuple[int, ...]:
        return tuple(joint.parent for joint in self.joints)

    @cached_property
    def translating_joints(self) -> list[int]:
        """Indices of the joints in `Motion.translations`. The root is always first."""
        return [
            index for index, joint in enumerate(self.joints) if joint.translates or joint.parent < 0
        ]

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.joints]
        for index, parent in enumerate(self.parents[1:], start=1):
            children[parent].append(index)
        return children

    @cached_property
    def levels(self) -> list[list[int]]:
        """Joints grouped by their depth in the tree."""
        levels = [[0]]
        while next_level := [child for joint in levels[-1] for child in self.children[joint]]:
            levels.append(next_level)
        return levels

    @property
    def offsets(self) -> Tensor:
        """(joints, 3) metres."""
        return torch.tensor([joint.offset for joint in self.joints])

    def get_joint_indices(self, names: Iterable[str]) -> list[int]:
        names = list(names)
        if missing := [name for name in names if name not in self.names]:
            raise InputError(f"the skeleton has no joint named {', '.join(missing)}")
        return [self.names.index(name) for name in names]

    def get_subtree(self, joint: int) -> list[int]:
        """Return `joint` and its descendants in depth-first order."""
        return [
            joint,
            *(
                descendant
                for child in self.children[joint]
                for descendant in self.get_subtree(child)
            ),
        ]

    def get_ancestors(self, joint: int) -> list[int]:
        """Return the ancestors of `joint`, from its parent to the root."""
        parent = self.parents[joint]
        return [] if parent < 0 else [parent, *self.get_ancestors(parent)]


def compute_forward_kinematics(
    skeleton: Skeleton, local_rotations: Tensor, offsets: Tensor
) -> Tensor:
    """Return (..., joints, 3) joint positions, differentiable with respect to both tensors.

    `local_rotations` is (..., joints, 4) parent-relative quaternions; `offsets` broadcasts to the
    result.
    """
    # With joints first and frames last, every product below runs over long contiguous rows.
    joint_count, batch_shape = len(skeleton.joints), local_rotations.shape[:-2]
    matrices = (
        rotations.to_matrix(local_rotations).reshape(-1, joint_count, 3, 3).permute(1, 2, 3, 0)
    )
    bone_offsets = (
        offsets.expand(*batch_shape, joint_count, 3).reshape(-1, joint_count, 3).permute(1, 2, 0)
    )
    level_order = [joint for level in skeleton.levels for joint in level]
    level_sizes = [len(level) for level in skeleton.levels]
    matrices_by_level, offsets_by_level = (
        select_indices(tensor, level_order).split(level_sizes)
        for tensor in (matrices, bone_offsets)
    )
    orientation, positions = matrices_by_level[0], [offsets_by_level[0]]
    for depth, level in enumerate(skeleton.levels[1:], start=1):
        parent_indices = [
            skeleton.levels[depth - 1].index(skeleton.parents[joint]) for joint in level
        ]
        parent_orientation, parent_positions = (
            select_indices(orientation, parent_indices),
            select_indices(positions[-1], parent_indices),
        )
        positions.append(
            parent_positions + (parent_orientation * offsets_by_level[depth][:, None]).sum(2)
        )
        orientation = (parent_orientation[:, :, :, None] * matrices_by_level[depth][:, None]).sum(2)
    ordered_positions = select_indices(
        torch.cat(positions), sorted(range(joint_count), key=level_order.__getitem__)
    )
    return ordered_positions.permute(2, 0, 1).reshape(*batch_shape, joint_count, 3)
