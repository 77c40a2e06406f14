"""The playground page, which the server returns for `GET /`.

The HTTP API process imports this module, so it must not import PyTorch.
"""

from functools import cache

from gestures.motion.formats import files
from gestures.viewer import formats
from gestures.viewer.bundler import build_html

_FORMAT_DESCRIPTIONS = {
    "bvh": "motion capture",
    "glb": "Blender, Unity, three.js",
    "vrma": "VRM avatars",
    "npz": "SMPL-X",
    "html": "this viewer, offline",
    "mp4": "video with sound",
}


@cache
def build_playground_html() -> str:
    """Return the playground as one HTML document. Its script lists the models through the API."""
    labels = {
        name: f".{name} · {_FORMAT_DESCRIPTIONS[name]}"
        for name in (*files.FORMATS, *formats.FORMATS)
    }
    return build_html(
        "playground",
        "gestures",
        {"formats": labels, "previews": formats.FORMATS},
        allow_requests=True,
    )
