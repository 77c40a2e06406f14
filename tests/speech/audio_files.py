"""Builders of audio files for tests."""

import io

import av
import numpy as np
import soundfile


def make_tone(rate, seconds=3):
    times = np.arange(round(rate * seconds)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * times)).astype(np.float32)


def encode_wav(samples, rate, subtype="PCM_16", file_format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=file_format)
    return file.getvalue()


class _UnseekableFile:
    """Without `seek`, the muxer leaves the header's length unset, as a streaming service does."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += bytes(data)
        return len(data)


def encode_media(samples, rate, container, codec, layout="mono", streamed=False, with_video=False):
    file = _UnseekableFile() if streamed else io.BytesIO()
    options = {"movflags": "frag_keyframe+empty_moov"} if streamed and container == "mp4" else {}
    with av.open(file, "w", format=container, options=options) as output:
        if with_video:
            video = output.add_stream("mpeg4", 10, width=32, height=32)
        stream = output.add_stream(codec, rate, layout=layout)
        if with_video:
            output.mux(video.encode(av.VideoFrame(32, 32, "yuv420p")) + video.encode(None))
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.data if streamed else file.getvalue()


def encode_corrupt_m4a(samples, rate):
    """Encode an M4A file, and overwrite a few packets in its middle."""
    data = bytearray(encode_media(samples, rate, "mp4", "aac"))
    data[len(data) // 2 : len(data) // 2 + 600] = b"\xff" * 300 + b"\x20" * 300
    return bytes(data)
