"""The tables from torch's ops and functions to their handlers."""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

FALLBACK = "*"
# Keyed by qualified name, so that another library's op needs no import.
HANDLERS: dict[str, Callable[..., Any]] = {}
OVERRIDES: dict[Any, Callable[..., Any]] = {}


def implements(*names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for ops such as "aten::select.int".

    It takes the op's own arguments. If it returns NotImplemented, the fallback runs.
    """

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def overrides(function: Any) -> Callable[[Handler], Handler]:
    """Registers a handler for a Python function such as `torch.chunk`, ahead of the dispatcher.

    It takes the function's own arguments. If it returns NotImplemented, the function runs.
    """

    def register(handler: Handler) -> Handler:
        OVERRIDES[function] = handler
        return handler

    return register


def dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(op.name())
    result = handler(*args, **kwargs) if handler else NotImplemented
    return HANDLERS[FALLBACK](op, args, kwargs) if result is NotImplemented else result
