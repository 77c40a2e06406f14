"""Builds the viewer as a single HTML page that works offline."""

import base64
import io
import zlib
from dataclasses import asdict

import av
import numpy as np

from gestures.common.errors import InputError
from gestures.viewer.audio_track import AudioTrackWriter
from gestures.viewer.bundler import build_html
from gestures.viewer.scene import SCENE_STYLE, Scene, compute_light_map

MAX_PAGE_BYTES = 450 << 20  # Browsers limit a string to about 500 MB.


def encode_page(scene: Scene) -> bytes:
    """Encode `scene` as UTF-8 HTML. web/scene.mjs decodes the embedded data."""
    motion, mesh = scene.motion, scene.mesh
    data = {
        "title": scene.title,
        "fps": motion.fps,
        "frame_count": len(motion),
        "joints": [
            joint.model_dump(include={"name", "parent", "offset"})
            for joint in motion.skeleton.joints
        ],
        "translating": motion.skeleton.translating_joints,
        # Time is the last axis, so that the values of a static joint compress well.
        "rotations": _pack_array(
            (motion.rotations.permute(1, 2, 0) * 32767).round().numpy(), "<i2"
        ),
        "translations": _pack_array(motion.translations.permute(1, 2, 0).numpy(), "<f4"),
        "mesh": {
            "vertices": _pack_array(mesh.vertices, "<f4"),
            "normals": _pack_array((mesh.normals * 127).round(), "i1"),
            "faces": _pack_array(mesh.faces, "<u4"),
            "colors": _pack_array((mesh.colors * 255).round(), "u1"),
            "joints": _pack_array(mesh.joints, "<u2"),
            "weights": _pack_array(mesh.weights, "<f4"),
        },
        "bounds": asdict(scene.bounds),
        "style": asdict(SCENE_STYLE)
        | {"light_map": _pack_array((compute_light_map() * 255).round(), "u1")},
        "captions": [asdict(caption) for caption in scene.captions],
        "audio": _encode_audio(scene),
    }
    page = build_html("viewer", scene.title or "gestures", data).encode(errors="replace")
    if len(page) > MAX_PAGE_BYTES:
        raise InputError(
            f"the HTML page would exceed {MAX_PAGE_BYTES >> 20} MiB; write an .mp4 instead"
        )
    return page


def _pack_array(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes(), 1)).decode()


def _encode_audio(scene: Scene) -> str | None:
    """Encode the audio as base64 MP3, which every browser decodes without system codecs."""
    if scene.audio is None:
        return None
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        AudioTrackWriter(container, "libmp3lame", scene.audio).finish(scene.motion.seconds)
    return base64.b64encode(buffer.getbuffer()).decode()
