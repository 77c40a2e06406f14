"""Renders a scene on the CPU as H.264 video with AAC audio."""

import bisect
import importlib.util
import math
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gestures.common.cancellation import raise_if_cancelled
from gestures.motion.mesh import compute_rest_positions, compute_skinning_matrices
from gestures.motion.mesh.primitives import build_basis
from gestures.viewer import rasterizer
from gestures.viewer.audio_track import AudioTrackWriter
from gestures.viewer.scene import SCENE_STYLE, Caption, Scene, SceneBounds, compute_light_map

WIDTH, HEIGHT = 960, 720
_TEXT_HEIGHT = 52  # The height of a line of text, in pixels.
_BATCH_SIZE = 512  # Frames skinned per batch.
_ENCODER_OPTIONS = {
    "preset": "superfast",
    "crf": "25",
    # A static camera and background gain nothing from these encoder features.
    "x264-params": "bframes=0:aq-mode=0:weightp=0:scenecut=0",
    **dict.fromkeys(("colorspace", "color_primaries", "color_trc"), "bt709"),
}


def encode_video(scene: Scene) -> bytes:
    fps = Fraction(scene.motion.fps).limit_denominator(1001)
    # `faststart` moves the MP4 index to the front, so that playback can start during a download. It
    # requires a real file.
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "preview.mp4")
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
            video = container.add_stream("libx264", fps, _ENCODER_OPTIONS)
            video.cctx.width, video.cctx.height, video.cctx.thread_type = WIDTH, HEIGHT, "FRAME"
            audio_track = AudioTrackWriter(container, "aac", scene.audio) if scene.audio else None
            for frame_index, planes in enumerate(render_frames(scene)):
                raise_if_cancelled()
                frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
                frame.pts = frame_index
                container.mux(video.encode(frame))
                if audio_track and frame_index % math.ceil(fps) == 0:
                    audio_track.write_until(float(frame_index / fps))
            container.mux(video.encode(None))
            if audio_track:
                audio_track.finish(scene.motion.seconds)
        return path.read_bytes()


def render_frames(scene: Scene) -> Iterator[np.ndarray]:
    """Yield each frame as (HEIGHT * 3 / 2, WIDTH) uint8: the Y, U and V planes, concatenated."""
    motion, mesh, bounds = scene.motion, scene.mesh, scene.bounds
    view_matrix, light_map = _compute_view_matrix(bounds), compute_light_map()
    # Consecutive frames usually show the same caption.
    render_line = lru_cache(maxsize=1)(partial(_render_line, _load_font()))
    floor_y = bounds.center[1] - bounds.half_height
    background = _render_background(view_matrix, bounds, floor_y)
    title = render_line(((scene.title, 150),), centered=False)
    background[:_TEXT_HEIGHT] = np.maximum(background[:_TEXT_HEIGHT], title)
    samples = rasterizer.create_sample_buffer(WIDTH, HEIGHT)
    spans = np.tile([samples.shape[1], 0], (len(samples), 1))
    rest_joints = np.pad(
        compute_rest_positions(motion.skeleton), ((0, 0), (0, 1)), constant_values=1
    )
    shadow_radius = 0.34 * bounds.half_height
    vertex_arrays = mesh.vertices, mesh.normals, mesh.colors, mesh.joints, mesh.weights

    for batch_start in range(0, len(motion), _BATCH_SIZE):
        for frame_index, pose in enumerate(
            compute_skinning_matrices(motion[batch_start : batch_start + _BATCH_SIZE]),
            start=batch_start,
        ):
            planes = background.copy()
            luma, (chroma_u, chroma_v) = (
                planes[:HEIGHT],
                planes[HEIGHT:].reshape(2, HEIGHT // 2, -1),
            )
            for foot in bounds.foot_joints:
                x, _, z = pose[foot] @ rest_joints[foot]
                rasterizer.draw_shadow(
                    luma, _project_floor_circle(view_matrix, (x, floor_y, z), shadow_radius)
                )
            model_view = view_matrix[:, :3] @ pose
            model_view[..., 3] += view_matrix[:, 3]
            points = rasterizer.shade_vertices(
                *vertex_arrays, model_view, light_map, SCENE_STYLE.focal_length, samples.shape
            )
            rasterizer.rasterize_faces(points, mesh.faces, samples, spans)
            rasterizer.resolve_samples(samples, spans, luma, chroma_u, chroma_v)
            if words := _style_caption(scene.captions, frame_index / motion.fps):
                luma[-_TEXT_HEIGHT:] = np.maximum(luma[-_TEXT_HEIGHT:], render_line(words))
            yield planes


def _compute_view_matrix(bounds: SceneBounds) -> np.ndarray:
    """Return the (3, 4) world-to-camera transform, which puts the scene's center at Z = -1."""
    yaw = bounds.heading + SCENE_STYLE.yaw
    back = np.array([math.sin(yaw), math.tan(SCENE_STYLE.pitch), math.cos(yaw)])
    right, back, down = build_basis(back, np.array([math.cos(yaw), 0, -math.sin(yaw)]))
    half_extent = max(bounds.half_height * SCENE_STYLE.margin, bounds.half_width * HEIGHT / WIDTH)
    axes = np.stack([right, -down, back]) / (half_extent * SCENE_STYLE.focal_length)
    return np.column_stack([axes, -axes @ bounds.center + [0, 0.05 / SCENE_STYLE.focal_length, -1]])


def _project_floor_circle(
    view_matrix: np.ndarray, center: tuple[float, float, float], radius: float
) -> tuple[float, ...]:
    """Project a circle on the floor to an ellipse: (x, y, radius_x, radius_y) in pixels."""
    x, y, z = view_matrix @ (*center, 1)
    pixel_scale = SCENE_STYLE.focal_length * HEIGHT / 2 / max(-z, 0.05)
    radius_x = radius * pixel_scale * float(np.linalg.norm(view_matrix[0, :3]))
    foreshortening = max(math.sin(SCENE_STYLE.pitch + math.atan2(-y, -z)), 0.05)
    return (
        WIDTH / 2 + x * pixel_scale,
        HEIGHT / 2 - y * pixel_scale,
        radius_x,
        radius_x * foreshortening,
    )


def _render_background(view_matrix: np.ndarray, bounds: SceneBounds, floor_y: float) -> np.ndarray:
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]

    def compute_falloff(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
        falloff = 1 - ((columns - x) / radius_x) ** 2 - ((rows - y) / radius_y) ** 2
        return falloff.clip(0)[..., None] ** 2

    glow = compute_falloff(WIDTH / 2, HEIGHT / 2, HEIGHT, HEIGHT)
    rgb = SCENE_STYLE.background_color + glow * np.subtract(
        SCENE_STYLE.glow_color, SCENE_STYLE.background_color
    )
    if bounds.foot_joints:
        ellipse = _project_floor_circle(
            view_matrix, (bounds.center[0], floor_y, bounds.center[2]), 1.2 * bounds.half_height
        )
        rgb += (SCENE_STYLE.floor_color - rgb) * compute_falloff(*ellipse)
    yuv = (rgb @ rasterizer.RGB_TO_YUV[:, :3].T + rasterizer.RGB_TO_YUV[:, 3]).astype(np.uint8)
    return np.concatenate(
        [plane.reshape(-1, WIDTH) for plane in (yuv[..., 0], yuv[::2, ::2, 1], yuv[::2, ::2, 2])]
    )


def _load_font() -> ImageFont.FreeTypeFont:
    # Locate Matplotlib's bundled font without importing the package, which is slow.
    matplotlib_spec = importlib.util.find_spec("matplotlib")
    assert matplotlib_spec and matplotlib_spec.origin
    data_directory = Path(matplotlib_spec.origin).with_name("mpl-data")
    return ImageFont.truetype(data_directory / "fonts/ttf/DejaVuSans.ttf", 24)


def _style_caption(captions: list[Caption], time: float) -> tuple[tuple[str, int], ...]:
    """Return the (text, brightness) pairs to show at `time`. The current word is brighter."""
    index = bisect.bisect_right(captions, time, key=lambda caption: caption.start) - 1
    if index < 0 or time >= captions[index].end:
        return ()
    return tuple(
        (text, 235 if start <= time < end else 155) for text, start, end in captions[index].words
    )


def _render_line(
    font: ImageFont.FreeTypeFont, words: tuple[tuple[str, int], ...], centered: bool = True
) -> np.ndarray:
    """Render (text, brightness) pairs as a (_TEXT_HEIGHT, WIDTH) uint8 luma image."""
    image = Image.new("L", (WIDTH, _TEXT_HEIGHT))
    draw = ImageDraw.Draw(image)
    texts = [" ".join(text[:200].split()) + " " for text, _ in words]
    widths = [font.getlength(text) for text in texts]
    x = (WIDTH - sum(widths)) / 2 if centered else 24
    for text, width, (_, brightness) in zip(texts, widths, words, strict=True):
        draw.text((round(x), _TEXT_HEIGHT // 2), text, brightness, font, "lm")
        x += width
    return np.asarray(image)
