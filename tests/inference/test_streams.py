import gc
import math
import sys

import numpy as np
import pytest
import torch

import gestures
from gestures import Audio, InputError
from gestures.inference import stream as stream_module
from gestures.inference.batching import generate_ready_chunks
from gestures.motion.clip import concatenate_clips
from gestures.motion.retargeting.humanoid import to_humanoid
from tests.inference.support import compute_max_distance
from tests.support import GENERATORS, get_synthetic_take

SPEECH = Audio(get_synthetic_take().audio, 16000)


@pytest.fixture(scope="module", params=GENERATORS)
def model(request, model_directories):
    return gestures.load(model_directories[request.param], fast=False)


def stream_speech(stream, packet_size=1600):
    offsets = range(0, len(SPEECH.samples), packet_size)
    clips = [stream.feed(SPEECH.samples[offset : offset + packet_size]) for offset in offsets]
    return concatenate_clips([*clips, stream.flush()])


def measure_retained_bytes(value, visited_ids):
    """Return the size of the arrays and containers reachable from `value`, excluding the model."""
    if id(value) in visited_ids or isinstance(value, gestures.Model | torch.nn.Module):
        return 0
    visited_ids.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, np.ndarray) and value.base is not None:
        return measure_retained_bytes(value.base, visited_ids)
    referents = [] if callable(value) else gc.get_referents(value)
    referent_bytes = sum(measure_retained_bytes(referent, visited_ids) for referent in referents)
    return sys.getsizeof(value) + referent_bytes


def test_flush_completes_the_frame_count_of_each_utterance(model):
    stream, chunk_size = model.stream(48000), model.generator.timing.chunk * 1600
    sample_counts = (chunk_size, chunk_size - 1600, chunk_size + 1600, 0, 1, round(61.37 * 48000))
    for sample_count in sample_counts:
        total_frames = len(stream.feed(bytes(2 * sample_count))) + len(stream.flush())
        assert total_frames == math.ceil(sample_count / 1600)


def test_batching_utterances_of_different_length_and_progress_preserves_motion(model):
    recordings = [Audio(SPEECH.samples[: 9000 * factor], 16000) for factor in (1, 7, 4, 7)]
    streams = [model.stream(seed=seed, speaker=1 + seed % 2) for seed in range(4)]
    for stream, audio in zip(streams, recordings, strict=True):
        stream.append_input(audio.samples)
        stream.utterance.end_audio()
    utterances = [stream.utterance for stream in streams]
    generate_ready_chunks(model.generator, model.runtime, utterances[3:], max_frames=1)
    generate_ready_chunks(model.generator, model.runtime, utterances)
    for seed, actual in enumerate(stream_module.collect_frames(streams)):
        expected = model.generate(recordings[seed], seed=seed, speaker=1 + seed % 2, smooth=False)
        assert compute_max_distance(actual, expected) < 1e-4


def test_feed_copies_the_audio_buffer(model):
    stream, buffer, clips = model.stream(), np.empty(500, np.float32), []
    for offset in range(0, 40000, 500):
        buffer[:] = SPEECH.samples[offset : offset + 500]
        clips.append(stream.feed(buffer))
    expected = model.generate(Audio(SPEECH.samples[:40000], 16000), smooth=False)
    assert compute_max_distance(concatenate_clips([*clips, stream.flush()]), expected) < 1e-4


def test_controls_and_start_pose_match_offline_generation(model):
    pose = get_synthetic_take().motion[50:51]
    options = {"intensity": 0.5, "joints": "arms", "start_pose": pose}
    offline = model.generate(SPEECH, smooth=False, **options)
    assert compute_max_distance(stream_speech(model.stream(**options)), offline) < 1e-4
    assert compute_max_distance(offline[:1], pose) < 1e-5
    without_start_pose = model.generate(SPEECH, smooth=False, intensity=0.5, joints="arms")
    assert compute_max_distance(offline[15:], without_start_pose[15:]) == 0
    assert compute_max_distance(without_start_pose[:1], pose) > 0.01


def test_start_pose_is_retargeted_from_another_skeleton(model):
    pose = get_synthetic_take().motion[50:51]
    motion = model.generate(SPEECH, start_pose=to_humanoid(pose))
    actual, expected = (clip.positions()[0] - clip.positions()[0, 0] for clip in (motion[:1], pose))
    assert (actual - expected).norm(dim=-1).max() < 0.02


def test_stream_smoothing_lags_three_frames_and_approximates_offline_smoothing(model):
    unsmoothed, smoothed = model.stream(), model.stream(smooth=True)
    assert len(unsmoothed.feed(SPEECH.samples)) - len(smoothed.feed(SPEECH.samples)) == 3
    actual, expected = stream_speech(model.stream(smooth=True)), model.generate(SPEECH, smooth=True)
    unsmoothed_distance = compute_max_distance(model.generate(SPEECH, smooth=False), expected)
    assert compute_max_distance(actual, expected) < 0.2 * unsmoothed_distance


def test_late_words_affect_only_later_frames_and_duplicates_are_ignored(model):
    def feed_two_packets(*late_words):
        stream = model.stream()
        return stream.feed(SPEECH.samples[:40000]), stream.feed(SPEECH.samples[40000:], late_words)

    word = ("big", 0.0, 4.0)
    baseline, with_word = feed_two_packets(), feed_two_packets(word)
    assert compute_max_distance(with_word[0], baseline[0]) == 0
    assert compute_max_distance(with_word[1], baseline[1]) > 1e-5
    assert compute_max_distance(feed_two_packets(word, word)[1], with_word[1]) == 0


def test_interrupt_fades_from_the_pose_at_the_given_time(model):
    stream = model.stream()
    motion = stream.feed(SPEECH.samples)
    fade = stream.interrupt(1.0)
    assert compute_max_distance(fade[:1], motion[30:31]) < 1e-5
    assert compute_max_distance(fade[-1:], model.rest_pose) < 1e-5
    next_motion = stream_speech(stream)
    assert compute_max_distance(next_motion[:1], model.rest_pose) < 1e-5
    assert compute_max_distance(stream.interrupt()[:1], next_motion[-1:]) < 1e-5
    with pytest.raises(InputError, match="no utterance 9"):
        stream.interrupt(0, utterance=9)


def test_interrupt_skips_an_utterance_without_audio(model):
    stream = model.stream()
    motion = concatenate_clips([stream.feed(SPEECH.samples[:32000]), stream.flush()])
    stream.flush()
    assert compute_max_distance(stream.interrupt(1.0)[:1], motion[30:31]) < 1e-5
    assert stream.interruption_point == (0, 30)


def test_interrupt_before_the_oldest_stored_pose_reports_the_requested_frame(model, monkeypatch):
    monkeypatch.setattr(stream_module, "HISTORY_SECONDS", 1)
    stream = model.stream()
    stream.feed(SPEECH.samples[:48000])
    stream.flush()
    stream.interrupt(0.5)
    assert stream.interruption_point == (0, 15)


def test_replaced_words_are_released(model):
    stream, retained_bytes = model.stream(), []
    for version in range(40):
        stream.feed(b"", [(f"w{version}x{start}", start, start + 1) for start in range(5)])
        retained_bytes.append(measure_retained_bytes(stream.utterance, set()))
    assert retained_bytes[-1] - retained_bytes[2] < 2000


def test_long_stream_has_constant_memory_and_joint_speed(model):
    stream, retained_bytes, speeds = model.stream(smooth=True), [], []
    one_minute = np.tile(np.resize(SPEECH.samples, 160_000), 6)
    for minute in range(60 if model.generator_name == "stargate" else 5):
        starts = range(60 * minute, 60 * (minute + 1))
        words = [(f"w{minute}x{start % 5}", start, start + 0.5) for start in starts]
        motion = stream.feed(one_minute, words)
        retained_bytes.append(measure_retained_bytes(stream, set()))
        speeds.append(float(motion.rotations.diff(dim=0).norm(dim=-1).mean()))
    assert retained_bytes[-1] < 1.02 * retained_bytes[1] < 30 << 20
    assert 0.5 < speeds[-1] / speeds[0] < 2
