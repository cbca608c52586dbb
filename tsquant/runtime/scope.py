"""Settings of the current thread that change how optimized modules run, or observe them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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


# A loop of many calls, such as `generate`, sets this around each of them to one set of its own. The
# set collects the states that have been found current, which later calls then do not check again.
CHECKED: ContextVar[set[object] | None] = ContextVar("checked", default=None)
TALLY: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextmanager
def setting(variable: ContextVar[Setting], value: Setting) -> Iterator[Setting]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def tallying() -> Iterator[Tally]:
    """Counts what the calls of optimized modules on this thread do."""
    with setting(TALLY, tally := Tally()):
        yield tally
