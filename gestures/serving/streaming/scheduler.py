"""Schedules a replica's live streams, and batches those that have input ready.

A packet costs only an append to its stream's queue. Features, networks and kinematics run once per
chunk, on one thread, for all streams together.
"""

import asyncio
import logging
import time
from concurrent.futures import Executor
from typing import NamedTuple

from gestures.common.errors import InputError
from gestures.inference.batching import count_chunks, generate_ready_chunks
from gestures.inference.model import Model
from gestures.inference.stream import collect_frames
from gestures.serving.limits import Limits
from gestures.serving.metrics import Metrics
from gestures.serving.streaming.embedding_cache import EmbeddingCache
from gestures.serving.streaming.protocol import CloseCode, Start, StreamClosedError
from gestures.serving.streaming.queues import InputItem, StreamQueues
from gestures.serving.streaming.session import Session

# Each batch has a fixed overhead, so the interval between batches grows with the stream count.
_INTERVAL_SECONDS_PER_STREAM, _MAX_INTERVAL_SECONDS = 0.002, 0.02
_FRAMES_PER_STREAM = 16  # Per batch, so that a stream with a backlog does not delay the others.
# The total frames per batch when every stream is this far ahead of playback.
_LARGE_BATCH_FRAMES, _LARGE_BATCH_LEAD_SECONDS = 256, 2

logger = logging.getLogger(__name__)


class _BatchEntry(NamedTuple):
    session: Session
    items: list[InputItem]
    is_ahead_of_playback: bool


class StreamScheduler:
    def __init__(
        self,
        model: Model,
        embedding_cache: EmbeddingCache | None,
        executor: Executor,
        limits: Limits,
        metrics: Metrics,
    ):
        self.limits, self.metrics = limits, metrics
        self._model, self._embedding_cache, self._executor = model, embedding_cache, executor
        self._sessions: dict[StreamQueues, Session] = {}
        self._batch_task: asyncio.Task[None] | None = None
        self._last_batch_time = 0.0
        self._is_draining = False
        metrics.open_streams.set_function(self._sessions.__len__)

    def open_stream(self, start: Start) -> StreamQueues:
        if self._is_draining:
            raise _create_restart_error()
        if len(self._sessions) >= self.limits.streams:
            detail = f"this replica has its limit of {self.limits.streams} streams; try again"
            raise StreamClosedError(CloseCode.OVERLOADED, detail)
        queues = StreamQueues(start, self.limits.backlog_bytes)
        self._sessions[queues] = Session(self._model)
        self.schedule(queues)
        return queues

    def remove_stream(self, queues: StreamQueues) -> None:
        del self._sessions[queues]

    def schedule(self, queues: StreamQueues) -> None:
        """Start the batch loop if `queues` has work. Call this after `queues` changes."""
        if self._batch_task is None and self._has_work(queues):
            self._batch_task = asyncio.create_task(self._run_batches())

    async def drain(self) -> None:
        """Close each stream with 1012 at the end of its utterance, or after `drain_seconds`."""
        self._is_draining, deadline = True, time.monotonic() + self.limits.drain_seconds
        while self._sessions:
            for queues, session in self._sessions.items():
                is_idle = queues.is_between_utterances and not (
                    session.has_ready_chunks or session.is_in_batch
                )
                if is_idle or time.monotonic() > deadline:
                    queues.close(_create_restart_error())
            await asyncio.sleep(0.05)

    def _has_work(self, queues: StreamQueues) -> bool:
        session = self._sessions[queues]
        if queues.is_closed or queues.is_output_full:
            return False
        return session.has_ready_chunks or queues.has_input(session.missing_audio_bytes)

    async def _run_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while any(map(self._has_work, self._sessions)):
            interval = min(
                _INTERVAL_SECONDS_PER_STREAM * len(self._sessions), _MAX_INTERVAL_SECONDS
            )
            await asyncio.sleep(self._last_batch_time + interval - time.monotonic())
            frame_count = self._choose_frame_count()
            seconds = max(frame_count / self._model.fps, 1)
            entries = {
                queues: _BatchEntry(
                    session,
                    queues.pop_inputs(session.has_ready_chunks, seconds),
                    queues.is_ahead_of_playback(),
                )
                for queues, session in self._sessions.items()
                if self._has_work(queues)
            }
            self._last_batch_time = time.monotonic()
            for entry in entries.values():
                entry.session.is_in_batch = True
            await loop.run_in_executor(
                self._executor, self._run_batch, list(entries.values()), frame_count
            )
            for queues, entry in entries.items():
                self._publish_replies(queues, entry.session)
        self._batch_task = None

    def _choose_frame_count(self) -> int:
        """Return the frames per stream for the next batch.

        Large batches are cheaper. One at most doubles an utterance's frames, so that its first
        frames are not delayed.
        """
        if not all(
            queues.is_ahead_of_playback(_LARGE_BATCH_LEAD_SECONDS) for queues in self._sessions
        ):
            return _FRAMES_PER_STREAM
        frames_per_stream = _LARGE_BATCH_FRAMES // max(len(self._sessions), 1)
        frame_counts = [session.utterance_frame_count for session in self._sessions.values()]
        return max(min([frames_per_stream, *frame_counts]), _FRAMES_PER_STREAM)

    def _publish_replies(self, queues: StreamQueues, session: Session) -> None:
        queues.set_required_audio(0 if session.has_ready_chunks else session.missing_audio_bytes)
        for reply in session.replies:
            queues.put_output(reply)
        if (
            session.replied_utterance is not None
            and session.replied_utterance in queues.utterance_start_times
        ):
            self.metrics.first_frame.observe(
                time.monotonic() - queues.utterance_start_times.pop(session.replied_utterance)
            )
        if session.close_error:
            queues.close(session.close_error)
        session.replies, session.is_in_batch = [], False
        delay = session.word_throttle_end_time - time.monotonic()
        if delay > 0 and len(self._sessions) > 1 and not queues.is_word_throttled:
            queues.is_word_throttled = True
            asyncio.get_running_loop().call_later(delay, self._end_word_throttle, queues)

    def _end_word_throttle(self, queues: StreamQueues) -> None:
        queues.is_word_throttled = False
        if queues in self._sessions:
            self.schedule(queues)

    def _run_batch(self, entries: list[_BatchEntry], frame_count: int) -> None:
        start_time, model = time.perf_counter(), self._model
        entries = [entry for entry in entries if self._apply_inputs(entry)]
        max_chunks = count_chunks(model.generator, frame_count)
        # A stream that is ahead of playback can wait for its word embeddings.
        ready_utterances = [
            utterance
            for session, _, is_ahead_of_playback in entries
            if (
                ready_count := (utterance := session.stream.utterance).count_ready_chunks(
                    max_chunks
                )
            )
            and not (is_ahead_of_playback and utterance.has_pending_words(ready_count))
        ]
        try:
            generate_ready_chunks(model.generator, model.runtime, ready_utterances, frame_count)
            motions = collect_frames([entry.session.stream for entry in entries])
            for entry, motion in zip(entries, motions, strict=True):
                entry.session.append_replies(motion)
        except Exception:
            close_error = _log_internal_error()
            for entry in entries:
                entry.session.close_error = close_error
            return
        if generated_frames := sum(map(len, motions)):
            real_time_factor = (time.perf_counter() - start_time) * model.fps / generated_frames
            self.metrics.real_time_factor.labels("stream").observe(real_time_factor)
        if ready_utterances:
            self.metrics.batch_size.labels("stream").observe(len(ready_utterances))

    def _apply_inputs(self, entry: _BatchEntry) -> bool:
        """Apply one client's messages, and return success. An error closes only that stream."""
        session = entry.session
        try:
            session.apply_inputs(entry.items)
            if self._embedding_cache:
                self._embedding_cache.assign_embeddings(
                    session.stream.utterance, is_urgent=entry.is_ahead_of_playback
                )
        except StreamClosedError as close_error:
            session.close_error = close_error
        except InputError as error:
            session.close_error = StreamClosedError(CloseCode.MALFORMED, str(error))
        except Exception:
            session.close_error = _log_internal_error()
        return session.close_error is None


def _create_restart_error() -> StreamClosedError:
    return StreamClosedError(CloseCode.RESTART, "this replica is being replaced; reconnect")


def _log_internal_error() -> StreamClosedError:
    logger.exception("a stream failed")
    return StreamClosedError(CloseCode.INTERNAL_ERROR, "the server failed; reconnect")
