"""Reads and writes motion files by format. The CLI and HTTP API add previews on top of this."""

# Keeps `inspect.signature` working on annotations whose types are imported lazily.
from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.text_files import read_bytes_with_limit

if TYPE_CHECKING:
    from gestures.motion.clip import Motion
    from gestures.motion.retargeting.rig import Rig

MAX_BYTES = 2 << 30

_WRITER_MODULES = {"bvh": "bvh", "glb": "gltf", "vrma": "gltf.vrma", "npz": "smplx"}
_READER_MODULES = _WRITER_MODULES | {"vrma": "gltf"}
FORMATS = tuple(_WRITER_MODULES)

logger = logging.getLogger(__name__)


def parse_motion_format(name: str, formats: Collection[str] = FORMATS) -> str:
    if name.lower() not in formats:
        raise InputError(f"'{name[:20]}' is not a motion format; choose from {', '.join(formats)}")
    return name.lower()


def infer_motion_format(location: storage.Location, formats: Collection[str] = FORMATS) -> str:
    suffix = storage.resolve_path(location).suffix
    with add_error_context(location):
        return parse_motion_format(suffix.lstrip("."), formats)


def check_target(format: str, target: Rig | None) -> None:
    if target and format == "npz":
        raise InputError("an .npz file always uses the SMPL-X skeleton, so it takes no target")


def _import_format_module(name: str) -> ModuleType:
    """Import a sibling format module lazily, so that one format does not import the others."""
    return importlib.import_module(f"..{name}", __name__)


def read_motion(location: storage.Location, notify: Callable[[str], None] | None = None) -> Motion:
    """Read a `.bvh`, `.glb`, `.vrma` or SMPL-X `.npz` file.

    Messages about repaired defects are passed to `notify`, or logged if it is None.
    """
    reader, data = (
        _import_format_module(_READER_MODULES[infer_motion_format(location)]),
        read_bytes_with_limit(location, MAX_BYTES),
    )
    with add_error_context(location):
        return reader.decode(
            data, notify or (lambda message: logger.warning("%s: %s", location, message))
        )


def encode_motion(motion: Motion, format: str, target: Rig | None = None) -> bytes:
    """Encode `motion` in `format`, retargeted to `target` if one is given.

    If `target` is a glTF character, GLB output is that character's file with the animation added.
    """
    format = parse_motion_format(format)
    check_target(format, target)
    if not len(motion):
        raise InputError("the motion has no frames")
    if target:
        from gestures.motion.formats import gltf
        from gestures.motion.formats.gltf import vrma
        from gestures.motion.retargeting.rig import retarget_motion

        if format == "vrma":
            return vrma.encode(motion, target)
        motion = retarget_motion(motion, target)
        if format == "glb" and target.character:
            return gltf.encode_with_character(target.character, target.pose, motion)
    return _import_format_module(_WRITER_MODULES[format]).encode(motion)


def write_motion(motion: Motion, location: storage.Location, target: Rig | None = None) -> None:
    """Write `motion` in the format given by the file extension of `location`."""
    format = infer_motion_format(location)
    with add_error_context(location):
        data = encode_motion(motion, format, target)
    storage.write_bytes(location, data)
