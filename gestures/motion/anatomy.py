"""Detects the limbs of a humanoid skeleton from its geometry, for any joint naming scheme."""

import heapq
import itertools
import math
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from gestures.common.errors import InputError
from gestures.motion.skeleton import Skeleton

_LEFT_PATTERN = re.compile(r"(?i:left)|(?<![A-Za-z])[lL](?![a-z])")
_RIGHT_PATTERN = re.compile(r"(?i:right)|(?<![A-Za-z])[rR](?![a-z])")
_ARM_PATTERN = re.compile(r"elbow|fore.?arm|lower.?arm", re.IGNORECASE)
_LEG_PATTERN = re.compile(r"knee|thigh|calf|(up|upper|lower).?leg", re.IGNORECASE)
_TWIST_PATTERN = re.compile(r"twist|roll", re.IGNORECASE)  # Twist joints subdivide a bone.
_MAX_BRANCHES = 12  # Limits the children compared per joint; a skirt or hair can have hundreds.

type JointPairs = list[tuple[int, int]]  # Corresponding joints along two branches.


@dataclass(frozen=True)
class Limb:
    """Joint indices along an arm or a leg."""

    root: int  # The collar, or the hip.
    upper: int  # The shoulder, or the hip.
    middle: int  # The elbow, or the knee.
    end: int  # The wrist, or the ankle.
    length: float  # Sum of the bone lengths from `upper` to `end`.


@dataclass(frozen=True)
class Anatomy:
    arms: tuple[Limb, ...]  # Left, then right.
    legs: tuple[Limb, ...]  # Left, then right; empty for an upper-body rig.
    hips: int
    chest: int
    mirror_joints: list[int]  # Index of each joint's mirror joint; a central joint maps to itself.


def strip_namespace(skeleton: Skeleton, joint: int) -> str:
    """Return the joint name without its namespace prefix, which identifies only the character."""
    return skeleton.names[joint].rpartition(":")[2]


@lru_cache(maxsize=32)
def find_anatomy(skeleton: Skeleton) -> Anatomy:
    """Detect limbs as pairs of branches with matching bone lengths and two long bones.

    This distinguishes them from fingers, hair and props. Joint names that identify an arm or a leg
    take precedence.
    """
    pairs = _find_limb_pairs(skeleton)

    def matches_name(pattern: re.Pattern[str], pair: tuple[Limb, Limb]) -> bool:
        return any(
            pattern.search(strip_namespace(skeleton, j)) for j in (pair[0].upper, pair[0].middle)
        )

    def get_rank(pair: tuple[Limb, Limb]) -> tuple[bool, float]:
        # Rank by the shorter limb, because a short leg can also match the spine.
        return matches_name(_ARM_PATTERN, pair) or matches_name(_LEG_PATTERN, pair), min(
            limb.length for limb in pair
        )

    ranked = sorted(pairs, key=get_rank, reverse=True)
    selected = ranked[:1]
    used_joints = {
        joint for pair in selected for limb in pair for joint in skeleton.get_subtree(limb.root)
    }
    for pair in ranked[1:]:
        if pair[0].length > 0.4 * selected[0][0].length and all(
            used_joints.isdisjoint(skeleton.get_subtree(limb.root)) for limb in pair
        ):
            selected.append(pair)
            break
    # Legs branch off closer to the root than arms do.
    selected.sort(
        key=lambda pair: (
            matches_name(_ARM_PATTERN, pair) - matches_name(_LEG_PATTERN, pair),
            len(skeleton.get_ancestors(pair[0].root)),
        )
    )
    if not selected or matches_name(_LEG_PATTERN, selected[-1]):
        raise InputError("the skeleton is not humanoid: it has no symmetric pair of arms")
    arms, legs = selected[-1], selected[0] if len(selected) == 2 else ()

    mirror_joints = list(range(len(skeleton.joints)))
    for left, right in selected:
        _match_mirror_joints(skeleton, left.root, right.root, mirror_joints)
    chest = skeleton.parents[arms[0].root]
    torso = [chest, *skeleton.get_ancestors(chest)]
    hips = (
        next(joint for joint in skeleton.get_ancestors(legs[0].root) if joint in torso)
        if legs
        else 0
    )
    return Anatomy(arms, legs, hips, chest, mirror_joints)


def _find_limb_pairs(skeleton: Skeleton) -> list[tuple[Limb, Limb]]:
    lengths = [math.hypot(*joint.offset) for joint in skeleton.joints]
    tolerance = 0.2 * statistics.median(lengths)
    candidates = _select_candidate_children(skeleton, lengths)

    def match_branches(first: int, second: int) -> JointPairs:
        """Return the longest chain pair with matching bone lengths, ignoring one-sided joints."""
        if (
            abs(lengths[first] - lengths[second])
            > 0.25 * max(lengths[first], lengths[second]) + tolerance
        ):
            return []
        child_pairs = itertools.product(candidates[first], candidates[second])
        suffixes = (match_branches(*pair) for pair in child_pairs)
        return [
            (first, second),
            *max(suffixes, key=lambda suffix: sum(lengths[a] for a, _ in suffix), default=[]),
        ]

    pairs = []
    for children in candidates:
        branches = [child for child in children if skeleton.children[child]]
        for first, second in itertools.combinations(branches, 2):
            chains = match_branches(*_order_left_right(skeleton, first, second))
            left, right = (
                _trace_limb(skeleton, [pair[side] for pair in chains], lengths) for side in (0, 1)
            )
            if left and right:
                pairs.append((left, right))
    return pairs


def _select_candidate_children(skeleton: Skeleton, lengths: list[float]) -> list[list[int]]:
    """Return up to `_MAX_BRANCHES` children per joint.

    Branches that contain a limb name are preferred, then the longest.
    """
    names = (strip_namespace(skeleton, joint) for joint in range(len(lengths)))
    has_limb_name, branch_lengths = (
        [bool(_ARM_PATTERN.search(name) or _LEG_PATTERN.search(name)) for name in names],
        list(lengths),
    )
    for joint in range(len(lengths) - 1, 0, -1):
        parent = skeleton.parents[joint]
        has_limb_name[parent] |= has_limb_name[joint]
        branch_lengths[parent] = max(
            branch_lengths[parent], lengths[parent] + branch_lengths[joint]
        )
    return [
        sorted(
            heapq.nlargest(
                _MAX_BRANCHES, children, key=lambda j: (has_limb_name[j], branch_lengths[j])
            )
        )
        for children in skeleton.children
    ]


def _trace_limb(skeleton: Skeleton, chain: list[int], lengths: list[float]) -> Limb | None:
    """Build a `Limb` from `chain`. Its middle joint connects the two longest bones."""
    distances = dict(
        zip(chain, itertools.accumulate(lengths[joint] for joint in chain), strict=True)
    )
    main_joints = [
        joint for joint in chain if not _TWIST_PATTERN.search(strip_namespace(skeleton, joint))
    ]
    if len(main_joints) < 3:
        return None
    length_products = {
        (a, b, c): (distances[b] - distances[a]) * (distances[c] - distances[b])
        for a, b, c in zip(main_joints, main_joints[1:], main_joints[2:], strict=False)
    }
    named_triples = [
        joints
        for joints in length_products
        if _ARM_PATTERN.search(strip_namespace(skeleton, joints[1]))
    ]
    # A clavicle can be as long as a forearm, so near ties resolve to the distal pair.
    longest_triples = [
        joints
        for joints, product in length_products.items()
        if product >= 0.8 * max(length_products.values())
    ]
    upper, middle, end = named_triples[0] if named_triples else longest_triples[-1]
    length = distances[end] - distances[upper]
    return Limb(chain[0], upper, middle, end, length) if length else None


def _order_left_right(skeleton: Skeleton, first: int, second: int) -> tuple[int, int]:
    def score_left_side(joint: int) -> tuple[int, float]:
        name = strip_namespace(skeleton, joint)
        # If the names give no side, assume that the body faces +Z with its left at +X.
        x_offset = sum(
            skeleton.joints[descendant].offset[0] for descendant in skeleton.get_subtree(joint)
        )
        return bool(_LEFT_PATTERN.search(name)) - bool(_RIGHT_PATTERN.search(name)), x_offset

    return (first, second) if score_left_side(first) >= score_left_side(second) else (second, first)


def _match_mirror_joints(
    skeleton: Skeleton, left: int, right: int, mirror_joints: list[int]
) -> None:
    """Fill `mirror_joints` for two subtrees.

    Children are matched by offset, because the two sides may order their fingers differently.
    """
    mirror_joints[left], mirror_joints[right] = right, left
    left_children, right_children = skeleton.children[left], skeleton.children[right]
    abs_offsets = {
        j: [abs(value) for value in skeleton.joints[j].offset]
        for j in left_children + right_children
    }
    pairs: Iterable[tuple[int, int]] = itertools.product(left_children, right_children)
    if min(len(left_children), len(right_children)) > _MAX_BRANCHES:
        from scipy.spatial import KDTree  # Slow to import, and rarely needed.

        tree = KDTree([abs_offsets[j] for j in right_children])
        _, nearest = tree.query([abs_offsets[j] for j in left_children], _MAX_BRANCHES)
        pairs = sorted(
            (j, right_children[index])
            for j, row in zip(left_children, nearest, strict=True)
            for index in row
        )
    for first, second in sorted(
        pairs, key=lambda pair: math.dist(abs_offsets[pair[0]], abs_offsets[pair[1]])
    ):
        if mirror_joints[first] == first and mirror_joints[second] == second:
            _match_mirror_joints(skeleton, first, second, mirror_joints)
    # Coincident joints can exhaust their nearest neighbors. Match those in file order.
    unmatched = (
        [j for j in side if mirror_joints[j] == j] for side in (left_children, right_children)
    )
    for first, second in zip(*unmatched, strict=False):
        _match_mirror_joints(skeleton, first, second, mirror_joints)
