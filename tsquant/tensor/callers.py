"""Calls to which torch.distributed needs another answer than anyone else.

FSDP makes room for a shard with `weight.new_zeros`, and DTensor with `empty_like`. Models use the
same calls for activations, which must be float. Nothing but the caller tells the two apart.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from tsquant.tensor.table import Handler

FSDP = "torch.distributed.fsdp._fully_shard."
DTENSOR = "torch.distributed.tensor."

ANSWERS: dict[Any, dict[str, Callable[..., Any]]] = {}
# These only pass a call on.
_RELAYS = ("tsquant.tensor.", "torch.overrides", "torch.nn.functional")


def answers(caller: str, function: Any) -> Callable[[Handler], Handler]:
    """Registers a handler for a package's calls. It may return NotImplemented."""

    def register(handler: Handler) -> Handler:
        ANSWERS.setdefault(function, {})[caller] = handler
        return handler

    return register


def calling_modules() -> Iterator[str]:
    """The innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_RELAYS) and frame.f_code.co_name != "__torch_function__":
            yield module
        frame = frame.f_back


def answer(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return NotImplemented
    module = next(calling_modules(), "")
    for caller, handler in ANSWERS[function].items():
        if module.startswith(caller):
            return handler(*args, **kwargs)
    return NotImplemented
