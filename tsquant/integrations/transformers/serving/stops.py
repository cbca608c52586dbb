"""Leaves a stop sequence out of the answer, as OpenAI's API does, unlike Transformers' server."""

from collections.abc import Sequence
from typing import Any


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class StoppingQueue:
    """Stands in front of a stream's queue, and holds back text that may begin a stop sequence."""

    def __init__(self, queue: Any, stops: Sequence[str]) -> None:
        self._queue, self._stops = queue, stops
        self._held: Any = ""
        self._has_stopped = False

    def _release(self, length: int) -> None:
        kind, text = type(self._held), self._held  # The kind tells reasoning from the answer.
        self._held = kind(text[length:])
        if text[:length]:
            self._queue.put_nowait(kind(text[:length]))

    def put_nowait(self, item: Any) -> None:
        """Takes text, a tool call, or None at the end."""
        if type(item) is not type(self._held):
            self._release(len(self._held))
        if not isinstance(item, str):
            self._queue.put_nowait(item)
        elif not self._has_stopped:
            text = self._held + item
            self._held = type(item)(before_stop(text, self._stops))
            self._has_stopped = self._held != text
            starts = (
                i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)
            )
            self._release(len(text) if self._has_stopped else next(starts, len(text)))
