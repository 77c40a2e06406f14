"""Selects joints or channels by index without a host-to-device copy on each call."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def select_indices(values: Tensor, indices: Sequence[int], dim: int = 0) -> Tensor:
    return values.index_select(dim, get_index_tensor(indices, values.device))


def get_index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    """Return `indices` as a tensor.

    GPU copies are never freed, since a CUDA graph may read them.
    """
    if device.type == "cpu":
        return torch.tensor(indices, dtype=torch.long)
    return _get_cached_index_tensor(tuple(indices), device)


@cache
@torch.inference_mode(False)
def _get_cached_index_tensor(indices: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(indices, dtype=torch.long, device=device)
