"""Concurrency limits for a replica's requests, kept separately for each class of audio duration."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from gestures.common.cancellation import raise_if_cancelled

DURATION_CLASS_SECONDS = (30, 180, math.inf)  # The longest audio of each class.
WORKERS_PER_CLASS = 8
_DECODERS_PER_CLASS = 2  # A recording's size in memory is unknown until it is decoded.
_CANCEL_POLL_SECONDS = 0.1


class FifoSemaphore:
    """Admits threads in order of arrival. A cancelled request stops waiting."""

    def __init__(self, capacity: int):
        self._capacity, self._condition = capacity, threading.Condition()
        self._tickets: list[object] = []  # The holders, followed by the waiters.

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._condition:
                self._tickets.append(ticket)
                while self._tickets.index(ticket) >= self._capacity:
                    raise_if_cancelled()
                    self._condition.wait(_CANCEL_POLL_SECONDS)
            raise_if_cancelled()
            yield
        finally:
            with self._condition:
                self._tickets.remove(ticket)
                self._condition.notify_all()


@dataclass(frozen=True)
class DurationClass:
    max_seconds: float
    workers: FifoSemaphore = field(default_factory=lambda: FifoSemaphore(WORKERS_PER_CLASS))
    decoders: FifoSemaphore = field(default_factory=lambda: FifoSemaphore(_DECODERS_PER_CLASS))
    # Whisper and the aligner each use every core, so concurrent calls would gain nothing.
    speech_models: FifoSemaphore = field(default_factory=lambda: FifoSemaphore(1))


class Admission:
    """The semaphores that one request holds.

    A file's header may misstate its duration, so a request starts in the shortest class and moves
    up as its audio is decoded. It releases one class before it waits for the next.
    """

    def __init__(self, classes: list[DurationClass]):
        self._remaining_classes = iter(classes)
        self._worker = contextlib.ExitStack()
        self._decoder = contextlib.ExitStack()

    def __enter__(self) -> Admission:
        try:
            self._enter_next_class()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def report_decoded(self, seconds: float) -> None:
        """Block until the class for `seconds` of audio admits the request."""
        raise_if_cancelled()
        while seconds > self.duration_class.max_seconds:
            self._enter_next_class()

    def finish_decoding(self) -> None:
        self._decoder.close()

    def _enter_next_class(self) -> None:
        self._release()
        self.duration_class: DurationClass = next(self._remaining_classes)
        self._worker.enter_context(self.duration_class.workers.acquire())
        self._decoder.enter_context(self.duration_class.decoders.acquire())

    def _release(self) -> None:
        self._decoder.close()
        self._worker.close()
