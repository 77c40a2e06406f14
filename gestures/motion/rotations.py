"""Rotations as unit quaternions in XYZW order, with any leading dimensions. Angles are radians."""

import torch
from torch import Tensor


def make_identity(*shape: int) -> Tensor:
    return torch.tensor([0.0, 0.0, 0.0, 1.0]).repeat(*shape, 1)


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """Return the Hamilton product, whose matrix is `first`'s matrix times `second`'s."""
    ax, ay, az, aw = first.unbind(-1)
    bx, by, bz, bw = second.unbind(-1)
    x = aw * bx + ax * bw + ay * bz - az * by
    y = aw * by - ax * bz + ay * bw + az * bx
    z = aw * bz + ax * by - ay * bx + az * bw
    return torch.stack([x, y, z, aw * bw - ax * bx - ay * by - az * bz], -1)


def invert(quaternions: Tensor) -> Tensor:
    return quaternions * quaternions.new_tensor([-1, -1, -1, 1])


def to_matrix(quaternions: Tensor) -> Tensor:
    """(..., 4) -> (..., 3, 3)."""
    x, y, z, w = quaternions.unbind(-1)
    half_entries = [
        *(0.5 - y * y - z * z, x * y - z * w, x * z + y * w),
        *(x * y + z * w, 0.5 - x * x - z * z, y * z - x * w),
        *(x * z - y * w, y * z + x * w, 0.5 - x * x - y * y),
    ]
    return 2 * torch.stack(half_entries, -1).unflatten(-1, (3, 3))


def rotate(quaternions: Tensor, vectors: Tensor) -> Tensor:
    """(..., 4), (..., 3) -> (..., 3)."""
    return (to_matrix(quaternions) * vectors[..., None, :]).sum(-1)


def from_expmap(vectors: Tensor) -> Tensor:
    """(..., 3) axis times angle -> (..., 4). The gradient is finite at zero."""
    angle = (vectors.square().sum(-1, keepdim=True) + 1e-16).sqrt()
    return torch.cat([vectors * (angle / 2).sin() / angle, (angle / 2).cos()], -1)


def to_expmap(quaternions: Tensor, near: Tensor | None = None) -> Tensor:
    """(..., 4) -> (..., 3) axis times angle.

    The map is discontinuous only at 180° from `near`, which defaults to the identity.
    """
    quaternions = align_hemisphere(quaternions, make_identity() if near is None else near)
    sine = quaternions[..., :3].norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return quaternions[..., :3] * 2 * torch.atan2(sine, quaternions[..., 3:]) / sine


def from_euler(angles: Tensor, order: str) -> Tensor:
    """(..., 3) -> (..., 4). As in BVH, order "ZXY" means the matrix Rz Rx Ry."""
    (c1, c2, c3), (s1, s2, s3) = (angles / 2).cos().unbind(-1), (angles / 2).sin().unbind(-1)
    handedness = get_handedness(order)
    components = {
        order[0]: s1 * c2 * c3 + handedness * c1 * s2 * s3,
        order[1]: c1 * s2 * c3 - handedness * s1 * c2 * s3,
        order[2]: c1 * c2 * s3 + handedness * s1 * s2 * c3,
    }
    scalar = c1 * c2 * c3 - handedness * s1 * s2 * s3
    return torch.stack([components["X"], components["Y"], components["Z"], scalar], -1)


def to_euler(quaternions: Tensor, order: str) -> Tensor:
    """(..., 4) -> (..., 3), the inverse of `from_euler`, with the middle angle within ±90°."""
    handedness = get_handedness(order)
    first, middle, last = (quaternions[..., "XYZ".index(axis)] for axis in order)
    scalar, last = quaternions[..., 3], handedness * last
    # These are the sum and difference of the outer half-angles. In gimbal lock one of them is
    # arbitrary, and any value gives the same rotation, so that case needs no branch.
    half_sum = torch.atan2(first + last, scalar + middle)
    half_difference = torch.atan2(first - last, scalar - middle)
    middle_half_angle = torch.atan2(
        torch.hypot(first + last, scalar + middle), torch.hypot(first - last, scalar - middle)
    )
    angles = [
        half_sum + half_difference,
        2 * middle_half_angle - torch.pi / 2,
        handedness * (half_sum - half_difference),
    ]
    return (torch.stack(angles, -1) + torch.pi) % (2 * torch.pi) - torch.pi


def get_handedness(order: str) -> int:
    return 1 if order in "XYZXY" else -1


def align_hemisphere(quaternions: Tensor, reference: Tensor) -> Tensor:
    """Return q or -q for each quaternion, whichever is closer to `reference`."""
    return torch.where(
        (quaternions * reference).sum(-1, keepdim=True) < 0, -quaternions, quaternions
    )


def unroll_quaternions(quaternions: Tensor) -> Tensor:
    """Flip signs in (frames, ..., 4) so that consecutive frames are in the same hemisphere."""
    flips = (quaternions[1:] * quaternions[:-1]).sum(-1, keepdim=True) < 0
    signs = 1 - 2 * (flips.cumsum(0) % 2)
    return torch.cat([quaternions[:1], quaternions[1:] * signs])


def slerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Interpolate from `start` to `end` along the shortest arc, by (..., 1) `weight`."""
    return multiply(start, from_expmap(weight * to_expmap(multiply(invert(start), end))))


def compute_scatter_matrices(quaternions: Tensor) -> Tensor:
    """(frames, joints, 4) -> (joints, 4, 4). Sum these over takes and pass them to `average`."""
    return torch.einsum("fja,fjb->jab", quaternions.double(), quaternions.double())


def average(scatter_matrices: Tensor) -> Tensor:
    """(joints, 4, 4) -> (joints, 4) mean rotation, independent of the quaternions' signs."""
    return align_hemisphere(
        torch.linalg.eigh(scatter_matrices).eigenvectors[..., -1].float(), make_identity()
    )


def compute_geodesic_angle(first: Tensor, second: Tensor) -> Tensor:
    """(..., 4), (..., 4) -> (...)."""
    return to_expmap(multiply(invert(first), second)).norm(dim=-1)
