"""Encodes motion in every output format, for Python, the CLI and HTTP."""

# Keeps `inspect.signature` working on annotations whose types are imported lazily.
from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.motion.formats import files
from gestures.viewer import formats as previews

if TYPE_CHECKING:
    from gestures.motion.clip import Motion
    from gestures.motion.retargeting.rig import Rig
    from gestures.motion.skeleton import Skeleton
    from gestures.speech.audio.waveform import Audio

FORMATS = (*files.FORMATS, *previews.FORMATS)
MEDIA_TYPES = {
    "bvh": "text/plain",
    "glb": "model/gltf-binary",
    "vrma": "model/gltf-binary",
    "npz": "application/zip",
    "html": "text/html",
    "mp4": "video/mp4",
}
_SMPLX_ADDON_FPS = 30

type Words = Iterable[tuple[str, float, float]]


def check_format(format: str, target: Rig | None = None) -> str:
    """Validate `format` and `target` before any work is done. Return `format` in lower case."""
    format = files.parse_motion_format(format, FORMATS)
    files.check_target(format, target)
    return format


def get_default_fps(format: str, motion_fps: float) -> float:
    """Return `motion_fps`, except that Blender's SMPL-X add-on needs a multiple of 30."""
    return _SMPLX_ADDON_FPS if format == "npz" and motion_fps % _SMPLX_ADDON_FPS else motion_fps


def check_output_size(
    seconds: float, fps: float, skeleton: Skeleton, format: str, target: Rig | None
) -> None:
    """Raise `InputError` if the motion would exceed the size limit, before it is generated."""
    from gestures.motion.clip import check_frame_count, count_frames

    check_frame_count(count_frames(seconds, fps), skeleton)
    if target and format in ("bvh", "glb"):  # Other formats keep only the humanoid bones.
        check_frame_count(count_frames(seconds, fps), target.skeleton)


def encode_output(
    motion: Motion,
    format: str,
    target: Rig | None = None,
    audio: Audio | None = None,
    words: Words = (),
    title: str = "",
) -> bytes:
    """Only previews use `audio`, `words` and `title`. They always show the built-in figure."""
    if (format := check_format(format, target)) in files.FORMATS:
        return files.encode_motion(motion, format, target)
    if target:
        from gestures.motion.retargeting.humanoid import build_humanoid, transfer_motion
        from gestures.motion.retargeting.t_pose import compute_t_pose

        motion = transfer_motion(motion, compute_t_pose(motion), build_humanoid(target.pose))
    return previews.encode_preview(motion, format, audio, words, title)


def write_motion(
    motion: Motion,
    location: storage.Location,
    target: Rig | storage.Location | bytes | None = None,
    *,
    audio: Audio | storage.Location | None = None,
    words: Words | storage.Location | bytes = (),
    fps: float | None = None,
) -> None:
    """Write `.bvh`, `.glb`, `.vrma`, `.npz`, `.html` or `.mp4`, as the extension says.

    `target` is a GLB, VRM or BVH file, or a result of `read_rig`. `audio` and `words` are the
    sound and captions of the last two formats; `words` may be a transcript of that sound.
    `fps` defaults to the motion's rate, or for `.npz` to 30 if that rate is not a multiple of 30.
    """
    format = files.infer_motion_format(location, FORMATS)
    if isinstance(target, str | os.PathLike | UPath | bytes):
        from gestures.motion.retargeting.rig import read_rig

        target = read_rig(target)
    if audio is not None:
        from gestures.speech.audio.waveform import Audio, read_audio

        if isinstance(audio, str | os.PathLike | UPath):
            audio = read_audio(audio)
        elif not isinstance(audio, Audio):
            raise InputError("audio must be a path, or gestures.Audio(samples, rate)")
    if isinstance(words, str | os.PathLike | UPath | bytes):
        from gestures.speech.words import load_words

        if audio is None:
            raise InputError("a transcript needs `audio`, which its times are checked against")
        words = load_words(audio, words, allow_any_language=True)
    with add_error_context(location):
        motion = motion.resample(get_default_fps(format, motion.fps) if fps is None else fps)
        data = encode_output(
            motion, format, target, audio, words, storage.resolve_path(location).stem
        )
    storage.write_bytes(location, data)


def describe_output(location: storage.Location, motion: Motion) -> str:
    return f"{location}: {len(motion)} frames at {motion.fps:g} fps"
