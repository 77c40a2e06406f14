"""A streaming client that reconnects, and continues from its last pose.

It needs only NumPy and `websockets`, so copy it into your own project. As a program, it plays a
mono 16-bit WAV file to a server at real time:

    python serve_apps/client.py ws://127.0.0.1:8000/v1/models/stargate/stream talk.wav
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import struct
import wave
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus

TimedText = Iterable[tuple[str, float, float]]

_SAMPLE_BYTES = {"s16": 2, "f32": 4, "mulaw": 1}
_FATAL_CLOSE_CODES = {1009, 4400, 4401, 4404, 4413}  # Close codes for which a retry would fail too.
_MAX_BUFFERED_BYTES = 16 << 20  # Above this much buffered audio, `audio` waits for frames.
_PACKET_BYTES = 1 << 20
_PING_SECONDS = 60


class StreamError(Exception):
    def __init__(self, detail: str, code: int | None = None):
        super().__init__(detail)
        self.code = code  # The close code, if the server gave one.


class Frames(NamedTuple):
    utterance: int
    first: int
    poses: np.ndarray  # (frames, 3 + 4 × joints): the root's position, then XYZW quaternions.


class _SentMessage(NamedTuple):
    utterance: int
    message: bytes | str
    end_time: float  # Once frames pass this time in the utterance, the message is not resent.
    offset: int = 0  # For audio, its byte offset in the utterance.


class GestureStream:
    """Iteration yields `Frames`, and the server's `end` and `interrupted` messages as dicts.

    `start` holds the fields of the start message. `reconnect_timeout` is the time in seconds for
    which failed connections are retried. A connection that fails before any new frame does not
    reset it.
    """

    def __init__(self, url: str, reconnect_timeout: float = 120, **start: Any):
        self.ready: dict[str, Any] = {}  # The server's `ready` message: fps, joints and rest pose.
        self.connection_count, self._ready_time = 0, math.inf
        self._url, self._reconnect_timeout, self._start_fields = url, reconnect_timeout, start
        self._rate = start.get("rate", 16_000)
        self._sample_bytes = _SAMPLE_BYTES[start.get("encoding", "s16")]
        self._utterance_index = self._last_audio_utterance = self._utterance_bytes = 0
        # The (utterance, frame) to receive next, and the last pose received.
        self._next_position, self._last_pose = (0, 0), start.get("pose")
        self._resend_buffer: deque[_SentMessage] = deque()
        self._buffered_bytes = 0  # The audio bytes in `_resend_buffer`.
        self._pending_interrupts, self._is_easing = 0, False
        self._interrupted_utterance = -1  # The last utterance that an interruption ended.
        self._recent_frames: deque[Frames] = deque(maxlen=2500)
        self._outgoing: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._incoming: asyncio.Queue[Frames | dict[str, Any] | StreamError] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run_with_reconnect())
        while not self.ready:
            await self._poll_connection()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError, StreamError):
            await self._task

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frames | dict[str, Any]:
        if isinstance(item := await self._incoming.get(), StreamError):
            raise item
        return item

    async def audio(self, pcm: bytes) -> None:
        utterance_index = self._utterance_index
        for offset in range(0, len(pcm), _PACKET_BYTES):
            while self._buffered_bytes > _MAX_BUFFERED_BYTES:
                await self._poll_connection()
            if self._interrupted_utterance >= utterance_index:
                return  # The remaining audio must not become the next utterance.
            packet = bytes(pcm[offset : offset + _PACKET_BYTES])
            packet_offset = self._utterance_bytes
            self._utterance_bytes = packet_offset + len(packet)
            self._buffered_bytes += len(packet)
            self._last_audio_utterance = self._utterance_index
            self._send(packet, self._get_sent_seconds(), packet_offset)

    def words(self, words: TimedText) -> None:
        """Send whole words, timed in seconds from the utterance's start."""
        if words := list(words):
            self._send(_encode_message("words", words=words), max(end for *_, end in words))

    def text(self, pieces: TimedText | None) -> None:
        """Send characters or other text fragments, timed in seconds from the next audio."""
        if pieces := list(pieces or ()):
            time_offset = self._get_sent_seconds()
            self._send(
                _encode_message("text", pieces=pieces, at=time_offset),
                time_offset + max(end for *_, end in pieces),
            )

    def flush(self) -> None:
        self._send(_encode_message("flush"), math.inf)
        self._utterance_index, self._utterance_bytes = self._utterance_index + 1, 0

    def interrupt(self, time: float | None = None, utterance: int | None = None) -> None:
        """Ease to the rest pose from `time`, the playback position in seconds."""
        utterance, pose = self._last_audio_utterance if utterance is None else utterance, None
        # After a reconnect, the new replica does not have the frames that were played.
        frame = -1 if time is None else math.floor(time * self.ready["fps"] + 1e-6)
        for frames in self._recent_frames:
            if frames.utterance == utterance and 0 <= frame - frames.first < len(frames.poses):
                pose = frames.poses[frame - frames.first].tolist()
        self._resend_buffer.clear()
        self._buffered_bytes = 0
        self._next_position = (self._utterance_index, 0)
        self._interrupted_utterance = self._utterance_index
        self._pending_interrupts += 1
        self._send(
            _encode_message("interrupt", time=time, utterance=utterance, pose=pose), math.inf
        )
        self._utterance_index, self._utterance_bytes = self._utterance_index + 1, 0

    def _get_sent_seconds(self) -> float:
        return self._utterance_bytes // self._sample_bytes / self._rate

    def _send(self, message: bytes | str, end_time: float, offset: int = 0) -> None:
        self._resend_buffer.append(_SentMessage(self._utterance_index, message, end_time, offset))
        self._outgoing.put_nowait(message)

    async def _poll_connection(self) -> None:
        await asyncio.wait([self._task], timeout=0.02)
        if self._task.done():
            self._task.result()

    async def _run_with_reconnect(self) -> None:
        failure_count, deadline = 0, monotonic() + self._reconnect_timeout
        while True:
            initial_position, self._ready_time = self._next_position, math.inf
            try:
                async with connect(self._url, compression=None) as socket:
                    await self._run_connection(socket)
            except (OSError, InvalidHandshake, ConnectionClosed, StreamError) as error:
                connected_seconds = max(monotonic() - self._ready_time, 0)
                deadline += connected_seconds
                if (
                    self._next_position != initial_position
                    or connected_seconds > self._reconnect_timeout
                ):
                    failure_count, deadline = 0, monotonic() + self._reconnect_timeout
                if _is_fatal(error) or monotonic() > deadline:
                    code = error.code if isinstance(error, StreamError) else None
                    failure = StreamError(f"{self._url}: {error}", code)
                    self._incoming.put_nowait(failure)
                    raise failure from error
            # Exponential backoff with jitter, so that a replica's clients do not reconnect
            # together.
            await asyncio.sleep(random.uniform(0.5, 1) * min(0.1 * 2 ** min(failure_count, 9), 2))
            failure_count += 1

    async def _run_connection(self, socket: ClientConnection) -> None:
        utterance, frame = self._next_position
        resume_fields = {"utterance": utterance, "frame": frame, "pose": self._last_pose}
        self._outgoing = asyncio.Queue()
        self._outgoing.put_nowait(_encode_message("start", **self._start_fields | resume_fields))
        resume_offset = frame and frame * self._rate // self.ready["fps"] * self._sample_bytes
        for sent in self._resend_buffer:
            is_resumed_audio = isinstance(sent.message, bytes) and sent.utterance == utterance
            self._outgoing.put_nowait(
                sent.message[max(resume_offset - sent.offset, 0) * is_resumed_audio :]
            )
        self._pending_interrupts, self._is_easing = min(self._pending_interrupts, 1), False
        sender = asyncio.create_task(self._send_messages(socket))
        try:
            while True:
                self._handle_message(await socket.recv())
        finally:
            sender.cancel()

    async def _send_messages(self, socket: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                try:
                    async with asyncio.timeout(_PING_SECONDS):
                        message = await self._outgoing.get()
                except TimeoutError:
                    message = _encode_message("ping")
                await socket.send(message)

    def _handle_message(self, data: bytes | str) -> None:
        if isinstance(data, bytes):
            utterance, first, count = struct.unpack_from("<3I", data)
            frames = Frames(
                utterance, first, np.frombuffer(data, "<f4", offset=12).reshape(count, -1)
            )
            self._recent_frames.append(frames)
            self._last_pose = frames.poses[-1].tolist()
            if not self._pending_interrupts:
                self._advance_position(utterance, first + count)
            self._incoming.put_nowait(frames)
            return
        message = json.loads(data)
        if message["type"] == "ready":
            if self.ready and message["fps"] != self.ready["fps"]:
                raise StreamError("the model was replaced by one with another frame rate", 4400)
            self.ready, self.connection_count = message, self.connection_count + 1
            self._ready_time = monotonic()
            return
        if message["type"] == "error":
            raise StreamError(message["detail"], message["code"])
        if message["type"] == "interrupted":
            self._is_easing = True
        elif self._is_easing:
            self._pending_interrupts, self._is_easing = self._pending_interrupts - 1, False
            if not self._pending_interrupts:
                self._advance_position(self._next_position[0] + 1, 0)
        elif not self._pending_interrupts:
            self._advance_position(message["utterance"] + 1, 0)
        self._incoming.put_nowait(message)

    def _advance_position(self, utterance: int, frame: int) -> None:
        """Record that all frames before `frame` have arrived, and drop their buffered input."""
        self._next_position = utterance, frame
        received_position = utterance, (frame - 1) / self.ready["fps"]
        retained: deque[_SentMessage] = deque()  # Words may be sent long before their audio.
        while self._resend_buffer:
            sent = self._resend_buffer.popleft()
            if (sent.utterance, sent.end_time) < received_position:
                self._buffered_bytes -= len(sent.message) * isinstance(sent.message, bytes)
                continue
            retained.appendleft(sent)
            if isinstance(sent.message, bytes):
                break
        self._resend_buffer.extendleft(retained)


def _encode_message(message_type: str, **fields: Any) -> str:
    return json.dumps({"type": message_type, **fields})


def _is_fatal(error: Exception) -> bool:
    if isinstance(error, InvalidStatus):
        return error.response.status_code == 403
    if isinstance(error, ConnectionClosed):
        return bool(error.rcvd and error.rcvd.code in _FATAL_CLOSE_CODES)
    return isinstance(error, StreamError) and error.code in _FATAL_CLOSE_CODES


async def stream_wav(url: str, path: str) -> None:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            raise StreamError(f"{path}: must be mono and 16-bit")
        rate, pcm = file.getframerate(), file.readframes(file.getnframes())

    async def send_audio(stream: GestureStream) -> None:
        clock, packet_bytes = asyncio.get_running_loop().time, rate // 25 * 2
        start_time = clock()
        for offset in range(0, len(pcm), packet_bytes):
            await asyncio.sleep(start_time + offset / 2 / rate - clock())
            await stream.audio(pcm[offset : offset + packet_bytes])
        stream.flush()

    async with GestureStream(url, rate=rate, key=os.environ.get("GESTURES_API_KEY")) as stream:
        send_task = asyncio.create_task(send_audio(stream))
        async for item in stream:
            if not isinstance(item, Frames):
                break
            print(f"{item.first / stream.ready['fps']:7.2f} s: {len(item.poses)} frames")
        await send_task
        print(f"{item['frames']} frames of {len(stream.ready['joints'])} joints")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Stream a WAV file, and print the frame counts.")
    parser.add_argument("url")
    parser.add_argument("wav")
    arguments = parser.parse_args()
    try:
        asyncio.run(stream_wav(arguments.url, arguments.wav))
    except (StreamError, OSError, wave.Error) as error:
        raise SystemExit(f"error: {error}") from None
