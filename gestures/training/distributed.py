"""Collective operations for the training loop. Without a process group, there is one rank."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from gestures.models.generator import Tensors


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast_float(value: float, device: torch.device) -> float:
    """Return rank 0's `value` on every rank."""
    if get_world_size() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    dist.broadcast(tensor, 0)
    return float(tensor)


def gather_lists[Item](items: list[Item]) -> list[Item]:
    """Return the `items` of all ranks, concatenated in rank order."""
    lists = [items] * get_world_size()
    if len(lists) > 1:
        dist.all_gather_object(lists, items)
    return [item for rank_items in lists for item in rank_items]


def average_terms(weighted_terms: Iterable[tuple[int, Tensors]]) -> dict[str, float]:
    """Return the weighted mean of each scalar over every rank's (weight, terms) pairs."""
    pairs = gather_lists(
        [(weight, {k: float(v) for k, v in terms.items()}) for weight, terms in weighted_terms]
    )
    total_weight = sum(weight for weight, _ in pairs)
    return {
        name: sum(weight * terms[name] for weight, terms in pairs) / total_weight
        for name in (pairs[0][1] if pairs else ())
    }
