"""Renders text tables, and shortens the lists of parameter names in them."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

Item = TypeVar("Item")

format_bytes = filesize.decimal


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def render_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Renders a table without cutting or wrapping. A title that starts with ">" aligns right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in columns:
        table.add_column(title.lstrip(">"), justify="right" if title[0] == ">" else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=10_000, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def number_ranges(numbers: set[int]) -> str:
    """Writes several numbers in the form `{0-3,7}`."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _is_index(word: str) -> bool:
    return word.isdecimal() and len(word) < 10


def collapse_names(
    items: Sequence[Item], name_and_kind: Callable[[Item], tuple[str, Hashable]]
) -> Iterator[tuple[str, list[Item]]]:
    """Joins items of one kind whose names differ only in indices, as in `layers.{0-29}.mlp`."""
    groups: dict[Hashable, list[tuple[list[str], Item]]] = {}
    for item in items:
        name, kind = name_and_kind(item)
        words = name.split(".")
        outline = tuple(None if _is_index(word) else word for word in words)
        groups.setdefault((outline, kind), []).append((words, item))

    def join(group: list[tuple[list[str], Item]]) -> Iterator[tuple[str, list[Item]]]:
        choices = [set(words) for words in zip(*(words for words, _ in group), strict=True)]
        if math.prod(map(len, choices)) == len(group):
            segments = [number_ranges({*map(int, c)}) if len(c) > 1 else min(c) for c in choices]
            yield ".".join(segments), [item for _, item in group]
            return
        # Ranges would imply absent index combinations, so split by the first varying index.
        position = next(index for index, words in enumerate(choices) if len(words) > 1)
        by_index = sorted(group, key=lambda entry: (int(entry[0][position]), entry[0][position]))
        for _, entries in groupby(by_index, lambda entry: entry[0][position]):
            yield from join(list(entries))

    for group in groups.values():
        yield from join(group)
