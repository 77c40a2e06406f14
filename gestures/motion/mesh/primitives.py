"""Primitives for closed, smooth triangle meshes. Lengths are in metres."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class TriangleMesh:
    vertices: np.ndarray  # (vertices, 3)
    faces: np.ndarray  # (faces, 3), counterclockwise winding

    def compute_normals(self) -> np.ndarray:
        a, b, c = self.vertices[self.faces.T]
        normal_sums = np.zeros_like(self.vertices)
        np.add.at(normal_sums, self.faces, np.cross(b - a, c - a)[:, None])
        return normalize_vectors(normal_sums)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def build_basis(direction: np.ndarray, x_hint: np.ndarray | None = None) -> np.ndarray:
    """Return (3, 3) right-handed orthonormal rows: Y along `direction`, X closest to `x_hint`."""
    y = normalize_vectors(direction) if direction.any() else np.array([0.0, 1.0, 0.0])
    if x_hint is None or np.linalg.norm(np.cross(normalize_vectors(x_hint), y)) < 1e-3:
        x_hint = np.eye(3)[np.abs(y).argmin()]
    z = normalize_vectors(np.cross(x_hint, y))
    return np.stack([np.cross(y, z), y, z])


def smooth_profile(rows: ArrayLike, iterations: int = 1) -> np.ndarray:
    """Smooth the polyline `rows` by Chaikin corner cutting, preserving its endpoints."""
    table = np.asarray(rows, float)
    for _ in range(iterations):
        cut_points = np.stack([3 * table[:-1] + table[1:], table[:-1] + 3 * table[1:]], 1) / 4
        table = np.concatenate([table[:1], np.concatenate(cut_points)[1:-1], table[-1:]])
    return table


def make_loft(
    origin: np.ndarray,
    axes: np.ndarray,
    rings: ArrayLike,
    segment_count: int = 16,
    squareness: float = 0,
) -> TriangleMesh:
    """Loft a surface over elliptical rings along Y. The first and last ring collapse to points.

    A ring is (height, half-width along X, half-depth along Z, shift along Z), in units of `axes`.
    """
    y, width, depth, shift = np.asarray(rings, float).T[..., None]
    angle = np.arange(segment_count) * 2 * np.pi / segment_count
    radial_scale = 1 + squareness * np.sin(2 * angle) ** 2
    x, z = width * np.sin(angle) * radial_scale, depth * np.cos(angle) * radial_scale + shift
    ring_points = np.stack(np.broadcast_arrays(x, y, z), -1)[1:-1].reshape(-1, 3)
    points = np.concatenate([ring_points, [[0, y[end, 0], shift[end, 0]] for end in (0, -1)]])

    grid = np.concatenate(
        [
            [np.full(segment_count, len(ring_points))],
            np.arange(len(ring_points)).reshape(-1, segment_count),
            [np.full(segment_count, len(points) - 1)],
        ]
    )
    next_column = np.roll(grid, -1, 1)
    lower_faces = np.stack([grid[:-1], next_column[:-1], next_column[1:]], -1)[1:]
    upper_faces = np.stack([grid[:-1], next_column[1:], grid[1:]], -1)[:-1]
    return TriangleMesh(
        origin + points @ axes, np.concatenate([lower_faces, upper_faces]).reshape(-1, 3)
    )


def make_ellipsoid(
    center: np.ndarray, axes: np.ndarray, radii: ArrayLike, segment_count: int = 10
) -> TriangleMesh:
    angle = np.linspace(0, np.pi, segment_count * 2 // 3 + 1)
    rings = np.stack([-np.cos(angle), np.sin(angle), np.sin(angle), 0 * angle], 1)
    return make_loft(center, axes * np.asarray(radii)[:, None], rings, segment_count)


def make_capsule(
    start: np.ndarray, end: np.ndarray, radii: Sequence[float], segment_count: int = 16
) -> TriangleMesh:
    """Return a capsule with evenly spaced `radii`. Its spherical caps hide gaps at bent joints."""
    length = float(np.linalg.norm(end - start))
    shaft = smooth_profile(np.stack([np.linspace(0, length, len(radii)), radii], 1))
    angle = np.linspace(0, np.pi / 2, segment_count // 4 + 1)[:-1]
    cap = np.stack([np.cos(angle), np.sin(angle)], 1)
    profile = np.concatenate([cap * [-1, 1] * radii[0], shaft, cap[::-1] * radii[-1] + [length, 0]])
    return make_loft(
        start, build_basis(end - start), profile[:, [0, 1, 1, 1]] * [1, 1, 1, 0], segment_count
    )
