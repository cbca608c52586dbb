"""The table through which `QuantizedTensor` reaches the code in `ops/` and `distributed/`.

Those modules import the class and register their handlers here, so the class imports none of them.
A key is the name of an op, such as "aten::select.int", a Python function, such as `torch.chunk`, or
a `Hook`, which the class calls directly. The handler of an op or a function takes the arguments of
the call, and may return NotImplemented to leave the call to the fallback.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

HANDLERS: dict[object, Callable[..., Any]] = {}


class Hook(Enum):
    OP_FALLBACK = auto()
    FUNCTION_FALLBACK = auto()
    BIND_LINEAR = auto()
    SET_DATA = auto()
    FSDP_PRE_ALL_GATHER = auto()
    FSDP_POST_ALL_GATHER = auto()
    DCP_SHARD = auto()
    ONNX_EXPORT = auto()
    # `TrainableWeight` reaches its code through these.
    TRAINING_OP = auto()
    TRAINING_FUNCTION = auto()
    TRAINING_SET_DATA = auto()
    TRAINING_PRE_ALL_GATHER = auto()
    TRAINING_POST_ALL_GATHER = auto()


def implements(*keys: object) -> Callable[[Handler], Handler]:
    """Registers the decorated function as the handler of each key."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(keys, handler))
        return handler

    return register


def dispatch(key: object, fallback: Hook, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the handler of `key`, or the fallback if there is no handler or it declines."""
    handler = HANDLERS.get(key)
    result = handler(*args, **kwargs) if handler else NotImplemented
    return HANDLERS[fallback](func, args, kwargs) if result is NotImplemented else result
