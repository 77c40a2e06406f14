"""Additive metric terms, and bootstrap confidence intervals computed from them.

A metric maps a take to *terms*: a (time steps, k) tensor in time order. The metric's value on any
set of takes is a function of the summed terms, so takes can be scored independently and resampled
without keeping their motion in memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Maps the (k,) summed terms of a report row, and those of the real motion, to the metric's value.
type Statistic = Callable[[Tensor, Tensor], float]

CONFIDENCE_LEVEL = 0.95
_MIN_UNIT_COUNT = 3
_MAX_UNIT_COUNT = 100  # Further units are merged, which bounds the memory used by covariances.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float = math.nan
    high: float = math.nan


def make_mean_terms(values: Tensor, weight: float = 1) -> Tensor:
    """(time steps,) -> (time steps, 2) terms for `compute_weighted_mean`."""
    return weight * torch.stack([values.double(), torch.ones(len(values)).double()], 1)


def compute_weighted_mean(totals: Tensor, real_totals: Tensor) -> float:
    return float(totals[0] / totals[1])


def split_segments(terms: Tensor, segment_count: int) -> list[Tensor]:
    """Split a take's `terms` into at most `segment_count` consecutive, non-empty segments."""
    return [segment for segment in terms.tensor_split(segment_count) if len(segment)]


def make_bootstrap_units(segments: Sequence[Tensor], reducer: Callable[[Tensor], Tensor]) -> Tensor:
    """(units, k): `reducer` of each segment, or of merged segments above `_MAX_UNIT_COUNT`."""
    count = min(len(segments), _MAX_UNIT_COUNT)
    return torch.stack([reducer(torch.cat(list(segments[index::count]))) for index in range(count)])


def compute_estimate(
    statistic: Statistic, units: Tensor, real_units: Tensor | None, resample_count: int, seed: int
) -> Estimate:
    """Return `statistic` of the summed `units`, with its bootstrap confidence interval.

    `real_units` is given for a distance from the real motion. It is resampled with `units`.
    """
    paired_units = units if real_units is None else real_units
    value = statistic(units.sum(0), paired_units.sum(0))
    if len(units) < _MIN_UNIT_COUNT:
        return Estimate(value)
    probabilities = np.full(len(units), 1 / len(units))
    counts = np.random.default_rng(seed).multinomial(len(units), probabilities, resample_count)
    replicates = np.array(
        [statistic(row @ units, row @ paired_units) for row in torch.from_numpy(counts).double()]
    )
    if not len(replicates := replicates[np.isfinite(replicates)]):
        return Estimate(value)
    bounds = np.quantile(replicates, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    if real_units is not None:
        # A resample has fewer distinct takes, which inflates a distance between distributions.
        bounds = np.maximum(bounds - np.median(replicates) + value, min(value, 0))
    return Estimate(value, *map(float, bounds))
