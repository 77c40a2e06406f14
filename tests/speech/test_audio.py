import io

import av
import librosa
import numpy as np
import pytest
import soundfile
import torch

from gestures import Audio, InputError
from gestures.speech.acoustics import Track
from gestures.speech.audio.waveform import Resampler, decode_audio
from tests.speech.audio_files import make_tone
from tests.support import get_synthetic_take


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype"),
    [
        (44100, 2, "WAV", "PCM_16"),
        (48000, 6, "WAV", "PCM_24"),
        (16000, 1, "WAV", "FLOAT"),
        (8000, 1, "WAV", "ULAW"),
        (22050, 2, "FLAC", "PCM_16"),
    ],
)
def test_decoded_audio_is_independent_of_rate_bit_depth_and_channel_count(
    rate, channels, kind, subtype
):
    file = io.BytesIO()
    soundfile.write(file, np.tile(make_tone(rate)[:, None], channels), rate, subtype, format=kind)
    audio = decode_audio(file.getvalue())
    assert audio.seconds == 3
    np.testing.assert_allclose(audio.resample()[100:-100], make_tone(16000)[100:-100], atol=0.012)


def test_resampling_is_independent_of_chunk_sizes():
    samples, resampler = (
        np.random.default_rng(0).normal(0, 0.1, 44100).astype(np.float32),
        Resampler(44100),
    )
    chunks = [resampler.push(chunk) for chunk in np.split(samples, [1, 1, 8, 900, 30001])]
    np.testing.assert_array_equal(
        np.concatenate([*chunks, resampler.flush()]), Audio(samples, 44100).resample()
    )


def test_integer_pcm_is_scaled():
    np.testing.assert_allclose(
        Audio((make_tone(16000) * 32768).astype(np.int16), 16000).resample(),
        make_tone(16000),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "is empty"), (b"not a sound", "cannot be decoded")]
)
def test_invalid_audio_error_states_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        decode_audio(data)


def test_audio_longer_than_max_seconds_is_rejected():
    file = io.BytesIO()
    soundfile.write(file, make_tone(8000), 8000, format="FLAC")
    with pytest.raises(InputError, match="longer than the limit"):
        decode_audio(file.getvalue(), max_seconds=2)


def test_a_playlist_cannot_read_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("private.wav", make_tone(8000), 8000)
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    assert next(
        av.open(io.BytesIO(playlist)).decode(audio=0)
    ).samples  # FFmpeg allows it by default.
    with pytest.raises(InputError, match="cannot be decoded"):
        decode_audio(playlist)


def test_mfccs_match_librosa():
    audio = get_synthetic_take().audio[:32000]
    window = librosa.filters.get_window("hamming", 512)
    power = librosa.feature.melspectrogram(
        y=audio,
        sr=16000,
        n_fft=512,
        hop_length=160,
        window=window / np.linalg.norm(window),
        n_mels=64,
        htk=True,
        norm=1,
    )
    expected = librosa.feature.mfcc(S=np.log(power + 1e-7), n_mfcc=27).T
    np.testing.assert_allclose(
        Track(kind="mfcc", rate=100, channels=27, window=512).compute_rows(audio, range(201)),
        expected,
        atol=5e-3,
    )


@pytest.mark.parametrize("kind", ["filterbank", "mfcc", "onset"])
def test_feature_row_depends_only_on_its_window(kind):
    track, audio = (
        Track(kind=kind, rate=60, channels=1 if kind == "onset" else 20),
        get_synthetic_take().audio,
    )
    start, end = track.get_first_sample(70), track.get_end_sample(99)
    torch.testing.assert_close(
        track.compute_rows(audio[start:end], range(70, 100), start),
        track.compute_rows(audio, range(-5, 200))[75:105],
        atol=1e-4,
        rtol=0,
    )


def test_rows_do_not_drift_at_a_rate_that_does_not_divide_the_sample_rate():
    audio = np.zeros(16000 * 601, np.float32)
    audio[16000 * 600] = 1
    assert (
        Track(kind="filterbank", rate=60, channels=8)
        .compute_rows(audio, range(35990, 36010))
        .sum(1)
        .argmax()
        == 10
    )


def test_int64_samples_are_rejected():
    with pytest.raises(InputError, match="up to 32 bits, not int64"):
        Audio(np.array([0, 12_000, -12_000]), 16_000).resample()
