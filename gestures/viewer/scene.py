"""The scene that both the page and the video render: mesh, bounds, lighting and captions."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gestures.common.errors import InputError
from gestures.motion.anatomy import find_anatomy
from gestures.motion.clip import Motion
from gestures.motion.conform import estimate_heading
from gestures.motion.mesh import SkinnedMesh, build_skinned_mesh, compute_skinning_matrices
from gestures.motion.mesh.primitives import normalize_vectors
from gestures.speech.audio.waveform import Audio
from gestures.speech.transcripts.timed_words import Word

MAX_SECONDS = 3 * 3600
MAX_FPS = 60  # Few displays refresh faster.
_MAX_CAPTION_CHARACTERS, _MAX_PAUSE_SECONDS, _CAPTION_HOLD_SECONDS = 42, 0.5, 0.4


@dataclass(frozen=True)
class SceneStyle:
    """Background and camera settings. Colors are sRGB in [0, 1], and angles are radians."""

    background_color: tuple[float, ...] = (0.105, 0.122, 0.157)
    glow_color: tuple[float, ...] = (0.235, 0.27, 0.335)  # The radial gradient behind the mesh.
    floor_color: tuple[float, ...] = (0.34, 0.38, 0.455)
    yaw: float = 0.22  # A slightly oblique view shows how far the hands extend forward.
    pitch: float = 0.12
    focal_length: float = 4.2  # In units of half the image height.
    margin: float = 1.24  # The image height divided by the height of the motion's bounds.


SCENE_STYLE = SceneStyle()


@dataclass(frozen=True)
class SceneBounds:
    """The bounding volume of a motion, in meters."""

    center: tuple[float, float, float]
    half_height: float
    half_width: float  # The horizontal radius, so it holds for any yaw.
    heading: float  # The facing direction, in radians about Y. Zero is +Z.
    foot_joints: list[int]  # The joints that cast a shadow.


@dataclass(frozen=True)
class Caption:
    start: float
    end: float
    words: list[Word]


@dataclass(frozen=True, eq=False)
class Scene:
    motion: Motion
    mesh: SkinnedMesh
    bounds: SceneBounds
    audio: Audio | None
    captions: list[Caption]
    title: str


def make_scene(
    motion: Motion, audio: Audio | None, words: Iterable[tuple[str, float, float]], title: str
) -> Scene:
    if not len(motion):
        raise InputError("the motion has no frames to show")
    if motion.seconds > MAX_SECONDS + 1:
        raise InputError(
            f"a preview lasts at most {MAX_SECONDS // 3600} hours, but the motion lasts "
            f"{motion.seconds:.0f} s; shorten it"
        )
    if motion.fps > MAX_FPS:
        motion = motion.resample(MAX_FPS)
    mesh = build_skinned_mesh(motion.skeleton, motion)
    return Scene(motion, mesh, _compute_bounds(motion, mesh), audio, group_captions(words), title)


def _compute_bounds(motion: Motion, mesh: SkinnedMesh) -> SceneBounds:
    heading, foot_joints, skinned_joints = 0.0, [], np.unique(mesh.joints[mesh.weights > 0])
    with contextlib.suppress(InputError):  # Raised for a non-humanoid skeleton.
        heading, foot_joints = (
            estimate_heading(motion),
            [leg.end for leg in find_anatomy(motion.skeleton).legs],
        )
    posed_vertices = np.stack(
        [mesh.skin_vertices(pose) for pose in compute_skinning_matrices(motion.subsample(8))]
    )
    # Joint positions are cheap, so sample them densely to include a briefly raised hand.
    joint_positions = motion.subsample(4000).positions().numpy()[:, skinned_joints]
    points = np.concatenate([posed_vertices.reshape(-1, 3), joint_positions.reshape(-1, 3)])
    floor_y, top_y = float(np.median(posed_vertices[..., 1].min(1))), float(points[:, 1].max())
    x, _, z = np.median(joint_positions.mean(1), axis=0).tolist()
    radius = float(np.hypot(points[:, 0] - x, points[:, 2] - z).max())
    half_height = (top_y - floor_y) / 2
    # The playground computes the bounds from a static pose, so leave a margin for live gestures.
    half_width = max(1.08 * radius, 0.8 * half_height)
    return SceneBounds((x, floor_y + half_height, z), half_height, half_width, heading, foot_joints)


def group_captions(words: Iterable[tuple[str, float, float]]) -> list[Caption]:
    """Group words into short captions that break at pauses and never overlap in time."""
    lines: list[list[Word]] = []
    for word in sorted((Word(*word) for word in words), key=lambda word: word.start):
        if (
            not lines
            or word.start - lines[-1][-1].end > _MAX_PAUSE_SECONDS
            or sum(len(previous.text) + 1 for previous in lines[-1]) + len(word.text)
            > _MAX_CAPTION_CHARACTERS
        ):
            lines.append([])
        lines[-1].append(word)
    next_starts = [line[0].start for line in lines[1:]] + [math.inf]
    return [
        Caption(line[0].start, min(line[-1].end + _CAPTION_HOLD_SECONDS, next_start), line)
        for line, next_start in zip(lines, next_starts, strict=False)
    ]


def compute_light_map() -> np.ndarray:
    """Return a (64, 64, 4) float32 table, indexed by the Y and X of a camera-space normal.

    A surface's shaded color is its base color times channels 0 to 2, plus channel 3. The lights are
    fixed relative to the camera, so the page and the video use the same table.
    """
    y, x = np.meshgrid(*[np.linspace(-1, 1, 64)] * 2, indexing="ij")
    normals = normalize_vectors(np.stack([x, y, np.sqrt((1 - x * x - y * y).clip(0))], -1))

    def compute_diffuse(direction: list[float], wrap: float = 0) -> np.ndarray:
        return ((normals @ normalize_vectors(np.array(direction)) + wrap) / (1 + wrap)).clip(0)[
            ..., None
        ]

    diffuse = (
        compute_diffuse([0, 1, 0], wrap=2) * [0.13, 0.14, 0.17]
        + compute_diffuse([-0.55, 0.6, 0.6], wrap=0.15) ** 1.4 * [0.95, 0.9, 0.84]
        + compute_diffuse([0.8, -0.05, 0.5]) * [0.09, 0.12, 0.17]
    )
    specular = (
        0.05 * compute_diffuse([-0.3, 0.33, 0.9]) ** 18
        + 0.3 * compute_diffuse([0.85, 0.4, -0.35]) ** 3
    )
    return np.concatenate([diffuse.clip(0, 1) ** (1 / 2.2), specular], -1, dtype=np.float32)
