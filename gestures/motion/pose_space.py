"""Converts between motion and the standardized pose vectors that networks use."""

from typing import Literal

import torch
from torch import Tensor, nn

from gestures.motion import rotations
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion
from gestures.motion.indexing import get_index_tensor, select_indices
from gestures.motion.skeleton import Skeleton, compute_forward_kinematics

Representation = Literal["euler", "expmap"]

# A channel whose standard deviation is below this, in radians, is constant.
_CONSTANT_THRESHOLD = 1e-4
_MIN_SCALE = 0.02  # Radians. A smaller divisor would amplify sensor noise.


class PoseSpace(nn.Module):
    """Standardized rotations of the selected joints, with three channels per joint.

    The statistics are buffers, so they are saved and moved between devices with a generator's
    weights. Unselected joints keep their mean rotation.
    """

    mean_rotations: Tensor  # (skeleton joints, 4)
    mean_offsets: Tensor  # (skeleton joints, 3) metres
    pivot: Tensor  # (selected joints, 4) rotations around which the exponential map is continuous
    mean: Tensor  # (channels,) radians, as are `scale` and `constant`
    scale: Tensor
    constant: Tensor  # The channel's value where `moves` is false.
    moves: Tensor  # (channels,) bool
    mirror_sign: Tensor  # (channels,) ±1, or zeros where the skeleton cannot be mirrored

    def __init__(self, skeleton: Skeleton, joints: list[int], representation: Representation):
        super().__init__()
        self.skeleton, self.joints, self.representation = skeleton, joints, representation
        self.channels = 3 * len(joints)
        self.anatomy = find_anatomy(skeleton)
        self.mirror_joints = [self.anatomy.mirror_joints[joint] for joint in joints]
        self.is_symmetric = sorted(self.mirror_joints) == joints
        self.register_buffer("mean_rotations", rotations.make_identity(len(skeleton.joints)))
        self.register_buffer("mean_offsets", skeleton.offsets)
        self.register_buffer("pivot", rotations.make_identity(len(joints)))
        for name in ("mean", "constant", "mirror_sign"):
            self.register_buffer(name, torch.zeros(self.channels))
        self.register_buffer("scale", torch.ones(self.channels))
        self.register_buffer("moves", torch.ones(self.channels, dtype=torch.bool))

    def get_channel_indices(self, joints: list[int]) -> list[int]:
        """Return the channel indices of `joints`, skipping joints that are not in this space."""
        indices = [self.joints.index(joint) for joint in joints if joint in self.joints]
        return [3 * joint_index + axis for joint_index in indices for axis in range(3)]

    def compute_angles(self, local_rotations: Tensor) -> Tensor:
        """(..., skeleton joints, 4) -> (..., channels) radians, not standardized."""
        selected = local_rotations[..., self.joints, :]
        if self.representation == "euler":
            return rotations.to_euler(selected, "XYZ").flatten(-2)
        return rotations.to_expmap(selected, near=self.pivot).flatten(-2)

    def standardize(self, angles: Tensor) -> Tensor:
        return (angles - self.mean) / self.scale

    def to_rotations(self, poses: Tensor) -> Tensor:
        """(..., channels) standardized -> (..., skeleton joints, 4)."""
        angles = (poses * self.scale + self.mean).unflatten(-1, (-1, 3))
        if self.representation == "euler":
            selected = rotations.from_euler(angles, "XYZ")
        else:
            selected = rotations.from_expmap(angles)
        local_rotations = self.mean_rotations.repeat(*poses.shape[:-1], 1, 1)
        return local_rotations.index_copy_(
            -2, get_index_tensor(self.joints, poses.device), selected
        )

    def compute_positions(self, poses: Tensor) -> Tensor:
        """(..., channels) standardized -> (..., skeleton joints, 3) metres. Differentiable."""
        with torch.autocast(poses.device.type, enabled=False):
            return compute_forward_kinematics(
                self.skeleton, self.to_rotations(poses.float()), self.mean_offsets
            )

    def to_motion(self, poses: Tensor, fps: float) -> Motion:
        """(frames, channels) standardized -> a `Motion` of the whole skeleton, on the CPU."""
        poses = torch.where(self.moves, poses, self.standardize(self.constant))
        local_rotations = self.to_rotations(poses)
        translations = self.mean_offsets[self.skeleton.translating_joints].repeat(len(poses), 1, 1)
        if len(poses) and any(leg.upper in self.joints for leg in self.anatomy.legs):
            translations[:, 0] += self._compute_support_point(
                self.mean_rotations
            ) - self._compute_support_point(local_rotations)
        return Motion(self.skeleton, local_rotations.cpu(), translations.cpu(), fps)

    def _compute_support_point(self, local_rotations: Tensor) -> Tensor:
        """Return the (..., 3) midpoint of the ankles, at the height of the lower ankle.

        Fixing this point lets the hips sway over planted feet, and prevents root drift.
        """
        positions = compute_forward_kinematics(self.skeleton, local_rotations, self.mean_offsets)
        x, y, z = positions[..., [leg.end for leg in self.anatomy.legs], :].unbind(-1)
        return torch.stack([x.mean(-1), y.amin(-1), z.mean(-1)], -1)

    def mirror_poses(self, poses: Tensor) -> Tensor:
        """Swap left and right in (..., channels) poses, standardized or not."""
        return (
            select_indices(poses, self.get_channel_indices(self.mirror_joints), -1)
            * self.mirror_sign
        )

    @property
    def can_mirror(self) -> bool:
        return bool(self.mirror_sign.any())

    def set_mean_pose(self, local_rotations: Tensor, translations: Tensor) -> None:
        """Set the mean pose from (skeleton joints, 4) and (translating joints, 3) tensors."""
        self.mean_rotations.copy_(local_rotations)
        self.mean_offsets[self.skeleton.translating_joints] = translations

    def set_statistics(self, mean: Tensor, std: Tensor, mirror: bool) -> None:
        """Set the normalization from the (channels,) `mean` and `std` of the training poses.

        With `mirror` and a symmetric skeleton, the statistics also cover the mirrored poses, so
        that mirroring and standardization commute.
        """
        self.constant.copy_(mean)
        self.moves.copy_(std > _CONSTANT_THRESHOLD)
        if mirror and (sign := self._find_mirror_sign()) is not None:
            self.mirror_sign.copy_(sign.repeat(len(self.joints)))
            mirrored_mean, mirrored_std = self.mirror_poses(mean), self.mirror_poses(std)
            std = ((std**2 + mirrored_std**2) / 2 + ((mean - mirrored_mean) / 2) ** 2).sqrt()
            mean = (mean + mirrored_mean) / 2
        self.mean.copy_(mean)
        self.scale.copy_(std.clamp_min(_MIN_SCALE))

    def _find_mirror_sign(self) -> Tensor | None:
        """Return the (3,) signs that mirror a joint's channels, or None for an asymmetric rig."""
        if not self.is_symmetric:
            return None
        bones = [joint for joint in self.joints if joint != self.anatomy.hips]
        offsets, mean_rotations = self.mean_offsets, self.mean_rotations
        for reflection in 1 - 2 * torch.eye(3):
            error = (
                offsets[bones] * reflection
                - offsets[[self.anatomy.mirror_joints[joint] for joint in bones]]
            )
            mirrored_rotations = mean_rotations[self.mirror_joints] * torch.cat(
                [-reflection, torch.ones(1)]
            )
            # Offsets can match while twist axes are flipped, so compare the mean rotations too.
            if (
                error.norm(dim=-1).sum() < 0.15 * offsets[bones].norm(dim=-1).sum()
                and rotations.compute_geodesic_angle(
                    mirrored_rotations, mean_rotations[self.joints]
                ).max()
                < 0.7 * torch.pi
            ):
                return -reflection
        return None
