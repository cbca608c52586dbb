"""Settings of the current thread that change how optimized modules run, or observe them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

Setting = TypeVar("Setting")


@dataclass
class Tally:
    """What the calls of optimized modules have done. Views do not count as ops."""

    recordings: int = 0
    replays: int = 0
    native_ops: int = 0
    torch_ops: Counter[str] = field(default_factory=Counter)  # Those within replays, by name.
    eager_calls: Counter[str] = field(default_factory=Counter)  # By the class of the module.


# Inside `checking_once`, this holds the snapshots that have been found current.
CHECKED: ContextVar[set[object] | None] = ContextVar("checked", default=None)
TALLY: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextmanager
def setting(variable: ContextVar[Setting], value: Setting) -> Iterator[Setting]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def checking_once() -> AbstractContextManager[object]:
    """Makes each optimized module check its weights and settings only on its first call."""
    return setting(CHECKED, CHECKED.get() or set())


@contextmanager
def tallying() -> Iterator[Tally]:
    """Counts what the calls of optimized modules on this thread do."""
    with setting(TALLY, tally := Tally()):
        yield tally
