"""Training augmentations that make a generator depend on the speech, not only on its history."""

import torch
from torch import Tensor

from gestures.models.config import HistoryConfig
from gestures.models.generator import Generator, Tensors


def sample_mask(generator: Generator, values: Tensor, probability: float) -> Tensor:
    """Return a (batch, 1, 1) mask for `values`: true with `probability`, and never in eval mode."""
    uniform = torch.rand(values.shape[0], 1, 1, device=values.device)
    return uniform < probability * generator.training


def drop_words(generator: Generator, batch: Tensors, probability: float) -> Tensors:
    """Zero all word embeddings of each sequence with `probability`."""
    if "words" not in batch:
        return batch
    return batch | {"words": batch["words"] * ~sample_mask(generator, batch["words"], probability)}


def mirror_poses(generator: Generator, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Swap left and right in random sequences. Also return (batch,) flags, 1 where swapped."""
    probability, space = generator.config.pose.mirror, generator.poses
    is_mirrored = sample_mask(generator, poses, probability) & space.mirror_sign.any()
    if probability and space.is_symmetric:
        poses = torch.where(is_mirrored, space.mirror_poses(poses), poses)
    return poses, is_mirrored.flatten().float()


def sample_initial_state(
    generator: Generator, speaker: Tensor, poses: Tensor, config: HistoryConfig
) -> Tensors:
    """Return a state whose history is the start of `poses` plus noise, or zeros if dropped out."""
    history = poses[:, : generator.timing.history]
    has_history = ~sample_mask(generator, history, config.dropout)
    # One offset for all frames resembles the model's own error, whereas white noise does not.
    history = history + config.noise * generator.training * torch.randn_like(history[:, :1])
    primed = has_history.flatten().float()
    return generator.start(speaker) | {"history": history * has_history, "primed": primed}


def sample_history(
    generator: Generator, generated: Tensor, target: Tensor, config: HistoryConfig
) -> Tensor:
    """Choose each sequence's next history by scheduled sampling. Eval mode uses `generated`."""
    use_target = sample_mask(generator, target, 1 - config.rollout)
    return torch.where(use_target, target, generated.detach())
