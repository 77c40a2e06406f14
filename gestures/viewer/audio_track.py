"""Encodes the audio track of a page or a video."""

import av
import numpy as np

from gestures.speech.audio.waveform import Audio, to_float32


class AudioTrackWriter:
    """Encodes `audio` into `container` incrementally, padding with silence after its end."""

    def __init__(self, container: av.container.OutputContainer, codec: str, audio: Audio):
        self._container, self._audio, self._sample_offset = container, audio, 0
        rate = 24_000 if audio.rate <= 24_000 else 48_000
        speed_options = {"aac_coder": "fast"} if codec == "aac" else {"compression_level": "7"}
        stream = container.add_stream(
            codec, rate, {"b": str(2 * rate), **speed_options}, layout="mono"
        )
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write_until(self, seconds: float) -> None:
        rate = round(self._audio.rate)
        while (sample_count := min(round(seconds * rate) - self._sample_offset, 10 * rate)) > 0:
            samples = to_float32(
                self._audio.samples[self._sample_offset : self._sample_offset + sample_count]
            )
            padded = np.pad(samples, (0, sample_count - len(samples)))
            frame = av.AudioFrame.from_ndarray(padded[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate, self._sample_offset
            self._container.mux(self._stream.encode(frame))
            self._sample_offset += sample_count

    def finish(self, seconds: float) -> None:
        self.write_until(seconds)
        self._container.mux(self._stream.encode(None))
