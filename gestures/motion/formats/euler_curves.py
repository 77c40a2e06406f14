"""Converts quaternions to Euler angle curves that are continuous over time.

Players interpolate each channel independently, so a jump between two representations of nearly the
same rotation, such as 179° and -179°, would spin the joint.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from gestures.motion import rotations
from gestures.motion.clip import split_frame_blocks

# Above this middle angle, rounding error determines how the rotation splits between the outer
# angles.
_GIMBAL_LOCK_DEGREES = 90 - 0.001


def iter_euler_blocks(
    local_rotations: Tensor, joints: list[int], order: str
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield (frame slice, (frames, len(joints), 3) degrees) from (frames, all joints, 4) input."""
    previous_frame = None
    for block in split_frame_blocks(len(local_rotations)):
        # Trigonometric functions are several times faster when each component is contiguous.
        quaternions = (
            local_rotations[block, joints]
            .detach()
            .cpu()
            .permute(2, 0, 1)
            .contiguous()
            .permute(1, 2, 0)
        )
        degrees = rotations.to_euler(quaternions, order).rad2deg().numpy()
        degrees = _unwrap_angles(
            degrees[:1] if previous_frame is None else previous_frame, degrees, order
        )
        previous_frame = degrees[-1:]
        yield block, degrees


def _unwrap_angles(previous_frame: np.ndarray, degrees: np.ndarray, order: str) -> np.ndarray:
    """Unwrap (frames, joints, 3) `degrees` to be continuous from `previous_frame`."""
    curve = np.concatenate([previous_frame, degrees])
    is_locked = abs(degrees[..., 1]) > _GIMBAL_LOCK_DEGREES
    if is_locked.any():
        # In gimbal lock the outer axes coincide: hold the last angle and compensate in the first.
        frame_indices = np.arange(1, len(curve))[:, None]
        last_unlocked = np.maximum.accumulate(np.where(is_locked, 0, frame_indices))
        correction = np.take_along_axis(curve[..., 2], last_unlocked, 0) - degrees[..., 2]
        curve[1:, :, 2] += correction
        curve[1:, :, 0] -= correction * rotations.get_handedness(order) * np.sign(degrees[..., 1])
    discontinuous_joints = np.flatnonzero((abs(np.diff(curve, axis=0)) > 45).any(axis=(0, 2)))
    if len(discontinuous_joints):
        # Each rotation has a second Euler triple, needed when the middle angle crosses 90°.
        angles = curve[:, discontinuous_joints]
        alternate_angles = angles * np.array([1, -1, 1], np.float32) + 180
        swaps = _compute_angle_distance(
            alternate_angles[1:], angles[:-1]
        ) < _compute_angle_distance(angles[1:], angles[:-1])
        angles[1:] = np.where(swaps.cumsum(0)[..., None] % 2, alternate_angles[1:], angles[1:])
        angles[1:] -= 360 * np.rint(np.diff(angles, axis=0) / 360).cumsum(0)
        curve[:, discontinuous_joints] = angles
    return curve[1:]


def _compute_angle_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    difference = first - second
    return abs(difference - 360 * np.rint(difference / 360)).sum(-1)
