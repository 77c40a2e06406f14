"""Runs the gates on the controls, and on a `tiny` model trained for a fixed number of steps."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from gestures.common import storage
from gestures.corpus import synthetic
from gestures.corpus.synthetic.rules import DEFAULT_RULES, WORDS, make_rules
from gestures.corpus.take import EMOTIONS
from gestures.evaluation.gates.motion_sources import make_control_sources, make_model_source
from gestures.evaluation.gates.prompts import swap_audio_halves
from gestures.evaluation.gates.scoring import DEFAULT_ROUNDS, Gates, score_on_recordings
from gestures.inference.model import Model
from gestures.jobs.feature_cache import FeatureCache
from gestures.models import features
from gestures.models.generator import DatasetMetadata
from gestures.models.registry import get_generator_class, make_config
from gestures.models.serialization import encode_tensors
from gestures.motion import rotations
from gestures.motion.formats import bvh
from gestures.motion.formats.smplx import SKELETON
from gestures.training.trainer import StageTrainer
from tests.support import build_generator, get_synthetic_take

KEYWORD_GATE, STROKE_GATE, POSTURE_GATE = (
    "keywords posed",
    "stroke correlation",
    "speakers' postures",
)
TRAINING_STEPS = 450


@pytest.fixture(scope="module")
def gates():
    return Gates(DEFAULT_RULES, rounds=1)


def get_failed_gates(results):
    return {result.gate for result in results if not result.passed}


@pytest.mark.parametrize("control", ["frozen", "jitter", "replay"])
def test_speech_independent_control_fails_gates(gates, control):
    expected = {
        KEYWORD_GATE,
        STROKE_GATE,
        POSTURE_GATE,
        "wrist speed in silence",
        "emotion from motion",
    }
    assert (
        get_failed_gates(gates.score_source(make_control_sources(DEFAULT_RULES)[control]))
        >= expected
    )


@pytest.mark.parametrize("rules_seed", [0, 1])
def test_ground_truth_passes_all_gates(rules_seed):
    rules = make_rules(rules_seed)
    assert not get_failed_gates(
        Gates(rules, rounds=1).score_source(make_control_sources(rules)["rules"])
    )


def test_scores_are_independent_of_joint_order(gates):
    ground_truth = make_control_sources(DEFAULT_RULES)["rules"]

    def round_trip_bvh(prompt):
        return bvh.decode(bvh.encode(ground_truth.generate_motion(prompt)), print)

    direct, reordered = (
        gates.score_source(source)
        for source in (ground_truth, replace(ground_truth, generate_motion=round_trip_bvh))
    )
    assert [r.value for r in reordered] == pytest.approx([r.value for r in direct], abs=0.01)


def test_seams_and_drift_fail_only_their_gates(gates):
    ground_truth = make_control_sources(DEFAULT_RULES)["rules"]

    def generate_degraded(prompt):
        motion = ground_truth.generate_motion(prompt)
        frames = torch.arange(len(motion))
        # Repeat a frame at the end of each chunk, and freeze the motion after four minutes.
        is_chunk_end = (frames + 1) % ground_truth.chunk_frames == 0
        indices = (frames - is_chunk_end.long()).clamp(max=240 * 30)
        return replace(motion, rotations=motion.rotations[indices])

    assert get_failed_gates(
        gates.score_source(replace(ground_truth, generate_motion=generate_degraded))
    ) == {
        "speed at joins",
        "acceleration at joins",
        "fifth minute's wrist speed",
    }


def test_default_gates_insert_at_least_100_keywords_and_use_held_out_sentences():
    default_gates = Gates(DEFAULT_RULES, DEFAULT_ROUNDS)
    swaps = [
        (original_word.text, swapped_word.text)
        for original, swapped in zip(
            default_gates.prompts, default_gates.keyword_prompts, strict=True
        )
        for original_word, swapped_word in zip(
            original.speech.words, swapped.speech.words, strict=True
        )
        if swapped_word.text in DEFAULT_RULES.keywords
    ]
    assert len(swaps) >= 100 and not any(
        original_word in DEFAULT_RULES.keywords for original_word, _ in swaps
    )
    training_sentences, held_out_sentences = (
        set(map(tuple, synthetic.sample_sentences(np.random.default_rng(0), 300, held_out=flag)))
        for flag in (False, True)
    )
    assert not training_sentences & held_out_sentences


def test_swap_audio_halves_preserves_transcript(gates):
    prompt = gates.prompts[0]
    mismatched = swap_audio_halves(prompt).speech
    assert mismatched.words == prompt.speech.words and len(mismatched.audio) == len(
        prompt.speech.audio
    )
    assert abs(np.corrcoef(mismatched.audio, prompt.speech.audio)[0, 1]) < 0.1


def test_recording_gates_fail_static_and_noisy_motion():
    real = get_synthetic_take().motion
    noise = rotations.from_expmap(0.01 * torch.randn(*real.rotations.shape[:2], 3))

    def score_rotations(local_rotations):
        class FakeModel:
            fps = real.fps

            def generate(self, *_, **options):
                return replace(real, rotations=local_rotations)

        return get_failed_gates(
            score_on_recordings(FakeModel(), [("anyone", get_synthetic_take())])
        )

    assert not score_rotations(real.rotations)
    assert score_rotations(real.rotations[:1].expand_as(real.rotations)) == {"wrist speed, to real"}
    assert "jerk, to real" in score_rotations(rotations.multiply(real.rotations, noise))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("semgest", {}, True),
        ("semgest", {"ablation.fusion": "semantics"}, False),
        ("stargate", {}, False),
    ],
)
def test_only_generators_with_audio_classifier_predict_emotions(gates, name, changes, expected):
    source = make_model_source(Model(build_generator(name, changes=changes), FakeTextEncoder()))
    assert (source.predict_emotions is not None) == expected
    if expected:
        predictions = source.predict_emotions(gates.prompts[0])
        assert len(predictions) > 1 and set(predictions) <= set(EMOTIONS)


class FakeTextEncoder:
    keys = torch.tensor(sorted(map(features.hash_word, WORDS)))
    vectors = torch.randn(len(WORDS), 64, generator=torch.Generator().manual_seed(0))

    def find_rows(self, keys):
        return features.find_vocabulary_rows({"keys": self.keys}, keys)

    def embed(self, words):
        return self.vectors[self.find_rows(torch.tensor(list(map(features.hash_word, words))))]


def train_tiny_model(name, cache_directory):
    """Train as `gestures train` does, but without Ray and for a fixed number of steps."""
    text_encoder, speakers = FakeTextEncoder(), tuple(DEFAULT_RULES.postures)
    torch.manual_seed(0)
    generator = get_generator_class(name)(
        make_config(name, "tiny"),
        DatasetMetadata(skeleton=SKELETON, speakers=speakers, word_width=64),
    )
    segments, sums = [], {}
    for index, (speaker, emotion) in enumerate(
        [*itertools.product(speakers, DEFAULT_RULES.emotion_styles)] * 3
    ):
        training_take = synthetic.make_take(speaker, emotion, 6, np.random.default_rng(index))
        arrays, take_sums = features.extract_take_features(
            training_take, generator.features, generator.poses
        )
        sums = {key: sums.get(key, 0) + value for key, value in take_sums.items()}
        storage.write_bytes(cache_directory / str(index), encode_tensors(arrays))
        segments.append(
            {
                "file": str(index),
                "split": "train",
                "speaker": speaker,
                "frames": len(training_take.motion),
            }
        )
    sums |= {
        "pivot": generator.poses.pivot,
        "words": features.compute_moments(text_encoder.vectors),
    }
    features.set_statistics(generator, sums)
    for stage in generator.stages():
        trainer = StageTrainer(generator, stage, text_encoder.vectors)
        batch_size = generator.config.training.batch_size
        sampler = FeatureCache(cache_directory, segments).create_sampler(generator, stage, "train")
        batches = (
            {key: torch.tensor(values[start : start + batch_size]) for key, values in block.items()}
            for task in itertools.count()
            for block in sampler.sample_group(task)
            for start in range(0, len(block["first"]) - batch_size + 1, batch_size)
        )
        for batch in itertools.islice(batches, TRAINING_STEPS):
            batch |= {"words": text_encoder.find_rows(batch["words"])} if "words" in batch else {}
            trainer.step(batch, trainer.step_count / TRAINING_STEPS)
        generator.load_state_dict(generator.state_dict() | trainer.get_ema_state_dict())
    return Model(generator.eval(), text_encoder)


@pytest.mark.slow
def test_trained_tiny_stargate_passes_all_gates(gates, tmp_path):
    results = gates.score_source(make_model_source(train_tiny_model("stargate", tmp_path)))
    assert not get_failed_gates(results), results
