"""The `Audio` type, decoding and resampling."""

import io
import logging
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import BinaryIO

import av
import numpy as np

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.decoding import WarningCallback, decode_chunks

MAX_SECONDS = 3 * 3600
MIN_RATE, MAX_RATE = 4_000, 768_000
_MAX_AMPLITUDE = 32  # Float recordings can exceed full scale.
_MAX_NATIVE_RATE_SAMPLES = 1 << 25  # 128 MB, or 11 minutes at 48 kHz.
_RESAMPLE_BLOCK_SAMPLES = 1 << 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Audio:
    samples: np.ndarray  # (samples,) mono; floats between -1 and 1, or signed integer PCM
    rate: int
    duration: Fraction | None = None  # Exact seconds, if resampling rounded the sample count.

    @property
    def seconds(self) -> Fraction:
        _check_rate(self.rate)
        return self.duration or Fraction(len(self.samples), round(self.rate))

    def resample(self) -> np.ndarray:
        """Return the samples as float32 at `SAMPLE_RATE`."""
        resampler = Resampler(self.rate)
        if resampler.rate == SAMPLE_RATE:
            return to_float32(self.samples)
        return np.concatenate([resampler.push(self.samples), resampler.flush()])


class Resampler:
    """Resamples a mono stream to `SAMPLE_RATE`. The output is independent of the chunk sizes."""

    def __init__(self, rate: int):
        _check_rate(rate)
        self.rate = round(rate)
        self._converter = av.AudioResampler("flt", "mono", SAMPLE_RATE)

    def push(self, samples: np.ndarray) -> np.ndarray:
        samples = to_float32(samples)
        if self.rate == SAMPLE_RATE or not len(samples):
            return samples
        output_frames = []
        for start in range(0, len(samples), _RESAMPLE_BLOCK_SAMPLES):
            block = samples[None, start : start + _RESAMPLE_BLOCK_SAMPLES]
            frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
            frame.sample_rate = self.rate
            output_frames += self._converter.resample(frame)
        return _concatenate_frames(output_frames)

    def flush(self) -> np.ndarray:
        return _concatenate_frames(self._converter.resample(None))


def _check_rate(rate: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"a sample rate of {rate} Hz is not between {MIN_RATE} and {MAX_RATE}")


def to_float32(samples: np.ndarray) -> np.ndarray:
    """(samples,) floats or signed PCM -> float32, with full scale at 1."""
    samples = np.asarray(samples)
    # A list of Python integers becomes int64, so its bit depth is unknown.
    if samples.ndim != 1 or samples.dtype.kind not in "fi" or samples.dtype == np.int64:
        raise InputError(
            "audio must be mono floats or signed PCM of up to 32 bits, "
            f"not {samples.dtype} {samples.shape}"
        )
    if samples.dtype.kind == "i":
        return samples.astype(np.float32) / -np.iinfo(samples.dtype).min
    peak = np.maximum(samples.max(initial=0), -samples.min(initial=0))
    if not np.isfinite(peak):
        raise InputError("the audio contains a sample that is not a finite number")
    if peak > _MAX_AMPLITUDE:
        raise InputError("the audio's floats must lie between -1 and 1, and these look like PCM")
    return np.ascontiguousarray(samples, np.float32)


def _concatenate_frames(frames: Iterable[av.AudioFrame]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *(frame.to_ndarray()[0] for frame in frames)])


class _AudioBuilder:
    """Accumulates chunks at their native rate, or at 16 kHz after a rate change or a size limit."""

    def __init__(self, rate: int):
        self.rate, self.seconds = rate, Fraction(0)
        self._buffer = bytearray()  # Grows in place. Concatenating a list would double peak memory.
        self._resampler: Resampler | None = None

    def append(self, samples: np.ndarray, rate: int) -> None:
        _check_rate(rate)
        if not self._resampler and (
            rate != self.rate or len(self._buffer) > 4 * _MAX_NATIVE_RATE_SAMPLES
        ):
            self._resampler = Resampler(self.rate)
            self._buffer = bytearray(self._resampler.push(self._get_samples()).data)
            self.rate = SAMPLE_RATE
        if self._resampler and rate != self._resampler.rate:
            self._flush_resampler(self._resampler)
            self._resampler = Resampler(rate)
        self._buffer += (self._resampler.push if self._resampler else to_float32)(samples).data
        self.seconds += Fraction(len(samples), rate)

    def to_audio(self) -> Audio:
        if not self._resampler:
            return Audio(self._get_samples(), self.rate)
        self._flush_resampler(self._resampler)
        return Audio(self._get_samples(), self.rate, self.seconds)

    def _get_samples(self) -> np.ndarray:
        return np.frombuffer(self._buffer, np.float32)

    def _flush_resampler(self, resampler: Resampler) -> None:
        """Pad or trim the buffer to the exact duration, so rounding errors do not accumulate."""
        self._buffer += resampler.flush().data
        byte_count = 4 * math.ceil(self.seconds * SAMPLE_RATE)
        self._buffer += bytes(max(byte_count - len(self._buffer), 0))
        del self._buffer[byte_count:]


def _decode_file(
    file: BinaryIO,
    max_seconds: float,
    notify: WarningCallback,
    on_progress: Callable[[float], None] | None = None,
) -> Audio:
    builder = None
    try:
        for samples, rate in decode_chunks(file, max_seconds, notify):
            builder = builder or _AudioBuilder(rate)
            builder.append(samples, rate)
            if on_progress:
                on_progress(float(builder.seconds))
    except MemoryError:
        raise InputError("does not fit in this machine's memory") from None
    if builder is None:
        raise InputError("contains no audio samples")
    return builder.to_audio()


def decode_audio(
    data: bytes,
    max_seconds: float = MAX_SECONDS,
    notify: WarningCallback | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Audio:
    """Decode the first audio track of any media file, and mix it down to mono.

    A long recording, or one whose sample rate changes, is returned at 16 kHz.
    Warnings go to `notify`, or else to the log. `on_progress` is called with the seconds decoded
    so far, and may block, or raise to stop decoding.
    """
    return _decode_file(io.BytesIO(data), max_seconds, notify or logger.warning, on_progress)


def read_audio(location: storage.Location, notify: WarningCallback | None = None) -> Audio:
    """Like `decode_audio`. A local file is read incrementally, so a video may be of any size."""
    path = storage.resolve_path(location)
    is_local = (
        not storage.is_remote(path) and os.path.isfile(path.path) and os.access(path.path, os.R_OK)
    )
    with (
        open(path.path, "rb") if is_local else io.BytesIO(storage.read_bytes(location)) as file,
        add_error_context(location),
    ):
        return _decode_file(
            file, MAX_SECONDS, notify or partial(logger.warning, "%s: %s", location)
        )
