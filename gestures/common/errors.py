"""Exceptions for invalid input, as opposed to bugs in the program."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An error that the user can correct. Its message is one line and states the cause."""


class StorageError(InputError):
    """A file could not be accessed. Its content may still be valid."""


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Prefix the message of any `InputError` raised in the block with `source`, a file or field."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
