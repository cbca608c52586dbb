"""Lets a loop of many calls, such as `generate`, check a model for changes only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Inside `checking_once`, this holds the snapshots that have been found current.
CHECKED: ContextVar[set[object] | None] = ContextVar("checked", default=None)


@contextmanager
def checking_once() -> Iterator[None]:
    """Makes each optimized module check its weights and settings only on its first call."""
    token = CHECKED.set(set())
    try:
        yield
    finally:
        CHECKED.reset(token)
