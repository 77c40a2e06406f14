import math
from fractions import Fraction

import numpy as np
import pytest
import soxr
import torch

import gestures
from gestures import Audio, InputError
from gestures.inference.batching import collate_speech
from gestures.models.features import extract_take_features, hash_word
from gestures.models.serialization import encode_tensors
from gestures.motion.clip import concatenate_clips
from gestures.training.window_sampling import FeatureSegment, WindowSampler
from tests.inference.support import compute_max_distance
from tests.support import GENERATORS, build_generator, get_synthetic_take, save_generator

SPEECH = Audio(get_synthetic_take().audio, 16000)


@pytest.fixture(scope="module", params=GENERATORS)
def model(request, model_directories):
    return gestures.load(model_directories[request.param])


@pytest.mark.parametrize(
    ("name", "preset", "overrides", "sample_rate"),
    [
        ("stargate", "tiny", {}, 44100),
        ("stargate", "tiny", {"pose.fps": 60, "graph.norm": "batch"}, 16000),
        ("stargate", "live", {}, 24000),
        ("semgest", "tiny", {}, 22050),
        ("semgest", "tiny", {"pose.fps": 15, "chunk_frames": 29, "frames.channels": []}, 16000),
    ],
)
def test_streaming_uneven_packets_matches_offline_generation(
    tmp_path, encoders, name, preset, overrides, sample_rate
):
    model = gestures.load(
        save_generator(tmp_path, name, build_generator(name, preset, overrides, encoders[name]))
    )
    long_take = get_synthetic_take(sentences=16)
    samples = soxr.resample(long_take.audio, 16000, sample_rate)[: 60 * sample_rate]
    words = [word for word in long_take.words if word.end < 60]
    assert len(samples) == 60 * sample_rate
    stream, clips, rng = model.stream(sample_rate, seed=3), [], np.random.default_rng(0)
    start, sent_word_count = 0, 0
    while start < len(samples):
        end = start + int(rng.choice([0, 1, 37, 640, 3001, 20000]))
        new_words = [word for word in words[sent_word_count:] if word.start <= end / sample_rate]
        clips.append(stream.feed(samples[start:end], new_words))
        start, sent_word_count = end, sent_word_count + len(new_words)
    actual = concatenate_clips([*clips, stream.flush()])
    assert sum(map(len, clips)) > 55 * model.fps  # Most frames were returned before the flush.
    expected = model.generate(Audio(samples, sample_rate), words, seed=3, smooth=False)
    assert compute_max_distance(actual, expected) < 1e-3


def test_live_preset_has_at_most_200_ms_of_lookahead(tmp_path, encoders):
    generator = build_generator("stargate", "live", encoder=encoders["stargate"])
    stream, total_frames = (
        gestures.load(save_generator(tmp_path, "stargate", generator)).stream(8000),
        0,
    )
    for millisecond in range(1, 1500):
        total_frames += len(stream.feed(np.zeros(8, np.float32)))
        assert total_frames / 30 > millisecond / 1000 - 0.2


def test_training_and_generation_compute_the_same_features(model, tmp_path):
    generator, recording = model.generator, get_synthetic_take()
    features, _ = extract_take_features(recording, generator.features, generator.poses)
    (tmp_path / "segment").write_bytes(encode_tensors(features))
    rates = {name: track.rate for name, track in generator.features.tracks.items()}
    chunk_count = math.ceil(len(recording.motion) / generator.timing.chunk)
    segment = FeatureSegment(str(tmp_path / "segment"), 0, len(recording.motion))
    sampler = WindowSampler([segment], generator.get_window(chunk_count), rates, ("words",), 0)
    batch = {name: torch.tensor(array) for name, array in sampler.sample_evenly(1).items()}
    texts = sorted({word.text for word in recording.words}, key=hash_word)
    embeddings = model.text_encoder.embed(texts)
    rows = torch.searchsorted(torch.tensor([hash_word(text) for text in texts]), batch["words"])
    batch["words"] = rows.where(batch["words"] >= 0, -1)
    expected = generator.standardize(batch, embeddings)

    stream = model.stream()
    stream.append_input(recording.audio, recording.words)
    stream.utterance.set_word_embeddings(dict(zip(texts, embeddings, strict=True)))
    for name, actual in collate_speech(generator, [stream.utterance], chunk_count).items():
        torch.testing.assert_close(actual, expected[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("fps", [None, 24, 59.94])
@pytest.mark.parametrize("sample_count", [1, 1470, 1471, 22050, 44099, 44100, 44101, 104_517])
def test_frame_count_is_ceil_of_duration_times_fps(model, fps, sample_count):
    motion = model.generate(Audio(np.zeros(sample_count, np.float32), 44100), fps=fps)
    assert len(motion) == math.ceil(Fraction(sample_count, 44100) * Fraction(str(fps or 30)))
    assert motion.rotations.isfinite().all()


def test_generation_is_deterministic_and_depends_on_each_input(model):
    baseline = model.generate(SPEECH, seed=1)
    assert compute_max_distance(model.generate(SPEECH, seed=1), baseline) == 0
    for options in (
        {"transcript": get_synthetic_take().words},
        {"speaker": "second"},
        {"smooth": not model.generator.config.smooth},
    ):
        assert compute_max_distance(model.generate(SPEECH, seed=1, **options), baseline) > 1e-5
    depends_on_seed = compute_max_distance(model.generate(SPEECH, seed=2), baseline) > 0
    assert depends_on_seed == (model.generator_name == "semgest")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speaker": "nobody"}, "choose from 1_first, 2_second"),
        ({"transcript": [("a", 0, None)]}, "each word must be"),
        ({"fps": 0}, "frame rate must be between"),
        ({"transcript": [("late", 1500, 1900)]}, "its words continue until 1900 s"),
        ({"transcript": "missing.TextGrid"}, "missing.TextGrid: no such file"),
    ],
)
def test_invalid_arguments_raise_input_error(model, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(SPEECH, **options)
