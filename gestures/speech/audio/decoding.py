"""Incremental audio decoding of media files and of saved text-to-speech streams."""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from gestures.common import text_files
from gestures.common.errors import InputError
from gestures.speech.json_messages import extract_audio, is_json_like, parse_messages

type AudioChunk = tuple[np.ndarray, int]  # (samples,) mono float32, and the sample rate.
type WarningCallback = Callable[[str], None]

# A service that responds sentence by sentence sends concatenated files. FFmpeg would stop after
# the first file, or decode the next header as a click.
_FILE_SIGNATURES = [
    re.compile(pattern, re.S)
    for pattern in (
        rb"RIFF.{4}WAVE",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02.{22}(?:OpusHead|\x01vorbis)",
        rb"ID3[\x02-\x04]\0[\0\x10\x40\x80][\0-\x7f]{4}[A-Z]{3}",
        rb"\x1aE\xdf\xa3.{1,8}B\x86\x81",  # WebM.
        rb"\0\0\0.ftyp(?:M4A |iso.|mp4.|dash)",
    )
]
_MAX_SIGNATURE_BYTES = 36
_SCAN_BLOCK_BYTES = 1 << 22
_MAX_FILES = 50_000
_MAX_JSON_BYTES = 256 << 20
_CHUNK_SAMPLES = 1 << 15
_MAX_TRAILER_BYTES = 4096
_FORMAT_ERROR = "cannot be decoded as audio; if it is raw PCM or µ-law, it needs a WAV header"
_CORRUPT_ERROR = "cannot be decoded as audio: it is corrupt or truncated, or has over 64 channels"


def decode_chunks(
    file: BinaryIO, max_seconds: float, notify: WarningCallback
) -> Iterator[AudioChunk]:
    header = file.read(1000)
    if not header:
        raise InputError("is empty")
    if is_json_like(header.decode("utf-8-sig", "replace")):
        file = _extract_json_audio(file)
    parts, seconds = _split_concatenated_files(file), 0.0
    for part in parts:
        part_start = seconds
        try:
            for samples, rate in _decode_part(part, max_seconds, notify):
                seconds += len(samples) / rate
                _check_duration(seconds, max_seconds)
                yield samples, rate
        except (av.FFmpegError, ValueError, OSError, OverflowError) as error:
            is_trailer = part is parts[-1] and seconds == part_start > 0
            if is_trailer and part.size < _MAX_TRAILER_BYTES:
                return  # The stream was truncated inside a header, or ends with a metadata tag.
            if isinstance(error, InputError):
                raise
            is_known_format = seconds or any(pattern.match(header) for pattern in _FILE_SIGNATURES)
            raise InputError(_CORRUPT_ERROR if is_known_format else _FORMAT_ERROR) from None


def _check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds + 1e-3:
        raise InputError(f"is longer than the limit of {max_seconds / 60:g} minutes")


def _extract_json_audio(file: BinaryIO) -> BinaryIO:
    """Return the audio embedded in a saved ElevenLabs response or stream."""
    text_files.check_size(file.seek(0, io.SEEK_END), _MAX_JSON_BYTES)
    file.seek(0)
    text = file.read().decode("utf-8-sig", "replace")
    try:
        data = b"".join(map(extract_audio, parse_messages(text)))
    except InputError:
        raise InputError(_FORMAT_ERROR) from None
    if not data:
        # Usually a service's error response, saved under the audio file's name.
        raise InputError(f"is JSON without audio: {' '.join(text[:120].split())}")
    return io.BytesIO(data)


class _FileSlice:
    """A file object for a byte range. It has no `name`, so FFmpeg probes only the content."""

    def __init__(self, file: BinaryIO, start: int, end: int):
        self._file, self._start, self.size, self._position = file, start, end - start, 0

    def read(self, size: int) -> bytes:
        if self._position >= self.size:
            return b""
        self._file.seek(self._start + self._position)
        data = self._file.read(min(size, self.size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = min(max(offset + (0, self._position, self.size)[whence], 0), 1 << 62)
        return self._position

    def tell(self) -> int:
        return self._position


def _split_concatenated_files(file: BinaryIO) -> list[_FileSlice]:
    size, starts = file.seek(0, io.SEEK_END), {0}
    file.seek(0)
    header = file.read(_MAX_SIGNATURE_BYTES)
    if pattern := next((pattern for pattern in _FILE_SIGNATURES if pattern.match(header)), None):
        for offset in range(0, size, _SCAN_BLOCK_BYTES):
            file.seek(offset)
            block = file.read(_SCAN_BLOCK_BYTES + _MAX_SIGNATURE_BYTES)
            starts.update(offset + match.start() for match in pattern.finditer(block))
            if len(starts) > _MAX_FILES:
                raise InputError(f"consists of over {_MAX_FILES:,} concatenated files")
    boundaries = [0]
    for previous_start, start in itertools.pairwise(sorted(starts)):
        file.seek(previous_start)
        if start > previous_start + _get_preamble_size(file.read(10)):
            boundaries.append(start)
    return [_FileSlice(file, start, end) for start, end in itertools.pairwise([*boundaries, size])]


def _get_preamble_size(header: bytes) -> int:
    """Return the number of leading bytes in which a second signature belongs to the same file."""
    if header.startswith(b"ID3"):  # Some MP3 files have two ID3 tags.
        return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    return 200 if header.startswith(b"OggS") else 0  # Ogg tracks start on consecutive pages.


def _open_container(part: _FileSlice) -> Any:
    part.seek(0)
    # A playlist refers to other files and URLs. With no protocol allowed, they are not read.
    return av.open(part, "r", options={"protocol_whitelist": "none"})


def _decode_part(
    part: _FileSlice, max_seconds: float, notify: WarningCallback
) -> Iterator[AudioChunk]:
    with _open_container(part) as container:
        if not container.streams.audio:
            raise InputError("has no sound track")
        if container.streams.audio[0].codec_context is None:
            raise InputError("has a sound track in a codec that FFmpeg cannot decode")
        if (container.duration or 0) <= max_seconds * av.time_base:
            yield from _downmix_frames(_decode_frames(container, notify))
            return
        # A streamed file's header overstates its duration. Summing packets is fast and exact.
        seconds = 0.0
        for packet in container.demux(audio=0):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            _check_duration(seconds - 1, max_seconds)
    with _open_container(part) as container:
        yield from _downmix_frames(_decode_frames(container, notify))


def _decode_frames(container: Any, notify: WarningCallback) -> Iterator[av.AudioFrame]:
    """Replace corrupt packets with silence, so that later audio keeps its timing."""
    last_frame, frame_count, error_count, skipped_packets = None, 0, 0, 0
    packets, silence_seconds = container.demux(audio=0), 0.0
    while True:
        try:
            packet = next(packets)
        except StopIteration, IndexError:  # PyAV raises IndexError if a track starts mid-stream.
            break
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            # Corruption can have any error code, but before the first frame most have other causes.
            if last_frame is None and not isinstance(error, av.InvalidDataError):
                raise
            skipped_packets += last_frame is not None
            error_count += 1
            if error_count > 10 + frame_count / 2:
                raise InputError(_CORRUPT_ERROR if frame_count > 10 else _FORMAT_ERROR) from None
            continue
        if frames and skipped_packets and last_frame:
            silence_seconds += skipped_packets * last_frame.samples / last_frame.sample_rate
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, skipped_packets * last_frame.samples), np.float32), "flt", "mono"
            )
            silence.sample_rate, skipped_packets = last_frame.sample_rate, 0
            yield silence
        for last_frame in frames:
            frame_count += 1
            yield last_frame
    if error_count > frame_count:
        raise InputError(_FORMAT_ERROR)
    if silence_seconds:
        notify(f"{silence_seconds:.2f} s of the audio are damaged, and were read as silence")


def _downmix_frames(frames: Iterator[av.AudioFrame]) -> Iterator[AudioChunk]:
    """Convert to mono float32. The rate, sample format and layout may change within a stream."""
    for (rate, *_), group in itertools.groupby(
        frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)
    ):
        converter = av.AudioResampler("flt", frame_size=_CHUNK_SAMPLES)
        for frame in itertools.chain(group, [None]):
            if frame is not None:
                frame.pts = None  # Timestamps may restart, so time comes from the sample count.
            for chunk in converter.resample(frame):
                samples = chunk.to_ndarray().reshape(chunk.samples, -1)
                channel_count = samples.shape[1]
                with np.errstate(all="ignore"):  # `to_float32` reports non-finite samples later.
                    mono = samples @ np.full(channel_count, 1 / channel_count, np.float32)
                yield mono, rate
