"""Meshes of the body parts. Sizes are for a 1.75 m adult, multiplied by `PosedBody.scale`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gestures.motion.anatomy import Anatomy, Limb
from gestures.motion.mesh.primitives import (
    TriangleMesh,
    build_basis,
    make_capsule,
    make_ellipsoid,
    make_loft,
    normalize_vectors,
    smooth_profile,
)
from gestures.motion.retargeting.bone_search import find_bones
from gestures.motion.skeleton import Skeleton

# The skin is lighter than the shirt, so that hand gestures stand out against the torso.
SKIN_COLOR, SHIRT_COLOR, TROUSERS_COLOR = (0.96, 0.82, 0.7), (0.16, 0.52, 0.66), (0.4, 0.44, 0.52)
HAIR_COLOR, EYE_COLOR, LIP_COLOR, SHOE_COLOR = (
    (0.42, 0.29, 0.22),
    (0.16, 0.14, 0.16),
    (0.78, 0.56, 0.5),
    (0.9, 0.91, 0.93),
)


@dataclass(frozen=True, eq=False)
class MeshPart:
    mesh: TriangleMesh
    color: tuple[float, float, float]
    joints: Sequence[int]
    weights: np.ndarray | None = None  # (vertices, joints); None binds rigidly to one joint.


@dataclass(frozen=True, eq=False)
class PosedBody:
    """A humanoid in one pose, with the measurements that its mesh is fitted to."""

    skeleton: Skeleton
    anatomy: Anatomy
    positions: np.ndarray  # (joints, 3) metres

    @cached_property
    def shoulder_center(self) -> np.ndarray:
        return self.positions[[arm.upper for arm in self.anatomy.arms]].mean(0)

    @cached_property
    def hip_center(self) -> np.ndarray:
        hip_joints = [leg.upper for leg in self.anatomy.legs] or [self.anatomy.hips]
        return self.positions[hip_joints].mean(0)

    @cached_property
    def scale(self) -> float:
        arms, legs = self.anatomy.arms, self.anatomy.legs
        if not legs:
            return arms[0].length / 0.53
        torso_length = np.linalg.norm(self.shoulder_center - self.hip_center)
        return float(np.median([arms[0].length / 0.53, legs[0].length / 0.83, torso_length / 0.53]))

    @cached_property
    def axes(self) -> np.ndarray:
        """(3, 3) basis whose rows are the body's left, up and forward directions."""
        up = normalize_vectors(self.shoulder_center - self.hip_center)
        # The spine is curved, so snap an up vector that is close to a coordinate axis.
        if np.abs(up).max() > 0.95:
            up = np.round(up)
        return build_basis(up, self.compute_lateral_vector(self.anatomy.arms))

    @property
    def is_upright(self) -> bool:
        """Whether the pose is upright and untwisted; false for quadrupeds and some rest poses."""
        left, up, _ = self.axes
        legs = self.anatomy.legs
        return bool(
            normalize_vectors(self.compute_lateral_vector(self.anatomy.arms)) @ left > 0.8
            and all(
                normalize_vectors(self.positions[leg.upper] - self.positions[leg.end]) @ up > 0.7
                for leg in legs
            )
            and (not legs or normalize_vectors(self.compute_lateral_vector(legs)) @ left > 0.7)
        )

    def compute_lateral_vector(self, limbs: tuple[Limb, ...]) -> np.ndarray:
        """Return the vector from the right limb's upper joint to the left limb's."""
        return self.positions[limbs[0].upper] - self.positions[limbs[1].upper]

    def to_body_space(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Convert world `points` to (left, up, forward) from `origin`, divided by `scale`."""
        return (points - origin) @ self.axes.T / self.scale

    def make_limb_mesh(
        self, start: np.ndarray, end: np.ndarray, radii: Sequence[float], segment_count: int = 16
    ) -> TriangleMesh:
        return make_capsule(start, end, [radius * self.scale for radius in radii], segment_count)


def _smoothstep(values: np.ndarray, low: float, high: float) -> np.ndarray:
    fraction = ((values - low) / (high - low)).clip(0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def _compute_chain_weights(
    heights: np.ndarray, joint_heights: np.ndarray, blend_width: float
) -> np.ndarray:
    """Return (vertices, joints) skin weights that blend between joints at `joint_heights`."""
    transitions = [
        _smoothstep(heights, height - blend_width, height + blend_width)
        for height in joint_heights[1:]
    ]
    cumulative_weights = np.minimum.accumulate(
        [np.ones_like(heights), *transitions, np.zeros_like(heights)]
    )
    return -np.diff(cumulative_weights, axis=0).T


def build_torso(body: PosedBody) -> Iterator[MeshPart]:
    anatomy = body.anatomy
    lateral_offset, height, forward_offset = body.to_body_space(
        body.shoulder_center, body.hip_center
    )
    if not anatomy.legs:
        height = np.clip(height, 0.45, 0.6)  # The root of a legless rig can be at any height.
    hip_center = (
        body.shoulder_center
        - np.array([lateral_offset, height, forward_offset]) @ body.axes * body.scale
    )
    shoulder_radius = np.linalg.norm(body.compute_lateral_vector(anatomy.arms)) / 2 / body.scale
    hip_radius, chest_radius = (
        _compute_hip_offset(body) + 0.082,
        float(np.clip(0.88 * shoulder_radius, 0.135, 0.21)),
    )
    axes = body.axes * body.scale
    axes[1] += (axes[0] * lateral_offset + axes[2] * forward_offset) / height
    chest_chain = [anatomy.chest, *body.skeleton.get_ancestors(anatomy.chest)]
    spine = chest_chain[: chest_chain.index(anatomy.hips) + 1][::-1]

    def skin_mesh(mesh: TriangleMesh, color: tuple[float, float, float]) -> MeshPart:
        x, y, _ = body.to_body_space(mesh.vertices, hip_center).T
        weights = _compute_chain_weights(
            y, body.to_body_space(body.positions[spine], hip_center)[:, 1], 0.08
        )
        upper_weight = _smoothstep(y, height - 0.2, height - 0.03)
        collar_weights = np.stack(
            [upper_weight * _smoothstep(side * x, 0.04, 0.9 * shoulder_radius) for side in (1, -1)],
            1,
        )
        weights = np.hstack([weights * (1 - collar_weights.sum(1, keepdims=True)), collar_weights])
        # Without a collar joint, bind to the chest so that the arm does not deform the shirt.
        collar_joints = [
            anatomy.chest if arm.root == arm.upper else arm.root for arm in anatomy.arms
        ]
        return MeshPart(mesh, color, [*spine, *collar_joints], weights)

    hem_rings = [
        (0.015, 0, 0, 0),
        (0.015, hip_radius, 0.104, 0),
        (0.017, hip_radius + 0.008, 0.112, 0),
    ]
    shirt_rings = [
        (0.027, hip_radius + 0.008, 0.112, 0),
        (0.2 * height, hip_radius - 0.004, 0.105, 0.004),
        (0.42 * height, (hip_radius + chest_radius) / 2 - 0.022, 0.097, 0.01),
        (0.62 * height, chest_radius - 0.012, 0.113, 0.016),
        (0.8 * height, chest_radius, 0.122, 0.018),
        (height - 0.03, shoulder_radius + 0.012, 0.1, 0.008),
        (height + 0.025, shoulder_radius + 0.036, 0.076, 0),
        (height + 0.052, shoulder_radius + 0.004, 0.066, 0),
        (height + 0.066, 0.55 * shoulder_radius, 0.062, -0.002),
        (height + 0.083, 0.058, 0.056, -0.002),
        (height + 0.085, 0, 0, 0),
    ]
    yield skin_mesh(
        make_loft(hip_center, axes, [*hem_rings, *smooth_profile(shirt_rings, 2)], 28, 0.06),
        SHIRT_COLOR,
    )
    pelvis_rings = [
        (-0.1, 0, 0, -0.01),
        (-0.098, 0.1, 0.03, -0.01),
        (-0.05, hip_radius - 0.008, 0.074, -0.016),
        (0.02, hip_radius - 0.002, 0.092, -0.012),
        (0.1, hip_radius - 0.03, 0.085, 0),
        (0.1, 0, 0, 0),
    ]
    yield skin_mesh(
        make_loft(hip_center, axes, smooth_profile(pelvis_rings), 20, 0.04), TROUSERS_COLOR
    )


def _compute_hip_offset(body: PosedBody) -> float:
    """Return the thigh's lateral offset.

    It is clamped: hip joints vary from 6 to 15 cm between rigs, but thighs vary much less.
    """
    legs = body.anatomy.legs
    hip_distance = np.linalg.norm(body.compute_lateral_vector(legs)) / body.scale if legs else 0
    return float(np.clip(hip_distance / 2, 0.072, 0.088))


def _find_neck_chain(body: PosedBody) -> list[int]:
    """Return the joints from the chest to the head."""
    chest = body.anatomy.chest
    head_joint = find_bones(body.skeleton, by_shape=True).get("head", chest)
    chain = [head_joint, *body.skeleton.get_ancestors(head_joint)][::-1]
    return chain[chain.index(chest) :] if chest in chain else [head_joint]


def build_head(body: PosedBody) -> Iterator[MeshPart]:
    chain, axes = _find_neck_chain(body), body.axes * body.scale
    head_position = body.to_body_space(body.positions[chain[-1]], body.shoulder_center)
    center = np.array(
        [
            head_position[0],
            max(head_position[1] + 0.03, 0.228),
            np.clip(head_position[2], 0, 0.03) + 0.012,
        ]
    )
    origin = body.shoulder_center + center @ axes

    neck = body.make_limb_mesh(
        body.shoulder_center + 0.03 * axes[1],
        origin - 0.03 * axes[1] - 0.018 * axes[2],
        [0.056, 0.049, 0.045, 0.045, 0.047],
    )
    # Distribute the joints evenly over the neck mesh, regardless of their positions in the rig.
    heights = np.linspace(0.08, center[1] - 0.07, len(chain))
    weights = _compute_chain_weights(
        body.to_body_space(neck.vertices, body.shoulder_center)[:, 1], heights, 0.035
    )
    yield MeshPart(neck, SKIN_COLOR, chain, weights)

    skull_rings = [
        (-0.116, 0, 0, 0.045),
        (-0.114, 0.028, 0.03, 0.045),
        (-0.085, 0.058, 0.064, 0.024),
        (-0.03, 0.074, 0.09, 0.004),
        (0.035, 0.079, 0.097, -0.003),
        (0.09, 0.064, 0.08, -0.006),
        (0.113, 0.026, 0.034, -0.008),
        (0.114, 0, 0, -0.008),
    ]
    # Tilt the hair backward so that it clears the forehead and covers the back of the neck.
    hair_axes = build_basis(axes[1] - 0.62 * axes[2], axes[0]) * body.scale
    hair_rings = [
        (-0.012, 0, 0, 0),
        (-0.012, 0.076, 0.094, 0),
        (0.0, 0.083, 0.104, 0.001),
        (0.045, 0.087, 0.108, 0.008),
        (0.088, 0.068, 0.084, 0.014),
        (0.104, 0.03, 0.038, 0.012),
        (0.105, 0, 0, 0.012),
    ]
    meshes = [
        (make_loft(origin, axes, smooth_profile(skull_rings, 2), 24), SKIN_COLOR),
        (
            make_loft(origin + 0.016 * axes[1], hair_axes, smooth_profile(hair_rings, 2), 24),
            HAIR_COLOR,
        ),
    ]
    mouth_points = [
        (0.021 * x, -0.063 + 0.006 * x * x, 0.09 - 0.004 * x * x) for x in (-1, -0.4, 0.4, 1)
    ]
    meshes += [
        (body.make_limb_mesh(start, end, [0.0026] * 2, segment_count=8), LIP_COLOR)
        for start, end in itertools.pairwise(origin + np.array(mouth_points) @ axes)
    ]
    facial_features = [((0.0, -0.022, 0.09), (0.011, 0.019, 0.015), SKIN_COLOR)]
    for side in (1, -1):
        facial_features += [
            ((side * 0.03, 0.002, 0.084), (0.0075, 0.0095, 0.006), EYE_COLOR),
            ((side * 0.031, 0.026, 0.084), (0.016, 0.0032, 0.007), HAIR_COLOR),
            ((side * 0.075, -0.012, 0.0), (0.008, 0.024, 0.015), SKIN_COLOR),
        ]
    meshes += [
        (make_ellipsoid(origin + offset @ axes, axes, radii), color)
        for offset, radii, color in facial_features
    ]
    yield from (MeshPart(mesh, color, chain[-1:]) for mesh, color in meshes)


def build_arm(body: PosedBody, limb: Limb) -> Iterator[MeshPart]:
    shoulder, elbow, wrist = body.positions[[limb.upper, limb.middle, limb.end]]
    cuff = elbow + 0.42 * (wrist - elbow)
    yield MeshPart(
        body.make_limb_mesh(shoulder, elbow, [0.051, 0.053, 0.047, 0.042, 0.042]),
        SHIRT_COLOR,
        [limb.upper],
    )
    yield MeshPart(
        body.make_limb_mesh(elbow, cuff, [0.042, 0.042, 0.039]), SHIRT_COLOR, [limb.middle]
    )
    yield MeshPart(
        body.make_limb_mesh(cuff, wrist, [0.036, 0.032, 0.025, 0.022]), SKIN_COLOR, [limb.middle]
    )


def build_leg(body: PosedBody, limb: Limb, side: int) -> Iterator[MeshPart]:
    """Yield the leg and shoe meshes. `side` is 1 for the left leg and -1 for the right."""
    left, up, forward = body.axes
    hip = body.hip_center + side * _compute_hip_offset(body) * body.scale * left
    knee, ankle = body.positions[[limb.middle, limb.end]]
    yield MeshPart(
        body.make_limb_mesh(hip, knee, [0.076, 0.086, 0.072, 0.057, 0.056]),
        TROUSERS_COLOR,
        [limb.upper],
    )
    yield MeshPart(
        body.make_limb_mesh(knee, ankle, [0.056, 0.056, 0.057, 0.045, 0.038]),
        TROUSERS_COLOR,
        [limb.middle],
    )

    foot_positions = body.to_body_space(body.positions[body.skeleton.get_subtree(limb.end)], ankle)
    sole_depth = float(np.clip(0.02 - foot_positions[:, 1].min(), 0.06, 0.1))
    x, _, z = foot_positions[foot_positions[:, 2].argmax()]
    foot_direction = normalize_vectors(x * left + z * forward) + forward if z > 0.05 else forward
    # Along the foot: distance from the ankle, half-width and height.
    shoe_profile = [
        (-0.068, 0, 0.05),
        (-0.066, 0.028, 0.07),
        (-0.03, 0.042, sole_depth + 0.02),
        (0.03, 0.044, sole_depth + 0.018),
        (0.1, 0.052, 0.062),
        (0.17, 0.044, 0.046),
        (0.196, 0.02, 0.036),
        (0.197, 0, 0.03),
    ]
    rings = [
        (distance, width, height / 2, sole_depth - height / 2)
        for distance, width, height in shoe_profile
    ]
    # The Z axis points down.
    axes = build_basis(foot_direction, np.cross(up, foot_direction)) * body.scale
    yield MeshPart(make_loft(ankle, axes, smooth_profile(rings), 16, 0.12), SHOE_COLOR, [limb.end])
