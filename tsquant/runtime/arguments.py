"""Splits a call's arguments into tensors and structure.

Any plain Python object counts as structure. So a KV cache needs no adapter: its tensors are inputs
of the graph, and the attributes that `forward` sets on it are set again by effects.py.
"""

import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.runtime.graph import Unreplayable, rebuild_tuple

_CONSTANTS = {type(None), type(...), bool, int, float, str, bytes, type, torch.dtype, torch.device}
_TENSORS = {Tensor, nn.Parameter}
_MOST_OBJECTS = 4096

Members = dict[Any, Any] | list[Any]


def is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or isinstance(value, type | enum.Enum)


@lru_cache(256)
def _base(kind: Any) -> Any:
    """Returns the built-in type whose instance, with a `__dict__`, holds all of an object."""
    builtin = next(
        each
        for each in kind.__mro__
        if "__dict__" not in vars(each) and each.__module__ == "builtins"
    )
    base = OrderedDict if issubclass(kind, OrderedDict) else builtin
    is_code = issubclass(kind, nn.Module | Tensor | torch.SymFloat | torch.SymBool | defaultdict)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_plain = base in (OrderedDict, dict, list) or (base is object and kind.__dictoffset__)
    if is_code or has_slots or not is_plain or kind.__new__ is not base.__new__:
        raise Unreplayable(f"its arguments or results hold a {kind.__name__}")
    return base


def members_of(value: Any) -> tuple[Members, ...]:
    kind: Any = type(value)
    if _base(kind) is object:
        return (vars(value),)
    return (value, vars(value)) if kind.__dictoffset__ else (value,)


def items_of(members: Members) -> Iterable[tuple[Any, Any]]:
    return enumerate(members) if isinstance(members, list) else _base(type(members)).items(members)


def empty_of(kind: type) -> Any:
    return _base(kind).__new__(kind)


def assign(members: Members, items: list[tuple[Any, Any]], clears: bool) -> None:
    """Sets members without calling a subclass's methods, as those ran during the recording."""
    base = _base(type(members))
    if clears:
        base.clear(members)
    if clears and base is list:
        list.extend(members, [value for _, value in items])  # type: ignore[arg-type]
    else:
        for key, value in items:
            base.__setitem__(members, key, value)


class Arguments:
    """One call. Calls of equal `form` and `numbers` differ only in their `leaves`."""

    def __init__(self, args: Any, kwargs: dict[str, Any], counters: frozenset[str]) -> None:
        """`counters` names the attributes, such as a cache's length, whose ints are leaves."""
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        self.has_aliases = False  # It is set if a tensor or an object occurs twice.
        self._counters = counters
        self._places: dict[Any, int] = {}  # By id, or for a counter by its owner's id and its name.
        self._form: list[Any] = [len(args), *kwargs, torch.get_default_dtype()]
        numbers, others = [], []
        for value in (*args, *kwargs.values()):
            if (kind := type(value)) is int or kind is float:
                numbers.append(value)
                value = kind
            elif kind in _TENSORS and value.is_nested:
                raise Unreplayable("it takes a nested tensor")
            elif kind in _TENSORS:
                self._form += value.dtype, *[size > 1 for size in value.shape]
            others.append(value)
        self._add(others, enumerate(others))
        self.form, self.numbers = tuple(self._form), tuple(numbers)

    def _add(self, owner: Any, items: Iterable[tuple[Any, Any]]) -> None:
        form, places, leaves = self._form, self._places, self.leaves
        for name, value in items:
            form.append(kind := type(value))
            if kind is int and name in self._counters and value > 1:
                places[id(owner), name] = len(leaves)
                leaves.append(value)
                form.append(None)
            elif kind in _CONSTANTS:
                form.append(value)
            elif id(value) in places:
                form.append((places[id(value)],))
                self.has_aliases = True
            elif kind in _TENSORS:
                places[id(value)] = len(leaves)
                leaves.append(value)
            elif isinstance(value, tuple):
                form.append(len(value))
                self._add(value, enumerate(value))
            elif is_constant(value):
                form.append(value)
            else:
                self._add_object(value)

    def _add_object(self, value: Any) -> None:
        if len(self.objects) == _MOST_OBJECTS:
            raise Unreplayable(f"its arguments hold more than {_MOST_OBJECTS} objects")
        self._places[id(value)] = len(self.objects)
        self.objects.append(value)
        for members in members_of(value):
            if type(members) is dict:
                self._form.append(tuple(members))
                self._add(members, members.items())
            else:
                items = list(items_of(members))
                self._form.append(tuple(key for key, _ in items))
                self._add(members, items)

    def is_state(self) -> list[bool]:
        """Returns for each leaf whether it is a member of an object, and not an argument itself."""
        given = {id(value) for value in (*self.args, *self.kwargs.values())}
        return [id(leaf) not in given for leaf in self.leaves]


class StandIn:
    """A copy of a call's arguments with other leaves, on which `forward` is recorded."""

    def __init__(self, call: Arguments, leaf: Callable[[int], Any]) -> None:
        self._places = call._places
        self.leaves = [leaf(index) for index in range(len(call.leaves))]
        self.objects = [empty_of(type(each)) for each in call.objects]
        for original, copy in zip(call.objects, self.objects, strict=True):
            for old, new in zip(members_of(original), members_of(copy), strict=True):
                items = [(key, self._copy(x, (id(old), key))) for key, x in items_of(old)]
                assign(new, items, clears=True)
        self.args = self._copy(call.args)
        self.kwargs = {name: self._copy(value) for name, value in call.kwargs.items()}
        self.before = [[dict(items_of(each)) for each in members_of(copy)] for copy in self.objects]

    def _copy(self, value: Any, place: Any = None) -> Any:
        if place in self._places:
            return self.leaves[self._places[place]]
        if isinstance(value, tuple):
            return rebuild_tuple(type(value), list(map(self._copy, value)))
        if is_constant(value):
            return value
        return (self.leaves if type(value) in _TENSORS else self.objects)[self._places[id(value)]]
