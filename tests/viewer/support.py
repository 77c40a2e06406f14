"""Constants, test data and image checks for the viewer's tests."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gestures.motion import rotations
from gestures.motion.clip import concatenate_clips
from tests.support import get_synthetic_take

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "serve_apps" / "javascript"
CLIENT_DIRECTORY = Path(__file__).parents[2] / "gestures" / "viewer" / "web"
API_KEY = "test api key"
HTML_INJECTION = "</script><!--<img src=x onerror=alert(1)>&amp;"
SAMPLE_RATE = 44_100
ONSET_SECONDS = 1.0


def make_sync_signal():
    """Return 2 s of motion and audio. The left arm rises and a tone starts at `ONSET_SECONDS`."""
    motion = concatenate_clips([get_synthetic_take().motion[:1]] * 60)
    local_rotations = motion.rotations.clone()
    raised_rotation = rotations.from_expmap(torch.tensor([0, 0, 1.0]))
    local_rotations[30:, motion.skeleton.names.index("left_shoulder")] = raised_rotation
    times = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    tone = 16_000 * np.sin(2 * np.pi * 440 * times) * (times >= ONSET_SECONDS)
    return replace(motion, rotations=local_rotations), tone.astype(np.int16)


def take_screenshot(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def compute_shirt_mask(rgb):
    """Return a (height, width) mask of the pixels that show the figure's blue shirt."""
    red, _, blue = np.moveaxis(rgb.astype(int), -1, 0)
    return blue > red + 50


def get_raised_arm_side(rgb):
    """Return 1 if a sleeve is raised on the image's right, -1 on its left, and 0 otherwise."""
    rows, columns = np.nonzero(compute_shirt_mask(rgb))
    horizontal_offset = (columns[rows <= rows.min() + 2].mean() - rgb.shape[1] / 2) / rgb.shape[0]
    return int(np.sign(horizontal_offset)) if abs(horizontal_offset) > 0.06 else 0
