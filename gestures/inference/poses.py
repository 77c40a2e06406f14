"""Single poses: start poses, fades from them, their flat array format, and a stream's history."""

from dataclasses import replace

import numpy as np
import torch

from gestures.common.errors import InputError
from gestures.motion import rotations
from gestures.motion.clip import Motion, concatenate_clips, count_frames

FADE_SECONDS = 0.5
_MAX_COORDINATE = 1e4  # Meters.


def count_fade_frames(fps: float) -> int:
    return max(count_frames(FADE_SECONDS, fps), 2)


def fade_from_pose(pose: Motion, motion: Motion, elapsed_frames: int = 0) -> Motion:
    """Blend from the one-frame `pose` into `motion` over `FADE_SECONDS`, with smoothstep weights.

    `elapsed_frames` is the number of frames of the fade that earlier calls have returned.
    """
    interval_count = count_fade_frames(motion.fps) - 1
    head = motion[: max(interval_count - elapsed_frames, 0)]
    if not len(head):
        return motion
    progress = (elapsed_frames + torch.arange(len(head)))[:, None, None] / interval_count
    weight = progress.square() * (3 - 2 * progress)
    blended = replace(
        head,
        rotations=rotations.slerp(pose.rotations, head.rotations, weight),
        translations=torch.lerp(pose.translations, head.translations, weight),
    )
    return concatenate_clips([blended, motion[len(head) :]])


def extract_last_pose(motion: Motion, reference: Motion) -> Motion:
    """Return the last frame of any humanoid `motion`, retargeted to `reference`'s skeleton."""
    from gestures.motion.conform import has_different_rest_pose

    if not len(motion):
        raise InputError("the motion has no frames, but a start pose needs at least one")
    pose, source, target = motion[-1:], motion.skeleton, reference.skeleton
    has_same_hierarchy = (source.names, source.parents) == (target.names, target.parents)
    if not has_same_hierarchy or has_different_rest_pose(target, source.offsets):
        from gestures.motion.retargeting.rig import retarget_motion

        pose = retarget_motion(pose, reference)
    return Motion(
        target, pose.rotations, pose.compute_offsets()[:, target.translating_joints], reference.fps
    )


def flatten_poses(motion: Motion) -> np.ndarray:
    """Return (frames, 3 + 4 × joints) float32: the root position, then each joint's quaternion."""
    quaternions = motion.rotations.numpy().reshape(len(motion), 4 * len(motion.skeleton.joints))
    return np.concatenate([motion.translations.numpy()[:, 0], quaternions], 1, dtype=np.float32)


def unflatten_pose(values: np.ndarray, reference: Motion) -> Motion:
    """Convert one flat pose to a frame with the one-frame `reference`'s skeleton and offsets."""
    width = 3 + reference.rotations.numel()
    if values.shape != (width,):
        raise InputError(f"pose must have {width} numbers, not {values.size}")
    if not (np.abs(values) < _MAX_COORDINATE).all():
        raise InputError(
            "pose must contain a position in meters and unit quaternions, "
            f"but has a value of magnitude {np.abs(values).max():g}"
        )
    pose = torch.tensor(values, dtype=torch.float32)
    quaternions = pose[3:].reshape_as(reference.rotations)
    translations, norms = reference.translations.clone(), quaternions.norm(dim=-1, keepdim=True)
    if len(invalid_norms := norms[(norms - 1).abs() > 0.1]):
        raise InputError(
            f"pose quaternions must have length 1, but one has length {invalid_norms[0]:.3g}"
        )
    translations[0, 0] = pose[:3]
    return replace(reference, rotations=quaternions / norms, translations=translations)


class PoseHistory:
    """A ring buffer of the most recent flat poses that a stream returned."""

    def __init__(self, capacity: int, width: int):
        self._poses = np.empty((capacity, width), np.float32)
        self._utterance_indices = np.full(capacity, -1)  # -1 marks an empty slot.
        self._frame_indices, self._write_count = np.zeros(capacity, int), 0

    def append_poses(self, utterance_index: int, first_frame: int, poses: np.ndarray) -> None:
        rows = np.arange(len(poses))[-len(self._poses) :]
        slots = (self._write_count + rows) % len(self._poses)
        self._poses[slots], self._frame_indices[slots] = poses[rows], first_frame + rows
        self._utterance_indices[slots] = utterance_index
        self._write_count += len(poses)

    def rewind_to_frame(self, utterance_index: int, frame: float) -> tuple[int, np.ndarray] | None:
        """Return the index and pose of the stored frame nearest to `frame` in that utterance.

        That frame and all later ones are discarded. Return None if the utterance has no frames.
        """
        self._utterance_indices[self._utterance_indices > utterance_index] = -1
        [slots] = np.nonzero(self._utterance_indices == utterance_index)
        if not len(slots):
            return None
        frame_indices = self._frame_indices[slots]
        nearest = slots[np.abs(frame_indices - min(frame, frame_indices.max())).argmin()]
        self._utterance_indices[slots[frame_indices >= self._frame_indices[nearest]]] = -1
        return int(self._frame_indices[nearest]), self._poses[nearest].copy()
