"""The types of a recorded graph. A view is not an op here, but another `Value` of its buffer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

Size = Any  # An int, or a SymPy expression in the sizes of the call's inputs.


class Unreplayable(Exception):
    """A call cannot be replayed. The message is the reason, as in "it has a forward hook"."""

    def __init__(self, reason: str | None, within: Iterable[type] = ()) -> None:
        super().__init__(reason)
        self.within = frozenset(within)  # The classes of inner modules that share the reason.


@dataclass(eq=False, slots=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Kind(Enum):
    TEMPORARY = auto()  # It is the result of an op.
    CONSTANT = auto()  # It was computed from no input or weight, and so only once.
    WEIGHT = auto()  # It existed before the call, and is no argument.
    INPUT = auto()
    GROWN = auto()  # It is an input with more rows appended, as a KV cache is. See growth.py.


@dataclass(eq=False, slots=True)
class Buffer:
    """A storage. `layout` is that of the tensor that first had it."""

    kind: Kind
    layout: Layout
    tensor: Tensor | None = None  # All the memory of a constant or a weight.
    leaf: int = -1  # The position of an input among the leaves of the arguments.
    is_read: bool = False
    is_written: bool = False


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in the graph. `offset` is in bytes."""

    buffer: Buffer
    layout: Layout
    offset: Size = 0

    @property
    def is_whole(self) -> bool:
        return self.layout is self.buffer.layout and self.offset == 0


@dataclass(eq=False, slots=True)
class Node:
    """One op. Its arguments hold a `Value` for each tensor and a `Size` for each symbolic int."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value | None]  # The new tensors, in order. Any other result is None.
    writes: list[Value] = field(default_factory=list)  # The arguments that it changes in place.
    # If set, the op runs in torch even if its results are unused, and no op moves across it.
    is_fence: bool = False
    reads: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = leaves_of((self.args, self.kwargs), Value)

    def mapped(self, function: Callable[[Any], Any]) -> "Node":
        """Returns a copy, with `function` applied to each argument and result."""
        args, kwargs, results, writes = map_leaves(
            function, (self.args, self.kwargs, self.results, self.writes)
        )
        return Node(self.op, args, kwargs, results, writes, self.is_fence)

    def changed_buffers(self) -> list[Buffer]:
        return [value.buffer for value in (*self.results, *self.writes) if value]

    def buffers(self) -> list[Buffer]:
        return [value.buffer for value in (*self.reads, *self.results) if value]


def op_name(node: Node) -> str | None:
    """Returns the name of an ATen op, or of its pure form if it is in place."""
    is_aten = getattr(node.op, "namespace", None) == "aten"
    return node.op.overloadpacket.__name__.removesuffix("_") if is_aten else None


def is_same_view(first: Any, second: Value) -> bool:
    """Tells whether an argument is a value with the elements of `second`, in the same order."""
    if type(first) is not Value or (first.buffer, first.offset) != (second.buffer, second.offset):
        return False
    ours, theirs = first.layout, second.layout
    return (ours.dtype, ours.shape, ours.strides) == (theirs.dtype, theirs.shape, theirs.strides)


def rebuild_tuple(kind: Any, items: list[Any]) -> Any:
    """Returns a tuple or a list of this kind, without calling a Python subclass's constructor."""
    is_native = kind is torch.Size or hasattr(kind, "n_fields") or issubclass(kind, list)
    return kind(items) if is_native else tuple.__new__(kind, items)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to everything within nested tuples, lists, dicts and slices."""
    if isinstance(value, tuple | list):
        return rebuild_tuple(type(value), [map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves_of(value: Any, kind: Any) -> list[Any]:
    """Returns the instances of `kind` within nested tuples, lists and dicts."""
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves_of(item, kind)]
    if type(value) is dict:
        return leaves_of(list(value.values()), kind)
    return [value] if isinstance(value, kind) else []


def contiguous_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    strides: list[Size] = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * (size or 1))
    return tuple(strides[: len(shape)])
