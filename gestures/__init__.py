"""Speech in, 3D body animation out.

>>> model = gestures.load("runs/stargate")
>>> motion = model.generate("talk.wav", transcript="talk.TextGrid", seed=1)
>>> gestures.write_motion(motion, "talk.bvh")
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gestures.common.errors import InputError
    from gestures.inference.model import Model, load
    from gestures.motion.clip import Motion
    from gestures.motion.formats.files import read_motion
    from gestures.motion.retargeting.rig import read_rig
    from gestures.pipeline.output import write_motion
    from gestures.speech.audio.waveform import Audio
    from gestures.speech.transcripts.timed_words import Word

__all__ = [
    "Audio",
    "InputError",
    "Model",
    "Motion",
    "Word",
    "load",
    "read_motion",
    "read_rig",
    "write_motion",
]

# Imported on first use: PyTorch takes seconds to load, and `gestures --help` does not need it.
_MODULES_BY_NAME = {
    "Audio": "speech.audio.waveform",
    "InputError": "common.errors",
    "Model": "inference.model",
    "Motion": "motion.clip",
    "Word": "speech.transcripts.timed_words",
    "load": "inference.model",
    "read_motion": "motion.formats.files",
    "read_rig": "motion.retargeting.rig",
    "write_motion": "pipeline.output",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'gestures' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gestures.{_MODULES_BY_NAME[name]}"), name)
