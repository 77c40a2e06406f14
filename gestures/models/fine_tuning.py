"""Initializes a generator from a trained one, to fine-tune it on new data and new speakers."""

import torch

from gestures.common.errors import InputError
from gestures.models.generator import Generator, SpeakerTable
from gestures.motion.conform import has_different_rest_pose


def inherit_weights(generator: Generator, source: Generator) -> None:
    """Copy `source`'s weights. A new speaker's embedding is the mean of `source`'s speakers'."""
    if type(generator) is not type(source):
        raise InputError(
            f"is a {type(source).__name__} model, not a {type(generator).__name__} one"
        )
    skeleton, source_skeleton = (
        generator.dataset_metadata.skeleton,
        source.dataset_metadata.skeleton,
    )
    if skeleton.names != source_skeleton.names or has_different_rest_pose(
        skeleton, source_skeleton.offsets
    ):
        raise InputError(
            "was trained on a skeleton whose joint names, joint order or rest pose differ from "
            "the dataset's"
        )
    for key, value in generator.features:
        if value != getattr(source.features, key):
            raise InputError(
                f"was trained with a different value of the feature setting '{key}', which "
                "fine-tuning cannot change"
            )
    weights = source.state_dict()
    for name, table in source.named_modules():
        if isinstance(table, SpeakerTable):
            embeddings = dict(zip(source.dataset_metadata.speakers, table.weight, strict=True))
            weights[f"{name}.weight"] = torch.stack(
                [
                    embeddings.get(speaker, table.weight.mean(0))
                    for speaker in generator.dataset_metadata.speakers
                ]
            )
    expected, actual = (
        {name: value.shape for name, value in state.items()}
        for state in (generator.state_dict(), weights)
    )
    if mismatched := [name for name in expected | actual if expected.get(name) != actual.get(name)]:
        raise InputError(
            f"has a different architecture from this config (the first mismatch is {mismatched[0]})"
        )
    generator.load_state_dict(weights)


def inherit_statistics(generator: Generator, source: Generator, source_had_words: bool) -> None:
    """Restore the normalization statistics that `source`'s weights were trained with.

    Pose channels that were constant for `source`, and joints that are not generated, keep the new
    dataset's statistics. So do word embeddings, unless `source_had_words`.
    """
    for name, scaler in generator.scalers.items():
        if source_had_words or name != "words":
            scaler.load_state_dict(source.scalers[name].state_dict())
    space, source_space = generator.poses, source.poses
    space.mean.copy_(torch.where(source_space.moves, source_space.mean, space.mean))
    space.scale.copy_(torch.where(source_space.moves, source_space.scale, space.scale))
    space.moves.logical_or_(source_space.moves)
