import base64
import json
import struct
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

from gestures import InputError
from gestures.speech.audio import waveform as decoding
from gestures.speech.audio.waveform import decode_audio, read_audio
from tests.properties import BYTE_EDITS, apply_edits, given_seeded
from tests.speech.audio_files import encode_corrupt_m4a, encode_media, encode_wav, make_tone

# Container, codec, and the seconds of padding that the codec may add to a stream.
CODECS = [
    ("wav", "pcm_s16le", 0),
    ("wav", "pcm_mulaw", 0),
    ("flac", "flac", 0),
    ("ogg", "libopus", 0),
    ("webm", "libopus", 0.01),
    ("mp3", "libmp3lame", 0.06),
    ("adts", "aac", 0.08),
    ("mp4", "aac", 0.08),
]


@cache
def encode_stream(container, codec, rate=24000, layout="mono"):
    return encode_media(make_tone(rate, 1), rate, container, codec, layout, streamed=True)


def estimate_pitch(samples):
    return np.abs(np.fft.rfft(samples, 16000)).argmax()


@pytest.mark.parametrize(("container", "codec", "padding"), CODECS)
def test_concatenated_streams_preserve_duration_and_pitch(container, codec, padding):
    mono, stereo = encode_stream(container, codec), encode_stream(container, codec, 48000, "stereo")
    decoded = decode_audio(mono + stereo + mono)
    assert 3 <= decoded.seconds <= 3 + 3 * padding
    samples = decoded.resample()
    assert [estimate_pitch(samples[start : start + 8000]) for start in (4000, 22000, 39000)] == [
        440
    ] * 3


@pytest.mark.parametrize(("container", "codec", "padding"), CODECS)
def test_truncated_stream_returns_the_complete_part(container, codec, padding):
    data = encode_stream(container, codec)
    assert 1 <= decode_audio(data + data[:40]).seconds <= 1 + padding


@pytest.mark.parametrize("size", [0, 0x7FFFFF00, 0xFFFFFFFF])
def test_placeholder_size_in_wav_header_is_ignored(size):
    data = encode_wav(make_tone(8000), 8000)
    assert decode_audio(data[:40] + struct.pack("<I", size) + data[44:]).seconds == 3


def test_video_format_is_detected_from_content(tmp_path):
    (tmp_path / "talk.ul").write_bytes(
        encode_media(make_tone(48000, 1), 48000, "mp4", "aac", with_video=True)
    )
    decoded = read_audio(tmp_path / "talk.ul")
    assert (
        decoded.seconds == pytest.approx(1, abs=0.03) and estimate_pitch(decoded.resample()) == 440
    )


def test_audio_is_extracted_from_a_saved_elevenlabs_stream():
    data = encode_stream("mp3", "libmp3lame")
    lines = [
        {"audio_base64": base64.b64encode(chunk).decode()} for chunk in (data[:1000], data[1000:])
    ]
    decoded = decode_audio("\n".join(map(json.dumps, lines)).encode())
    np.testing.assert_array_equal(decoded.samples, decode_audio(data).samples)


def test_corrupt_packets_become_silence_for_any_decoder_error_code():
    warnings = []
    decoded = decode_audio(encode_corrupt_m4a(make_tone(16000), 16000), notify=warnings.append)
    assert (
        decoded.seconds == decode_audio(encode_media(make_tone(16000), 16000, "mp4", "aac")).seconds
    )
    assert len(warnings) == 1 and "were read as silence" in warnings[0]


def test_single_sample_file_is_decoded():
    assert decode_audio(encode_wav(np.ones(1) / 2, 44100)).seconds == Fraction(1, 44100)


def test_long_audio_is_stored_at_16_khz_with_equal_samples_and_duration(monkeypatch):
    data = encode_wav(make_tone(44100)[:-7], 44100)
    native = decode_audio(data)
    monkeypatch.setattr(decoding, "_MAX_NATIVE_RATE_SAMPLES", 40_000)
    downsampled = decode_audio(data)
    assert (native.rate, downsampled.rate, downsampled.seconds) == (44100, 16000, native.seconds)
    np.testing.assert_array_equal(downsampled.samples[:47_990], native.resample()[:47_990])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode_wav(np.zeros(0), 16000), "contains no audio samples"),
        (encode_wav(np.array([0, np.nan]), 16000, "FLOAT"), "not a finite number"),
        (encode_wav(np.zeros(9), 100), "a sample rate of 100 Hz"),
        (encode_wav(make_tone(16000), 16000)[44:], "raw PCM"),
        (encode_wav(make_tone(16000), 16000)[:30], "corrupt or truncated"),
        (b'{"detail": "invalid key"}', "JSON without audio.*invalid key"),
    ],
    ids=range(6),
)
def test_invalid_media_error_states_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        decode_audio(data)


@pytest.mark.parametrize(("container", "codec"), [codec[:2] for codec in CODECS])
@given_seeded(30, edits=BYTE_EDITS)
def test_mutated_audio_returns_finite_samples_or_raises_input_error(container, codec, edits):
    # Cubing the relative position biases edits toward the header, where bytes matter most.
    data = apply_edits(
        encode_stream(container, codec),
        [(position**3, *edit_arguments) for position, *edit_arguments in edits],
    )
    try:
        decoded = decode_audio(data)
    except InputError:
        return
    assert 0 < decoded.seconds < 30 and np.isfinite(decoded.resample()).all()
