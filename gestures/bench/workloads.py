"""Untrained models and synthetic data for the benchmarks. Speed does not depend on the weights."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from gestures.bench.plan import MINUTE_SECONDS, BenchmarkPlan, ModelCase
from gestures.common import storage
from gestures.corpus import synthetic
from gestures.corpus.synthetic.rules import DEFAULT_RULES
from gestures.corpus.take import Take
from gestures.inference.model import load
from gestures.models.config import GeneratorConfig
from gestures.models.features import compute_moments, extract_take_features, set_statistics
from gestures.models.generator import DatasetMetadata, Generator, Stage, Tensors
from gestures.models.registry import get_generator_class, make_config
from gestures.models.serialization import save_model
from gestures.motion import rotations
from gestures.motion.clip import Motion
from gestures.motion.skeleton import Joint
from gestures.speech.acoustics import SAMPLE_RATE

VOCABULARY_SIZE = 500  # The number of distinct words in a training batch.
_BEAT_FPS, _BEAT_JOINT_COUNT = 120, 75


@cache
def make_minute_take() -> Take:
    take = synthetic.make_take("upright", "neutral", 24, np.random.default_rng(0))
    words = [word for word in take.words if word.end < MINUTE_SECONDS]
    motion = take.motion[: MINUTE_SECONDS * synthetic.FPS]
    # Add noise: real joints are never exactly static, and constant values are unrealistically fast
    # to write and parse.
    noise = torch.randn(*motion.rotations.shape[:2], 3, generator=torch.Generator().manual_seed(0))
    noisy_rotations = rotations.multiply(motion.rotations, rotations.from_expmap(0.002 * noise))
    return Take(
        take.audio[: MINUTE_SECONDS * SAMPLE_RATE],
        replace(motion, rotations=noisy_rotations),
        words,
        [],
        [],
    )


def make_beat_sized_take() -> Take:
    """Return a 60 s take with BEAT's frame rate and joint count."""
    take = make_minute_take()
    motion, skeleton = take.motion.resample(_BEAT_FPS), take.motion.skeleton
    leaves = [joint for joint, children in enumerate(skeleton.children) if not children]
    joints = list(skeleton.joints)
    for index in range(_BEAT_JOINT_COUNT - len(joints)):
        parent = leaves[index % len(leaves)]
        joints[parent] = joints[parent].model_copy(update={"tip": None})
        joints.append(Joint(name=f"extra{index}", parent=parent, offset=(0, 0.01, 0)))
    local_rotations = torch.cat(
        [motion.rotations, motion.rotations[:, len(motion.rotations[0]) - len(joints) :]], 1
    )
    extended_skeleton = type(skeleton)(joints=tuple(joints))
    return replace(
        take, motion=Motion(extended_skeleton, local_rotations, motion.translations, _BEAT_FPS)
    )


def make_case_config(case: ModelCase) -> GeneratorConfig:
    return make_config(case.generator, case.preset, {"audio_only": True} if case.audio_only else {})


def build_generator(case: ModelCase) -> Generator:
    """Build a generator with seeded weights, so that later runs hit the compile cache."""
    config, take = make_case_config(case), make_minute_take()
    word_width = encoder.get_width() if (encoder := config.text_encoder()) else 0
    dataset_metadata = DatasetMetadata(
        skeleton=take.motion.skeleton, speakers=tuple(DEFAULT_RULES.postures), word_width=word_width
    )
    torch.manual_seed(0)
    generator = get_generator_class(case.generator)(config, dataset_metadata)
    _, feature_moments = extract_take_features(take, generator.features, generator.poses)
    word_moments = compute_moments(torch.randn(VOCABULARY_SIZE, word_width))
    set_statistics(
        generator, feature_moments | {"pivot": generator.poses.pivot, "words": word_moments}
    )
    return generator


def write_model(plan: BenchmarkPlan, case: ModelCase) -> None:
    """Save the model and load it once, so that later measurements exclude compilation."""
    generator = build_generator(case)
    encoder = generator.features.text and generator.features.text.pin_revision()
    save_model(
        storage.resolve_path(plan.get_model_directory(case)), case.generator, generator, encoder, {}
    )
    load(plan.get_model_directory(case), plan.device)
    if encoder:
        encoder.embed(["word"])


def make_training_batch(generator: Generator, stage: Stage, batch_size: int) -> Tensors:
    """Return unnormalized windows of the inputs that `stage` reads, as a worker receives them."""
    window, pose_space = generator.get_window(stage.chunks), generator.poses
    batch = {
        name: torch.randn(batch_size, len(window.get_track_rows(0, track.rate)), track.channels)
        * generator.get_scaler(name).scale
        + generator.get_scaler(name).mean
        for name, track in generator.features.tracks.items()
    }
    batch["poses"] = (
        torch.randn(batch_size, len(window.get_pose_frames(0)), pose_space.channels)
        * pose_space.scale
        + pose_space.mean
    )
    if generator.features.text:
        speech_frame_count = len(window.get_speech_frames(0))
        word_ids = torch.randint(-1, VOCABULARY_SIZE, (batch_size, speech_frame_count))
        batch["words"] = word_ids.repeat_interleave(generator.features.fps // 3, 1)[
            :, :speech_frame_count
        ]
    batch = {name: values for name, values in batch.items() if name in (stage.reads or batch)}
    return batch | {
        name: torch.zeros(batch_size).long() for name in ("first", "speaker", "emotion")
    }
