"""The user's SMPL-X model, reduced to the arrays that determine joint positions."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.motion import rotations
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.skeleton import compute_forward_kinematics

_ARRAY_NAMES = ("v_template", "shapedirs", "J_regressor", "hands_meanl", "hands_meanr")
_BETA_COUNT = 300  # The remaining shape directions are facial expressions.
_FINGER_COUNT = 30  # The finger joints are the last ones in the skeleton.


@dataclass(frozen=True, eq=False)
class BodyModel:
    rest_positions: Tensor  # (55, 3) meters
    shape_directions: Tensor  # (55, 3, 300) meters per unit of each beta
    mean_hand_pose: Tensor  # (30, 3) radians
    sha256: str

    def compute_positions(self, local_rotations: Tensor, betas: Sequence[float]) -> Tensor:
        """(frames, 55, 4) quaternions -> (frames, 55, 3) positions, without root translation."""
        shape = torch.tensor(betas[:_BETA_COUNT], dtype=torch.float32)
        rest = self.rest_positions + self.shape_directions[..., : len(shape)] @ shape
        offsets = torch.cat([rest[:1], rest[1:] - rest[list(SKELETON.parents[1:])]])
        body, fingers = local_rotations[:, :-_FINGER_COUNT], local_rotations[:, -_FINGER_COUNT:]
        # The official code uses `flat_hand_mean=False`, which adds the mean hand pose.
        fingers = rotations.from_expmap(rotations.to_expmap(fingers) + self.mean_hand_pose)
        return compute_forward_kinematics(SKELETON, torch.cat([body, fingers], 1), offsets)


def read_body_model(location: storage.Location) -> BodyModel:
    data = storage.read_bytes(location)
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            template, directions, regressor, *hand_means = (
                torch.from_numpy(arrays[name].astype(np.float32)) for name in _ARRAY_NAMES
            )
        body_model = BodyModel(
            regressor @ template,
            torch.einsum("jv,vcb->jcb", regressor, directions[..., :_BETA_COUNT]),
            torch.cat(hand_means).reshape(_FINGER_COUNT, 3),
            hashlib.sha256(data).hexdigest(),
        )
    except (
        *(KeyError, ValueError, TypeError, RuntimeError, OSError, EOFError),
        *(zipfile.BadZipFile, zlib.error),
    ):
        raise InputError(
            f"{location} is not an SMPL-X model in .npz format; use SMPLX_NEUTRAL_2020.npz"
        ) from None
    joint_count, _, beta_count = shape = body_model.shape_directions.shape
    if shape != (len(SKELETON.joints), 3, _BETA_COUNT):
        raise InputError(
            f"{location} has {joint_count} joints and {beta_count} shape directions, but BEAT2 "
            f"requires 55 and {_BETA_COUNT}; use SMPLX_NEUTRAL_2020.npz"
        )
    return body_model
