"""Cooperative cancellation of a request whose work runs on threads."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_current_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


class RequestCancelledError(Exception):
    """The request's client has disconnected."""


@contextlib.contextmanager
def use_cancel_event(event: threading.Event) -> Iterator[None]:
    """Make `raise_if_cancelled` on this thread raise once `event` is set."""
    token = _current_event.set(event)
    try:
        yield
    finally:
        _current_event.reset(token)


def get_cancel_event() -> threading.Event | None:
    return _current_event.get()


def raise_if_cancelled() -> None:
    if (event := get_cancel_event()) and event.is_set():
        raise RequestCancelledError
