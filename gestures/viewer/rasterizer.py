"""A software rasterizer that draws the skinned mesh directly into a YUV 4:2:0 frame.

Numba compiles the kernels on first use and caches them on disk.
"""

import numba
import numpy as np

_jit = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")

# BT.709 in the limited range that video players assume. The last column is the offset.
RGB_TO_YUV = np.array(
    [
        [46.559, 156.629, 15.812, 16.5],
        [-25.664, -86.336, 112.0, 128.5],
        [112.0, -101.730, -10.270, 128.5],
    ],
    np.float32,
)
_SUPERSAMPLING = 2  # Samples per pixel along each axis.
_NEAR_PLANE = 0.55  # As a fraction of the distance to the scene's center. Nearer faces are culled.


def create_sample_buffer(width: int, height: int) -> np.ndarray:
    """Create the combined depth and color buffer for a frame of `width` by `height` pixels.

    Each int64 packs inverse depth, Y, U and V from the high bits down, so the depth test is `max`.
    """
    return np.zeros((_SUPERSAMPLING * height, _SUPERSAMPLING * width), np.int64)


@_jit
def shade_vertices(
    vertices: np.ndarray,
    normals: np.ndarray,
    colors: np.ndarray,
    joints: np.ndarray,
    weights: np.ndarray,
    transforms: np.ndarray,
    light_map: np.ndarray,
    focal_length: float,
    buffer_shape: tuple[int, int],
) -> np.ndarray:
    """Skin, project and light the vertices.

    `transforms` (joints, 3, 4) map to camera space, where the scene's center is at Z = -1. Returns
    (vertices, 6): X and Y in samples, 1 / depth, and the Y, U and V color channels.
    """
    points = np.empty((len(vertices), 6))
    position, normal, rgb = np.empty(3), np.empty(3), np.empty(3)
    for vertex in range(len(vertices)):
        for axis in range(3):
            position[axis] = normal[axis] = 0
            for influence in range(4):
                joint, weight = joints[vertex, influence], weights[vertex, influence]
                if weight == 0:
                    break
                position[axis] += weight * transforms[joint, axis, 3]
                for input_axis in range(3):
                    coefficient = weight * transforms[joint, axis, input_axis]
                    position[axis] += coefficient * vertices[vertex, input_axis]
                    normal[axis] += coefficient * normals[vertex, input_axis]
        inverse_depth = 1 / max(-position[2], _NEAR_PLANE / 2)
        points[vertex, 0] = (
            buffer_shape[1] / 2 + position[0] * inverse_depth * focal_length * buffer_shape[0] / 2
        )
        points[vertex, 1] = (
            buffer_shape[0] / 2 - position[1] * inverse_depth * focal_length * buffer_shape[0] / 2
        )
        points[vertex, 2] = inverse_depth

        map_radius = (len(light_map) - 1) / 2
        scale = (
            0.999 * map_radius / np.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2 + 1e-30)
        )
        x, y = map_radius + normal[0] * scale, map_radius + normal[1] * scale
        rgb[:] = 0
        for row in range(int(y), int(y) + 2):
            for column in range(int(x), int(x) + 2):
                bilinear_weight = (1 - abs(y - row)) * (1 - abs(x - column))
                for channel in range(3):
                    intensity = (
                        colors[vertex, channel] * light_map[row, column, channel]
                        + light_map[row, column, 3]
                    )
                    rgb[channel] += bilinear_weight * min(intensity, 1)
        for channel in range(3):
            points[vertex, 3 + channel] = RGB_TO_YUV[channel, 3]
            for rgb_channel in range(3):
                points[vertex, 3 + channel] += RGB_TO_YUV[channel, rgb_channel] * rgb[rgb_channel]
    return points


@_jit
def rasterize_faces(
    points: np.ndarray, faces: np.ndarray, samples: np.ndarray, spans: np.ndarray
) -> None:
    """Draw the front-facing triangles into `samples`.

    `spans` (rows, 2) is widened to the range of columns written in each row.
    """
    height, width = samples.shape
    for face in range(len(faces)):
        a, b, c = np.int64(faces[face, 0]), np.int64(faces[face, 1]), np.int64(faces[face, 2])
        ax, ay = points[a, 0], points[a, 1]
        bx, by, cx, cy = points[b, 0] - ax, points[b, 1] - ay, points[c, 0] - ax, points[c, 1] - ay
        area = bx * cy - cx * by
        if area > -1e-4 or max(points[a, 2], points[b, 2], points[c, 2]) > 1 / _NEAR_PLANE:
            continue

        start_row = max(int(np.ceil(ay + min(0.0, by, cy))), 0)
        stop_row = min(int(np.ceil(ay + max(0.0, by, cy))), height)
        for row in range(start_row, stop_row):
            y = row - ay
            left, right = 1e30, -1e30
            for x0, y0, x1, y1 in ((0.0, 0.0, bx, by), (0.0, 0.0, cx, cy), (bx, by, cx, cy)):
                if (y0 <= y) != (y1 <= y):
                    intersection = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
                    left, right = min(left, intersection), max(right, intersection)
            if left > right:
                continue
            start, stop = max(int(np.ceil(ax + left)), 0), min(int(np.ceil(ax + right)), width)
            if start >= stop:
                continue
            spans[row, 0], spans[row, 1] = min(spans[row, 0], start), max(spans[row, 1], stop)
            x = start - ax
            weight_b, weight_c = (x * cy - y * cx) / area, (y * bx - x * by) / area
            # Depth, Y, U and V are fixed-point fields of one integer, so one addition interpolates
            # all four.
            value, step = 0, 0
            for field in range(2, 6):
                scale, bits = (2.0**20, 0) if field == 2 else (64.0, 14)
                delta_b, delta_c = (
                    points[b, field] - points[a, field],
                    points[c, field] - points[a, field],
                )
                value = (value << bits) + int(
                    scale * (points[a, field] + weight_b * delta_b + weight_c * delta_c)
                )
                step = (step << bits) + int(scale * (delta_b * cy - delta_c * by) / area)
            scanline = samples[row, start:stop]
            for column in range(stop - start):
                scanline[column] = max(scanline[column], value + column * step)


@_jit
def resolve_samples(
    samples: np.ndarray,
    spans: np.ndarray,
    luma: np.ndarray,
    chroma_u: np.ndarray,
    chroma_v: np.ndarray,
) -> None:
    """Downsample `samples` onto the Y, U and V planes, then clear `samples` and `spans`."""
    block_size = 2 * _SUPERSAMPLING
    for row in range(len(chroma_u)):
        start, stop = samples.shape[1], 0
        for sample_row in range(block_size * row, block_size * (row + 1)):
            start, stop = min(start, spans[sample_row, 0]), max(stop, spans[sample_row, 1])
            spans[sample_row, 0], spans[sample_row, 1] = samples.shape[1], 0
        for column in range(start // block_size, (stop + block_size - 1) // block_size):
            packed_chroma = (
                np.int64(chroma_u[row, column]) << 20 | np.int64(chroma_v[row, column]) << 6
            )
            u_sum = v_sum = np.int64(0)
            for y in range(2 * row, 2 * row + 2):
                for x in range(2 * column, 2 * column + 2):
                    background = np.int64(luma[y, x]) << 34 | packed_chroma
                    luma_sum = np.int64(0)
                    for dy in range(_SUPERSAMPLING):
                        for dx in range(_SUPERSAMPLING):
                            index = (
                                np.uint64(_SUPERSAMPLING * y + dy),
                                np.uint64(_SUPERSAMPLING * x + dx),
                            )
                            sample = samples[index] if samples[index] else background
                            samples[index] = 0
                            luma_sum += sample >> 34 & 255
                            u_sum += sample >> 20 & 255
                            v_sum += sample >> 6 & 255
                    luma[y, x] = luma_sum // _SUPERSAMPLING**2
            chroma_u[row, column], chroma_v[row, column] = (
                u_sum // block_size**2,
                v_sum // block_size**2,
            )


@_jit
def draw_shadow(luma: np.ndarray, ellipse: tuple[float, ...]) -> None:
    """Darken `luma` inside `ellipse`: (x, y, radius_x, radius_y) in pixels, with a soft edge."""
    x, y, radius_x, radius_y = ellipse
    for row in range(max(int(y - radius_y), 0), min(int(y + radius_y) + 1, luma.shape[0])):
        for column in range(max(int(x - radius_x), 0), min(int(x + radius_x) + 1, luma.shape[1])):
            falloff = max(1 - ((column - x) / radius_x) ** 2 - ((row - y) / radius_y) ** 2, 0)
            luma[row, column] = 16.5 + (luma[row, column] - 16) * (1 - 0.5 * falloff**2)
