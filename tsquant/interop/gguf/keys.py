"""Reads an architecture's keys from a GGUF file's metadata, and checks each value."""

from collections.abc import Mapping
from typing import Any

import numpy

_MAX_COUNT = 2**31 - 1
# This is three times the widest layer of any published model.
_MAX_WIDTH = 2**18


class Keys:
    """The keys under an architecture's name, such as `llama.block_count`, without that prefix.

    It notes which keys were asked for, so that `refuse_unread` can name one that would be ignored.
    A key that has no `default` is required.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in metadata.items()
            if key.startswith(self._prefix)
        }
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a value without checking it."""
        self._unread.discard(key)
        if key not in self._values and default is None:
            raise ValueError(f"it lacks the key {self._prefix}{key}")
        return self._values.get(key, default)

    def set_default(self, key: str, value: Any) -> None:
        """Supplies the value that llama.cpp assumes for a key that older files lack."""
        self._values.setdefault(key, value)

    def invalid(self, key: str, wanted: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} is {self._values.get(key)!r:.80}, and {wanted}")

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_COUNT
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"must be a whole number from {least} to {most:,}")
        return value

    def width(self, key: str, default: int | None = None) -> int:
        return self.count(key, default, most=_MAX_WIDTH)

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number, as the shortest decimal that gives the file's float32."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:
            raise self.invalid(key, "must be a positive number")
        return float(str(numpy.float32(value)))

    def integers(self, key: str, length: int) -> list[int]:
        """Returns a list of `length` counts or flags. One value stands for as many equal ones."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value] * length
        is_valid = all(isinstance(each, int) and 0 <= each <= _MAX_WIDTH for each in values)
        if not is_valid or len(values) != length:
            raise self.invalid(key, f"must be {length} whole numbers up to {_MAX_WIDTH:,}")
        return values

    def choice(self, key: str, *allowed: Any) -> Any:
        """Returns a value that must be one of `allowed`. The first of them is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise self.invalid(key, f"can be only {' or '.join(map(repr, allowed))} in this model")
        return value

    def ignore(self, *keys: str) -> None:
        self._unread.difference_update(keys)

    def refuse_unread(self) -> None:
        if self._unread:
            raise ValueError(
                f"it has the setting {self._prefix + min(self._unread)!r:.100}, which tsquant does "
                "not know, so the model might run differently than in llama.cpp"
            )
