"""The input and output queues of one stream. Only the event loop accesses them."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from gestures.common.errors import InputError
from gestures.common.settings import Settings
from gestures.serving.streaming.protocol import (
    CloseCode,
    Flush,
    Interrupt,
    Ping,
    Start,
    StreamClosedError,
    Text,
    Words,
)

_MESSAGE_OVERHEAD_BYTES = 200  # The memory that a queued message uses in addition to its payload.
_PARSED_SIZE_FACTOR = 8  # A parsed message's memory, relative to its JSON length.
_MAX_OUTPUT_BYTES = 1 << 20  # Above this, generation pauses until the client reads.
_MAX_MESSAGES_PER_BATCH = 256
_MAX_COMMAND_BYTES_PER_BATCH = 16 << 10  # In memory bytes: about twenty short commands.
_MIN_LEAD_SECONDS = 0.15  # A smaller lead over real time is only packet length or jitter.


class QueuedInterrupt(NamedTuple):
    """An `Interrupt`, with the utterance indices implied by the queued messages it discarded."""

    request: Interrupt
    playing_utterance: int
    sending_utterance: int


InputItem = Start | Words | Text | Flush | QueuedInterrupt | memoryview


class StreamQueues:
    def __init__(self, start: Start, backlog_bytes: int):
        self.bytes_per_second, self._max_input_bytes = start.bytes_per_second, backlog_bytes
        # Each item is paired with its memory size in bytes.
        self._input_queue: deque[tuple[InputItem, int]] = deque([(start, 0)])
        self._input_bytes = self._audio_bytes = self._total_audio_bytes = 0
        self._command_count = 1
        # The utterance that is being sent, and the last one that has audio.
        self._utterance_index = self._last_audio_utterance = start.utterance
        # The arrival time of the first audio of each utterance that has no frames yet.
        self.utterance_start_times: dict[int, float] = {}
        self._is_in_utterance, self._playback_end_time = False, 0.0
        # While set, a `Words` or `Text` message blocks the input queue.
        self.is_word_throttled = False

        self._output_queue: deque[str | bytes] = deque()
        self._output_bytes = 0
        # The total audio that must have arrived before the next frames.
        self.required_audio_bytes = 0
        self._close_error: StreamClosedError | None = None
        self._output_event = asyncio.Event()

    @property
    def is_closed(self) -> bool:
        return self._close_error is not None

    @property
    def is_output_full(self) -> bool:
        return self._output_bytes > _MAX_OUTPUT_BYTES

    @property
    def is_between_utterances(self) -> bool:
        return not (self._is_in_utterance or self._input_queue)

    @property
    def _is_input_blocked(self) -> bool:
        return (
            self.is_word_throttled
            and bool(self._input_queue)
            and isinstance(self._input_queue[0][0], Words | Text)
        )

    def is_ahead_of_playback(self, seconds: float = _MIN_LEAD_SECONDS) -> bool:
        """Return whether real-time playback of the received audio has over `seconds` left."""
        return time.monotonic() < self._playback_end_time - seconds

    def has_input(self, audio_bytes: int) -> bool:
        """Return whether a command, or at least `audio_bytes` of audio, can be popped."""
        return not self._is_input_blocked and (
            self._command_count > 0 or self._audio_bytes >= audio_bytes
        )

    def set_required_audio(self, audio_bytes: int) -> None:
        """Record that the next frames need `audio_bytes` beyond the audio already popped.

        A flush cannot make this an overestimate, because an utterance's first frames need the most
        audio.
        """
        consumed_bytes = self._total_audio_bytes - self._audio_bytes
        self.required_audio_bytes = consumed_bytes + audio_bytes if self._is_in_utterance else 0

    def put_audio(self, data: bytes) -> None:
        if not data:
            return
        if not self._is_in_utterance:
            self._is_in_utterance = True
            self._last_audio_utterance = self._utterance_index
            now = time.monotonic()
            self.utterance_start_times[self._utterance_index] = now
            self._playback_end_time = max(self._playback_end_time, now)
        self._playback_end_time += len(data) / self.bytes_per_second
        self._total_audio_bytes += len(data)
        self._append_input(memoryview(data), len(data))

    def put_message(self, message: Settings, size: int) -> None:
        if isinstance(message, Interrupt):
            playing_utterance = (
                self._last_audio_utterance if message.utterance is None else message.utterance
            )
            if playing_utterance > self._utterance_index:
                raise InputError(f"interrupt: there has been no utterance {playing_utterance}")
            while self._input_queue and not isinstance(
                self._input_queue[-1][0], Start | QueuedInterrupt
            ):
                self._update_counters(*self._input_queue.pop(), -1)
            self.utterance_start_times.clear()
            self._playback_end_time = 0
            self._append_input(
                QueuedInterrupt(message, playing_utterance, self._utterance_index),
                size * _PARSED_SIZE_FACTOR,
            )
        elif isinstance(message, Words | Text | Flush):
            self._append_input(message, size * _PARSED_SIZE_FACTOR)
        elif not isinstance(message, Ping):
            raise InputError("start may be sent only once")
        if isinstance(message, Interrupt | Flush):
            self._utterance_index, self._is_in_utterance = self._utterance_index + 1, False

    def _append_input(self, item: InputItem, size: int) -> None:
        self._input_queue.append((item, size + _MESSAGE_OVERHEAD_BYTES))
        self._update_counters(*self._input_queue[-1], 1)
        if self._input_bytes > self._max_input_bytes:
            limit = f"{self._max_input_bytes / (1 << 20):g} MiB"
            raise StreamClosedError(
                CloseCode.TOO_LARGE, f"over {limit} of input is queued; wait for frames"
            )

    def _update_counters(self, item: InputItem, memory_bytes: int, sign: int) -> None:
        self._input_bytes += sign * memory_bytes
        if isinstance(item, memoryview):
            self._audio_bytes += sign * len(item)
        else:
            self._command_count += sign

    def pop_inputs(self, has_ready_chunks: bool, seconds: float) -> list[InputItem]:
        """Pop one batch's input: at most `seconds` of audio, and nothing after an utterance's end.

        If `has_ready_chunks` is set, only an interruption is popped.
        """
        items: list[InputItem] = []
        audio_budget = round(seconds * self.bytes_per_second)
        command_budget = _MAX_COMMAND_BYTES_PER_BATCH
        while (
            self._input_queue
            and audio_budget > 0
            and command_budget > 0
            and len(items) < _MAX_MESSAGES_PER_BATCH
        ):
            if self._is_input_blocked or (
                has_ready_chunks and not isinstance(self._input_queue[0][0], QueuedInterrupt)
            ):
                break
            item, memory_bytes = self._input_queue.popleft()
            self._update_counters(item, memory_bytes, -1)
            if isinstance(item, memoryview) and len(item) > audio_budget:
                self._input_queue.appendleft((item[audio_budget:], memory_bytes))
                self._update_counters(*self._input_queue[0], 1)
                item = item[:audio_budget]
            items.append(item)
            if isinstance(item, memoryview):
                audio_budget -= len(item)
            else:
                command_budget -= memory_bytes
            if isinstance(item, Flush | QueuedInterrupt):
                break
        return items

    def put_output(self, message: str | bytes) -> None:
        self._output_queue.append(message)
        self._output_bytes += len(message) + _MESSAGE_OVERHEAD_BYTES
        self._output_event.set()

    def close(self, close_error: StreamClosedError) -> None:
        """Make `get_output` raise `close_error` once the output queue is empty."""
        self._close_error = self._close_error or close_error
        self._output_event.set()

    async def get_output(self) -> str | bytes:
        while not self._output_queue:
            if self._close_error:
                raise self._close_error
            self._output_event.clear()
            await self._output_event.wait()
        message = self._output_queue.popleft()
        self._output_bytes -= len(message) + _MESSAGE_OVERHEAD_BYTES
        return message
