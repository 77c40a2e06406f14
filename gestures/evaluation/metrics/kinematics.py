"""Kinematic metrics of joint positions, which are (frames, joints, 3) tensors in meters."""

import math

import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

# Meters per second. The first and last bins also count all speeds outside this range.
SPEED_BIN_EDGES = torch.logspace(math.log10(0.005), math.log10(5), 25)


def compute_derivative_norm(positions: Tensor, fps: float, order: int) -> Tensor:
    """(frames - order, joints): the norm of the velocity (1), acceleration (2) or jerk (3)."""
    return positions.double().diff(n=order, dim=0).norm(dim=-1) * fps**order


def compute_joint_speed(positions: Tensor, fps: float) -> Tensor:
    """(frames - 1, joints) in m/s."""
    return compute_derivative_norm(positions, fps, 1)


def compute_mean_jerk(positions: Tensor, fps: float) -> float:
    """Return the mean jerk in m/s³. It grows with `fps`, so compare motions at one frame rate."""
    return float(compute_derivative_norm(positions, fps, 3).mean())


def upsample_positions(positions: Tensor, factor: float, output_length: int) -> Tensor:
    """Interpolate `output_length` frames at `factor` times the frame rate, with a cubic spline.

    Linear interpolation has a velocity discontinuity at each input frame, which triples the jerk.
    """
    spline = CubicSpline(range(len(positions)), positions.numpy())
    return torch.from_numpy(spline(torch.arange(output_length).numpy() / factor))


def compute_joint_distance(first: Tensor, second: Tensor) -> Tensor:
    """(frames,): the mean distance in meters between the corresponding joints of two motions."""
    return (first - second).double().norm(dim=-1).mean(1)


def compute_seam_terms(positions: Tensor, chunk_frames: int, order: int) -> Tensor:
    """(frames - order, 4) terms whose sum is the argument of `compute_seam_ratio`.

    A seam is a boundary between two generated chunks. `positions` must start at a chunk boundary
    and have the generator's native frame rate.
    """
    norms = compute_derivative_norm(positions, 1, order).mean(1)
    is_seam = (torch.arange(len(norms)) % chunk_frames + order >= chunk_frames).double()
    return torch.stack([norms * is_seam, is_seam, norms * (1 - is_seam), 1 - is_seam], 1)


def compute_seam_ratio(totals: Tensor) -> float:
    """Divide the mean at seams by the mean inside chunks. NaN without seams or without movement."""
    seam_sum, seam_count, interior_sum, interior_count = totals
    return float((seam_sum / seam_count) / (interior_sum / interior_count))


def compute_speed_histogram(positions: Tensor, fps: float) -> Tensor:
    """(frames - 1, bins): the number of joints in each bin of `SPEED_BIN_EDGES`."""
    bins = torch.bucketize(compute_joint_speed(positions, fps), SPEED_BIN_EDGES[1:-1].double())
    return torch.nn.functional.one_hot(bins, len(SPEED_BIN_EDGES) - 1).sum(1).double()


def compute_hellinger_distance(first: Tensor, second: Tensor) -> float:
    """Compare two (bins,) histograms: 0 for equal distributions, and 1 for disjoint ones."""
    difference = (first / first.sum()).sqrt() - (second / second.sum()).sqrt()
    return float(difference.norm() / math.sqrt(2))
