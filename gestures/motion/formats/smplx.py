"""SMPL-X `.npz` reader and writer, compatible with BEAT2 and the SMPL-X Blender add-on."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.lib import format as npy

from gestures.common.errors import InputError, add_error_context
from gestures.motion import rotations
from gestures.motion.clip import Motion, check_fps
from gestures.motion.kinematics import make_zero_pose
from gestures.motion.retargeting.humanoid import transfer_motion
from gestures.motion.retargeting.t_pose import compute_t_pose
from gestures.motion.skeleton import Joint, Skeleton, Vector

MAX_FRAMES = 1_000_000  # Over two hours at 120 fps.
_RATIO_CHECK_BYTES, _MAX_COMPRESSION_RATIO = 32 << 20, 100  # Real motion compresses about 2:1.
_CORRUPT_FILE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError),
    # Raised by header parsing.
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError),
)

# The SMPL-X body model is licensed separately, so these are approximate offsets, in centimetres,
# for an adult in its T-pose. They affect positions and BVH output, but not rotations. A "/" in a
# name expands to the left joint and its mirror joint.
_BONES: list[tuple[str, str, Vector]] = [
    ("/hip", "pelvis", (6, -9, -1)),
    ("spine1", "pelvis", (0, 11, -3)),
    ("/knee", "/hip", (5, -38, -1)),
    ("spine2", "spine1", (0, 13, -0.5)),
    ("/ankle", "/knee", (-4, -40, -3)),
    ("spine3", "spine2", (0, 5.5, 3)),
    ("/foot", "/ankle", (4, -6, 12)),
    ("neck", "spine3", (0, 16.5, -3)),
    ("/collar", "spine3", (4.5, 8.5, -1)),
    ("head", "neck", (0, 16, 2)),
    ("/shoulder", "/collar", (12, 5.5, -1.5)),
    ("/elbow", "/shoulder", (25.5, -6, -3.5)),
    ("/wrist", "/elbow", (25, 1.5, -0.5)),
    ("jaw", "head", (0, -1, 1)),
    ("/eye_smplhf", "head", (3, 4, 6.5)),
]
_FINGER_OFFSETS: dict[str, list[Vector]] = {
    "index": [(10, -1, 2), (3.2, 0, 0.3), (2.3, -0.2, 0)],
    "middle": [(11, -0.6, -0.4), (3.1, 0, -0.4), (2.4, -0.2, -0.4)],
    "pinky": [(8.4, -1.4, -4.4), (1.6, -0.1, -1.2), (1.6, -0.2, -1.1)],
    "ring": [(9.7, -0.9, -2.7), (2.8, 0, -0.5), (2.3, -0.2, -0.7)],
    "thumb": [(4, -1.8, 2.6), (1.7, 0, 2.6), (2.1, -0.5, 1.6)],
}
_TIPS: dict[str, Vector] = {"jaw": (0, -4, 7), "eye_smplhf": (0, 0, 1.5), "foot": (0, -1, 7)}
# `trans` locates the model's origin, which is offset from the pelvis by this vector.
_PELVIS_REST_POSITION = torch.tensor([0.0, -0.35, 0.01])


def _build_skeleton() -> Skeleton:
    joints = [Joint(name="pelvis", parent=-1, offset=(0, 0, 0), translates=True)]

    def add_joint(side: str, name: str, parent: str, offset: Vector, tip: Vector | None) -> None:
        def to_meters(vector: Vector) -> Vector:
            return vector[0] / (-100 if side == "right_" else 100), vector[1] / 100, vector[2] / 100

        joints.append(
            Joint(
                name=name.replace("/", side),
                parent=[joint.name for joint in joints].index(parent.replace("/", side)),
                offset=to_meters(offset),
                tip=to_meters(tip) if tip else None,
            )
        )

    for name, parent, offset in _BONES:
        for side in ("left_", "right_") if "/" in name else ("",):
            add_joint(side, name, parent, offset, _TIPS.get(name.strip("/")))
    for side in ("left_", "right_"):
        for finger, bones in _FINGER_OFFSETS.items():
            for bone, offset in enumerate(bones, start=1):
                parent = f"/{finger}{bone - 1}" if bone > 1 else "/wrist"
                add_joint(side, f"/{finger}{bone}", parent, offset, offset if bone == 3 else None)
    return Skeleton(joints=tuple(joints))


SKELETON = _build_skeleton()


def decode(data: bytes, notify: Callable[[str], None]) -> Motion:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            keys = {name.removesuffix(".npy") for name in archive.namelist()}
            rate_key = "mocap_framerate" if "mocap_framerate" in keys else "mocap_frame_rate"
            if missing := [key for key in ("poses", "trans", rate_key) if key not in keys]:
                raise InputError(f"is not an SMPL-X animation: it has no {', '.join(missing)}")
            poses = _read_array(archive, "poses", 165 * MAX_FRAMES)
            trans = _read_array(archive, "trans", 3 * MAX_FRAMES)
            betas = _read_array(archive, "betas", 300 * MAX_FRAMES) if "betas" in keys else None
            fps = round(_read_array(archive, rate_key, 1).item(), 4)
    except InputError:
        raise
    except _CORRUPT_FILE_ERRORS:
        raise InputError("is not a readable .npz file of numeric arrays") from None
    if poses.shape[1:] not in ((165,), (55, 3)) or trans.shape != (len(poses), 3) or not len(poses):
        raise InputError(
            f"needs poses (frames, 165) and trans (frames, 3), not {poses.shape} and {trans.shape}"
        )
    check_fps(fps)
    local_rotations = rotations.from_expmap(torch.from_numpy(poses).reshape(-1, 55, 3))
    body_shape = [] if betas is None or not betas.size else np.atleast_2d(betas)[0].ravel()[:300]
    skeleton = Skeleton(joints=SKELETON.joints, betas=tuple(map(float, body_shape)))
    motion = Motion(
        skeleton, local_rotations, (torch.from_numpy(trans) + _PELVIS_REST_POSITION)[:, None], fps
    )
    if rotations.rotate(local_rotations[:, 0], torch.tensor([0.0, 1, 0]))[:, 2].mean() > 0.8:
        notify("the file is Z up, as AMASS files are, and was converted to Y up")
        return motion.rotate(rotations.from_expmap(torch.tensor([-math.pi / 2, 0, 0])))
    return motion


def _read_array(archive: zipfile.ZipFile, key: str, max_elements: int) -> np.ndarray:
    """Read array `key`, checking its size first: NumPy allocates whatever the header declares."""
    member = archive.getinfo(f"{key}.npy")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError  # NumPy writes no other method, and the others decompress without a bound.
    if member.file_size > max(_RATIO_CHECK_BYTES, _MAX_COMPRESSION_RATIO * member.compress_size):
        raise InputError(
            f"array {key} would decompress to {member.file_size >> 20:,} MB, "
            f"over {_MAX_COMPRESSION_RATIO} times its compressed size"
        )
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if math.prod(shape) > max_elements:
            raise InputError(
                f"array {key} is too large: shape {shape} has over {max_elements:,} elements"
            )
        if dtype.kind not in "fiu" or math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError
        file.seek(0)
        values = npy.read_array(file)
    if not (np.abs(values) < 1e6).all():
        raise InputError(f"array {key} contains a value that is not a finite number below 1e6")
    return values.astype(np.float32, copy=False)


def encode(motion: Motion) -> bytes:
    """Encode `motion` as SMPL-X. Any other humanoid skeleton is retargeted to the neutral body."""
    skeleton = motion.skeleton
    if skeleton.joints != SKELETON.joints:
        with add_error_context("cannot be retargeted to the SMPL-X skeleton"):
            motion = transfer_motion(
                motion, compute_t_pose(motion), compute_t_pose(make_zero_pose(SKELETON))
            )
    betas = np.zeros(300, np.float32)
    betas[: len(skeleton.betas)] = skeleton.betas[:300]
    output = io.BytesIO()
    np.savez(
        output,
        poses=rotations.to_expmap(motion.rotations).flatten(1).numpy(),
        trans=(motion.translations[:, 0] - _PELVIS_REST_POSITION).numpy(),
        betas=betas,
        expressions=np.zeros((len(motion), 100), np.float32),
        model="smplx2020",
        gender="neutral",
        mocap_frame_rate=int(motion.fps) if float(motion.fps).is_integer() else motion.fps,
    )
    return output.getvalue()
