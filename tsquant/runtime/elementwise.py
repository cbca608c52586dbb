"""Spells ATen's elementwise ops, norms and softmax in the few operations that a native loop has."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from tsquant.runtime.graph import Node, Value, op_name

# kernels/cpu/native/float_backend.h lists these in the same order.
Operation = IntEnum(
    "Operation",
    "COPY ABS SQRT EXP TANH SIGMOID SILU GELU GELU_TANH SIN COS "
    "ADD SUB MUL DIV MAXIMUM MINIMUM WHERE SUM MEAN AMAX",
    start=0,
)
REDUCTIONS = (Operation.SUM, Operation.MEAN, Operation.AMAX)


class Term:
    """An operation on values, numbers and other terms. A reduction runs along the last axis."""

    def __init__(self, operation: Operation, *sources: Any) -> None:
        self.operation, self.sources = operation, sources


_copy = partial(Term, Operation.COPY)
_plus = partial(Term, Operation.ADD)
_minus = partial(Term, Operation.SUB)
_times = partial(Term, Operation.MUL)
_over = partial(Term, Operation.DIV)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else _times(x, factor)


def _rsqrt(x: Any) -> Term:
    return _over(1, Term(Operation.SQRT, x))


def _power(x: Value, exponent: Any) -> Term | None:
    square = _times(x, x)
    return {2: square, 3: _times(square, x), -0.5: _rsqrt(x)}.get(exponent)


def _gelu(x: Value, approximate: str = "none") -> Term:
    return Term(Operation.GELU if approximate == "none" else Operation.GELU_TANH, x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else Term(Operation.MAXIMUM, x, min)
    return x if max is None else Term(Operation.MINIMUM, x, max)


def _is_last(x: Value, axes: Any) -> bool:
    return bool(x.layout.shape) and list(axes or ()) in ([-1], [len(x.layout.shape) - 1])


def _reduce(
    operation: Operation, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Term | None:
    return Term(operation, x) if _is_last(x, dim) else None


def _softmax(x: Value, dim: int, half_to_float: bool) -> Term | None:
    powers = Term(Operation.EXP, _minus(x, Term(Operation.AMAX, x)))
    return _times(powers, _over(1, Term(Operation.SUM, powers))) if _is_last(x, [dim]) else None


def _layer_norm(x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Term | None:
    centred = _minus(x, Term(Operation.MEAN, x))
    term = _times(centred, _rsqrt(_plus(Term(Operation.MEAN, _times(centred, centred)), eps)))
    term = term if weight is None else _times(term, weight)
    return None if len(shape) > 1 else term if bias is None else _plus(term, bias)


_FORMULAS: dict[str, Callable[..., Term | None]] = {
    **{name: partial(Term, Operation[name.upper()]) for name in ("abs", "sqrt", "exp", "tanh")},
    **{name: partial(Term, Operation[name.upper()]) for name in ("sigmoid", "silu", "sin", "cos")},
    **{name: partial(Term, Operation[name.upper()]) for name in ("mul", "maximum", "minimum")},
    **dict.fromkeys(("clone", "_to_copy"), lambda x, **options: _copy(x)),
    "copy": lambda old, new, non_blocking=False: _copy(new),
    "add": lambda x, y, alpha=1: _plus(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: _minus(x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: _minus(y, _scaled(x, alpha)),
    "div": lambda x, y, rounding_mode=None: None if rounding_mode else _over(x, y),
    "neg": lambda x: _times(x, -1),
    "reciprocal": partial(_over, 1),
    "rsqrt": _rsqrt,
    "pow": _power,
    "gelu": _gelu,
    "relu": partial(_clamp, min=0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "where": partial(Term, Operation.WHERE),
    "masked_fill": lambda x, mask, value: Term(Operation.WHERE, mask, value, x),
    "sum": partial(_reduce, Operation.SUM),
    "mean": partial(_reduce, Operation.MEAN),
    "amax": partial(_reduce, Operation.AMAX),
    "_softmax": _softmax,
    "native_layer_norm": _layer_norm,
}


def term_of(node: Node) -> Term | None:
    """Returns the formula for a node's first result, or None if it has none."""
    formula = None if "out" in node.kwargs else _FORMULAS.get(op_name(node) or "")
    return formula(*node.args, **node.kwargs) if formula else None
