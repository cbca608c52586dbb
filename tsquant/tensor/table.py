"""The table from torch's ops to their handlers."""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

FALLBACK = "*"
# Keyed by qualified name, so that another library's op needs no import.
_handlers: dict[str, Callable[..., Any]] = {}


def implements(*names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for ops such as "aten::select.int".

    It takes the op's own arguments. If it returns NotImplemented, the fallback runs.
    """

    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(names, handler))
        return handler

    return register


def dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = _handlers.get(op.name())
    result = handler(*args, **kwargs) if handler else NotImplemented
    return _handlers[FALLBACK](op, args, kwargs) if result is NotImplemented else result
