from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

import gestures
from gestures import InputError
from gestures.common import storage
from gestures.common.errors import StorageError
from gestures.corpus import dataset, synthetic
from gestures.corpus.loading import choose_reference, load_take
from gestures.corpus.sources.discovery import open_source
from gestures.motion import rotations
from tests.speech.audio_files import encode_corrupt_m4a, make_tone
from tests.speech.transcript_files import write_transcript
from tests.support import get_synthetic_take

BEAT_NAME = "2_scott_0_66_66"


def write_recording(
    directory, name="take", fps=120, declared_fps=None, motion_seconds=10.0, lag=0.0
):
    """Write 10 s of audio with a click at 5 s, and motion with an elbow spike `lag` s later."""
    audio = np.zeros(160_000, np.float32)
    audio[80_000] = 0.9
    soundfile.write(directory / f"{name}.wav", audio, 16000, "FLOAT")
    static_motion = get_synthetic_take().motion[:1].resample(fps, round(motion_seconds * fps))
    local_rotations = static_motion.rotations.clone()
    local_rotations[round((5 + lag) * fps), 18] = rotations.make_identity()
    gestures.write_motion(
        replace(static_motion, rotations=local_rotations, fps=declared_fps or fps),
        directory / f"{name}.bvh",
    )


def load_last_take(directory, **options):
    source, notes = open_source(directory, **options), []
    return load_take(
        source.root, source.recordings[-1], choose_reference(source), notes.append
    ), notes


def measure_sync_error(loaded):
    angles = rotations.compute_geodesic_angle(
        loaded.motion.rotations, loaded.motion.rotations[:1]
    ).sum(1)
    return abs(int(angles.argmax()) / loaded.motion.fps - loaded.audio.argmax() / 16000)


def test_wrong_frame_time_in_beat_take_is_repaired(tmp_path):
    write_recording(tmp_path, BEAT_NAME, declared_fps=24)
    loaded, notes = load_last_take(tmp_path)
    assert loaded.motion.fps == 120 and measure_sync_error(loaded) < 1 / 120
    assert "its header declares 24 fps, and it was read at 120" in notes
    assert loaded.emotions == [(1, 0, 10)]


def test_corrupt_audio_adds_a_note(tmp_path):
    write_recording(tmp_path)
    (tmp_path / "take.wav").write_bytes(encode_corrupt_m4a(make_tone(16000, 10), 16000))
    assert "were read as silence" in load_last_take(tmp_path)[1][0]


def test_correct_low_frame_rate_is_unchanged(tmp_path):
    write_recording(tmp_path, BEAT_NAME, fps=24)
    assert load_last_take(tmp_path)[0].motion.fps == 24


def test_wrong_frame_time_in_plain_take_reports_both_durations(tmp_path):
    write_recording(tmp_path, declared_fps=24)
    with pytest.raises(InputError, match="50.0 s at 24 fps and its audio 10.0 s"):
        load_last_take(tmp_path)


def test_unequal_lengths_are_trimmed_not_stretched(tmp_path):
    write_recording(tmp_path, motion_seconds=9.7)
    loaded, notes = load_last_take(tmp_path)
    assert len(loaded.audio) == 155_200 and len(loaded.motion) == 1164 and "trimmed" in notes[0]
    assert measure_sync_error(loaded) < 1 / 120


@pytest.mark.parametrize("lag", [1.5, -1.5])
def test_offset_synchronizes_motion_audio_and_words(tmp_path, lag):
    write_recording(tmp_path, lag=lag)
    synthetic.write_speech(
        tmp_path / "take",
        soundfile.read(tmp_path / "take.wav")[0],
        [gestures.Word("click", 5, 5.2)],
    )
    loaded, _ = load_last_take(tmp_path, offsets={"take": lag})
    assert measure_sync_error(loaded) < 1 / 120
    assert loaded.words[0].start == pytest.approx(loaded.audio.argmax() / 16000)


def test_invalid_transcript_is_ignored_with_a_note(tmp_path):
    write_recording(tmp_path)
    (tmp_path / "take.TextGrid").write_text('File type = "ooTextFile"')
    loaded, notes = load_last_take(tmp_path)
    assert loaded.words == [] and "is a truncated TextGrid" in notes[0]


def test_take_with_different_joints_is_rejected(tmp_path):
    for name in "abc":
        write_recording(tmp_path, name, fps=30)
    (tmp_path / "c.bvh").write_text((tmp_path / "c.bvh").read_text().replace("spine2", "chest"))
    with pytest.raises(InputError, match="joints differ from the data set's: chest, spine2"):
        load_last_take(tmp_path)


@pytest.mark.parametrize(("fps", "declared_fps"), [(25, 24), (60, 120)])
def test_wrong_frame_rate_is_rejected_instead_of_trimmed(tmp_path, fps, declared_fps):
    write_recording(tmp_path, fps=fps, declared_fps=declared_fps)
    with pytest.raises(InputError, match="check the frame time"):
        load_last_take(tmp_path)


def test_reference_heading_is_chosen_by_majority(tmp_path):
    for name in "abc":
        write_recording(tmp_path, name, fps=30)
    rotated_motion = gestures.read_motion(tmp_path / "a.bvh").rotate(torch.tensor([0.0, 1, 0, 0]))
    gestures.write_motion(rotated_motion, tmp_path / "a.bvh")
    assert load_last_take(tmp_path)[1] == []


def test_unreadable_transcript_raises_storage_error(tmp_path):
    write_recording(tmp_path, fps=30)
    (tmp_path / "take.TextGrid").touch()
    source = open_source(tmp_path)
    (tmp_path / "take.TextGrid").unlink()
    (tmp_path / "take.TextGrid").mkdir()
    with pytest.raises(StorageError):
        load_take(source.root, source.recordings[0], choose_reference(source), print)


def test_shard_round_trips_as_parquet_and_detects_corruption(tmp_path):
    original, path = get_synthetic_take(), storage.resolve_path(tmp_path / "shard.parquet")
    entry = dataset.ManifestEntry(id="one", speaker="a", status="ok")
    dataset.write_shard(path, entry, original)
    assert pq.read_table(str(path))["frames"].to_pylist() == [len(original.motion)]
    restored = dataset.read_shard(path, original.motion.skeleton)
    assert (restored.words, restored.emotions, restored.semantics) == (
        original.words,
        original.emotions,
        original.semantics,
    )
    assert np.array_equal(restored.audio, original.audio) and torch.equal(
        restored.motion.rotations, original.motion.rotations
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="is damaged"):
        dataset.read_shard(path, original.motion.skeleton)


def test_real_beat_take_loads_with_labels(samples):
    loaded, _ = load_last_take(samples / "beat")
    assert loaded.motion.fps == 15 and len(loaded.motion.skeleton.joints) == 75
    assert loaded.emotions == [(0, 0, 63.908)] and loaded.semantics[1] == (0.7, 3.119, 4.785)


@pytest.mark.parametrize(
    ("name", "extension"),
    [
        ("whisper", "json"),
        ("azure batch", "word.json"),
        ("genea", "tsv"),
        ("csv", "csv"),
        ("vtt", "vtt"),
    ],
)
def test_plain_layout_accepts_each_transcript_format(tmp_path, name, extension):
    write_recording(tmp_path, fps=30)
    words = [("well", 1, 1.5), ("then", 2, 2.5)]
    (tmp_path / f"take.{extension}").write_bytes(write_transcript(name, words))
    (tmp_path / "take.txt").write_text("well then")
    (tmp_path / "take.emotion.csv").write_text("Start (s);End (s);Emotion\n0;9,5;Anger")
    (tmp_path / "usage.txt").write_text("not a take")
    loaded, notes = load_last_take(tmp_path)
    assert (loaded.words, loaded.emotions, notes) == (words, [(2, 0, 9.5)], [])


def test_labels_in_milliseconds_are_ignored(tmp_path):
    write_recording(tmp_path, fps=30)
    (tmp_path / "take.semantic.csv").write_text("iconic,0,1500,1500,0.7")
    loaded, notes = load_last_take(tmp_path)
    assert loaded.semantics == [] and "must be seconds" in notes[0]


@pytest.mark.slow
def test_take_without_transcript_is_transcribed_on_request(samples, tmp_path, monkeypatch):
    monkeypatch.setenv("GESTURES_WHISPER", "openai/whisper-tiny")
    write_recording(tmp_path, fps=30)
    speech = soundfile.read(samples / "speech/2_scott_0_4_4.wav", 160_000)
    soundfile.write(tmp_path / "take.wav", *speech)
    assert load_last_take(tmp_path)[0].words == []
    assert [word.text for word in load_last_take(tmp_path, transcribe=True)[0].words[2:4]] == [
        "kind",
        "of",
    ]
    sources = [open_source(tmp_path, transcribe=transcribe) for transcribe in (False, True)]
    assert len({source.compute_fingerprint(source.recordings[0], "rig") for source in sources}) == 2
