"""The warning and error types that every layer uses."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class TsQuantWarning(UserWarning):
    """Warns that something works, but more slowly or less exactly than the caller may expect."""


class CheckpointError(ValueError):
    """Raised when a checkpoint is damaged, too new, or made for another model."""


_already_warned: set[Hashable] = set()


def warn(message: str) -> None:
    warnings.warn(f"tsquant: {message}", TsQuantWarning, stacklevel=3)


def warn_once(key: Hashable, message: str) -> None:
    if key not in _already_warned:
        _already_warned.add(key)
        warn(message)


@contextmanager
def naming(subject: str, error_type: type[ValueError] = ValueError) -> Iterator[None]:
    """Puts `subject` in front of the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise error_type(f"{subject}: {error}") from None
