"""Shows the progress of a long job."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

# Less than about a second of work needs no progress bar.
QUICK_ELEMENTS = 1 << 25

Advance = Callable[[float], None]


@contextmanager
def showing_progress(
    description: str, total: float, is_quick: bool = False, is_logged: bool = False
) -> Iterator[Advance]:
    """Shows a bar in a terminal or notebook. Elsewhere it prints one line, if `is_logged`."""
    console = Console(stderr=True)
    is_live = console.is_terminal or console.is_jupyter
    if is_logged and not is_live:
        print(f"tsquant: {description}", file=sys.stderr)
    with Progress(console=console, transient=True, disable=is_quick or not is_live) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)
