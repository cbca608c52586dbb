"""Reads the records of a JSON or JSON Lines file one at a time, however large the file is."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TextIO

from tsquant.errors import naming

MAX_RECORD_CHARACTERS = 1 << 24
_CHUNK_CHARACTERS = 1 << 13
_SEPARATORS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


class _Scanner:
    """Decodes JSON values from a file, and keeps little more than the current one in memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._position = file, "", 0
        self.line = 1

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        more = self._file.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._text, self._position = rest + more, 0
        return bool(more)

    def advance(self, characters: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + characters)
        self._position += characters

    def _skip_separators(self, offset: int) -> int:
        """Returns the offset of the first character from `offset` on that is no separator."""
        while True:
            match = _SEPARATORS.match(self._text, self._position + offset)
            assert match
            offset = match.end() - self._position
            if offset > MAX_RECORD_CHARACTERS:
                raise ValueError(f"it has more than {MAX_RECORD_CHARACTERS:,} blanks in a row")
            if match.end() < len(self._text) or not self._read_more():
                return offset

    def next_character(self) -> str:
        """Moves to the next value or bracket, and returns its first character ("" at the end)."""
        self.advance(self._skip_separators(0))
        return self._text[self._position : self._position + 1]

    def peek(self, offset: int = 0) -> tuple[object, int]:
        """Returns the first value from `offset` on and the offset of its end, without moving."""
        offset = self._skip_separators(offset)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position + offset)
                return value, end - self._position
            except RecursionError:
                raise ValueError("not valid JSON (nested too deeply)") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._position, error.pos)
                cause = f"not valid JSON ({error.msg.removesuffix(' at')} on line {line})"
                # No JSON token spans lines, so reading more cannot fix an error in a whole line.
                if self._text.find("\n", error.pos) >= 0:
                    raise ValueError(cause) from None
            if len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                raise ValueError(
                    f"the record is longer than {MAX_RECORD_CHARACTERS:,} characters, or {cause}"
                )
            if not self._read_more():
                raise ValueError(cause)

    def take(self, place: str) -> tuple[str, object]:
        with naming(place):
            value, length = self.peek()
        self.advance(length)
        return place, value

    def first_item(self) -> object:
        """Returns the first item of the array that starts here, or None if it is empty."""
        offset = self._skip_separators(1)
        return None if self._text.startswith("]", self._position + offset) else self.peek(1)[0]


def read_records(file: TextIO, is_part: Callable[[object], bool]) -> Iterator[tuple[str, object]]:
    """Yields each record with its place in the file, such as "line 3, record 2".

    The file is a sequence of JSON values. An array contains records, unless `is_part` says that
    its first item is only a fragment of a record. Any other value is a record.
    """
    scanner = _Scanner(file)
    while character := scanner.next_character():
        place = f"line {scanner.line}"
        with naming(place):
            holds_records = character == "[" and not is_part(scanner.first_item())
        if not holds_records:
            yield scanner.take(place)
            continue
        scanner.advance(1)
        number = 0
        while (character := scanner.next_character()) != "]":
            if not character:
                raise ValueError(f"{place}: the array is never closed, so the file is cut short")
            number += 1
            yield scanner.take(f"line {scanner.line}, record {number}")
        scanner.advance(1)
