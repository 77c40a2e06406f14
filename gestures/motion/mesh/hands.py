"""Hand meshes, skinned to the rig's finger joints if it has any."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gestures.motion.anatomy import Limb, strip_namespace
from gestures.motion.mesh.body_parts import SKIN_COLOR, MeshPart, PosedBody
from gestures.motion.mesh.primitives import (
    build_basis,
    make_loft,
    normalize_vectors,
    smooth_profile,
)

_FINGER_RADII, _THUMB_RADII = (0.0104, 0.0094, 0.0085, 0.0074), (0.017, 0.0125, 0.0105, 0.0088)


@dataclass(frozen=True, eq=False)
class _Digit:
    points: np.ndarray  # (bones + 1, 3), from the knuckle to the tip
    joints: list[int]  # The joint of the metacarpal, then the joint of each bone in `points`.


def build_hand(body: PosedBody, limb: Limb, side: int) -> Iterator[MeshPart]:
    """Yield the palm and finger meshes. `side` is 1 for the left hand and -1 for the right."""
    wrist = body.positions[limb.end]
    thumb, *fingers = _find_rigged_digits(body, limb) or _make_static_digits(body, limb, side)
    knuckles = np.array([finger.points[0] for finger in fingers])
    knuckle_center = knuckles.mean(0)
    knuckle_span = max(
        (a - b for a, b in itertools.combinations(knuckles, 2)), key=lambda vector: vector @ vector
    )
    axes = build_basis(knuckle_center - wrist, knuckle_span)
    length = np.linalg.norm(knuckle_center - wrist) / body.scale
    width = abs(knuckle_span @ axes[0]) / 2 / body.scale + 0.008
    palm_rings = [
        (-0.016, 0, 0, 0),
        (-0.012, 0.022, 0.018, 0),
        (0.2 * length, 0.028, 0.02, 0),
        (0.5 * length, width + 0.002, 0.018, 0),
        (0.9 * length, width + 0.002, 0.014, 0),
        (length + 0.006, 0.7 * width, 0.009, 0),
        (length + 0.008, 0, 0, 0),
    ]
    yield MeshPart(
        make_loft(wrist, axes * body.scale, smooth_profile(palm_rings), 14, 0.08),
        SKIN_COLOR,
        [limb.end],
    )
    for digit in (thumb, *fingers):
        radii = _THUMB_RADII if digit is thumb else _FINGER_RADII
        points = [wrist + 0.35 * (digit.points[0] - wrist), *digit.points]
        bone_radii = [0.015, *np.interp(np.linspace(0, 3, len(digit.points)), range(4), radii)]
        for bone, joint in enumerate(digit.joints):
            mesh = body.make_limb_mesh(
                points[bone], points[bone + 1], bone_radii[bone : bone + 2], segment_count=8
            )
            yield MeshPart(mesh, SKIN_COLOR, [joint])


def _find_rigged_digits(body: PosedBody, limb: Limb) -> list[_Digit]:
    """Return the thumb and then the fingers, or [] if the rig has fewer than three digits."""
    skeleton, wrist = body.skeleton, body.positions[limb.end]
    digits = []
    for leaf in skeleton.get_subtree(limb.end)[1:]:
        chain = [leaf, *skeleton.get_ancestors(leaf)]
        chain = chain[: chain.index(limb.end)][::-1]
        # A joint without a mirror joint on the other hand is a prop.
        if skeleton.children[leaf] or len(chain) < 2 or body.anatomy.mirror_joints[leaf] == leaf:
            continue
        # Skip joints located at the wrist, which only spread the palm.
        is_outside_wrist = (
            np.linalg.norm(body.positions[chain] - wrist, axis=1) > 0.022 * body.scale
        )
        if len(chain := chain[int(is_outside_wrist.argmax()) :]) < 2:
            continue
        first_bone_length = np.linalg.norm(body.positions[chain[1]] - body.positions[chain[0]])
        # The first bone is a metacarpal.
        if len(chain) > 3 and first_bone_length > 0.06 * body.scale:
            chain = chain[1:]
        points = body.positions[chain]
        if len(chain) < 4:
            # Exporters write arbitrary tip offsets, so extrapolate the last bone instead.
            points = np.vstack([points, points[-1] + 0.75 * (points[-1] - points[-2])])
        digits.append(_Digit(points, [skeleton.parents[chain[0]], *chain[: len(points) - 1]]))

    def get_sort_key(digit: _Digit) -> tuple[bool, float]:
        is_thumb = "thumb" in strip_namespace(skeleton, digit.joints[-1]).lower()
        return not is_thumb, float(np.linalg.norm(digit.points[0] - wrist))

    return sorted(digits, key=get_sort_key) if len(digits) >= 3 else []


def _make_static_digits(body: PosedBody, limb: Limb, side: int) -> list[_Digit]:
    """Return the digits of a relaxed hand, bound to the wrist, with the thumb pointing forward."""
    wrist = body.positions[limb.end]
    forward = normalize_vectors(body.axes[2] + 0.01 * body.axes[1])
    axes = (
        build_basis(wrist - body.positions[limb.middle], forward) * body.scale * [[1], [1], [-side]]
    )
    # Coordinates: toward the thumb, along the hand, and along the palm normal.
    thumb = [(0.02, 0.03, 0.008), (0.042, 0.058, 0.018), (0.05, 0.085, 0.026), (0.052, 0.105, 0.03)]
    curl = np.array([(0, 0, 0), (0.1, 0.04, 0.008), (0.15, 0.062, 0.02), (0.18, 0.077, 0.033)])
    fingers = [
        curl * [lateral_offset, scale, scale] + [lateral_offset, 0.09 * scale**0.5, 0]
        for lateral_offset, scale in ((0.029, 0.95), (0.009, 1.03), (-0.011, 0.96), (-0.03, 0.78))
    ]
    return [_Digit(wrist + np.array(points) @ axes, [limb.end] * 4) for points in (thumb, *fingers)]
