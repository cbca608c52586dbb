"""Shows the progress of a long job."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import Progress

# Less than about a second of work needs no progress bar.
QUICK_ELEMENTS = 1 << 25
_LOG_SECONDS, _RATE_SECONDS = 60, 3600

Advance = Callable[[float], None]


@contextmanager
def showing_progress(
    description: str, total: float, is_quick: bool = False, is_logged: bool = False
) -> Iterator[Advance]:
    """Shows a bar with the time left in a terminal or notebook.

    Elsewhere, if `is_logged`, it prints a line at the start and then one every minute.
    """
    console = Console(stderr=True)
    is_live = console.is_terminal or console.is_jupyter
    if is_logged and not is_live:
        print(f"tsquant: {description}", file=sys.stderr)
    # A step may take minutes, and the rate is a mean over this period.
    settings: dict[str, Any] = {"transient": True, "speed_estimate_period": _RATE_SECONDS}
    with Progress(console=console, disable=is_quick or not is_live, **settings) as progress:
        number, logged_at = progress.add_task(description, total=total), time.monotonic()

        def advance(amount: float) -> None:
            nonlocal logged_at
            progress.advance(number, amount)
            if not is_logged or is_live or time.monotonic() < logged_at + _LOG_SECONDS:
                return
            if seconds := (task := progress.tasks[0]).time_remaining:
                state = f"{task.percentage:.0f}% done, {timedelta(seconds=seconds)} left"
                print(f"tsquant: {description}: {state}", file=sys.stderr)
                logged_at = time.monotonic()

        yield advance
