"""Builds a call's result, and repeats its changes to its arguments, from a program's outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.runtime.arguments import (
    Arguments,
    StandIn,
    assign,
    empty_of,
    is_constant,
    items_of,
    members_of,
)
from tsquant.runtime.graph import rebuild_tuple


class _Assignment(NamedTuple):
    target: int
    part: int  # Which of the target's `members_of` is set.
    items: list[tuple[Any, int]]
    clears: bool


class Effects:
    """What a recorded call does besides computing tensors.

    Every value is an index into a pool. That holds the call's leaves and objects, then what the
    makers give, and last the outputs in reverse, so that output 0 has index -1, output 1 has -2,
    and so on.
    """

    def __init__(self, stand_in: StandIn, result: Any, output_of: Callable[[Any], Any]) -> None:
        """`output_of` gives the graph's output for a tensor or a SymInt, or None to keep it."""
        self.outputs: list[Any] = []
        self.counters: set[str] = set()  # The names of the int attributes that the call changed.
        self._makers: list[Callable[[list[Any]], Any]] = []
        self._new: list[_Assignment] = []  # These fill in the objects that the call makes.
        self._changes: list[_Assignment] = []
        self._output_of, self._given = output_of, len(stand_in.leaves + stand_in.objects)
        self._indices = {id(x): i for i, x in enumerate(stand_in.leaves + stand_in.objects)}

        self._result = self._index_of(result)
        returned = len(self.outputs)
        replaced: list[tuple[int, int]] = []
        for copy, before in zip(stand_in.objects, stand_in.before, strict=True):
            for part, (members, old) in enumerate(zip(members_of(copy), before, strict=True)):
                new = dict(items_of(members))
                changed = {k: x for k, x in new.items() if k not in old or x is not old[k]}
                numbers = (k for k, x in changed.items() if type(x) in (int, torch.SymInt))
                self.counters.update(key for key in numbers if type(key) is str)
                if (clears := list(old) != list(new)) or changed:
                    self._changes.append(
                        self._assignment(copy, part, new if clears else changed, clears)
                    )
                    replaced += [
                        (self._indices.get(id(old.get(key)), self._given), -1 - index)
                        for key, index in self._changes[-1].items
                    ]
        # If the call only replaces leaves by outputs of their own, this maps each to its output.
        self.feedback: dict[int, int] | None = dict(replaced)
        if (
            any(each.clears for each in self._changes)
            or any(leaf >= len(stand_in.leaves) or output < returned for leaf, output in replaced)
            or len({output for _, output in replaced}) < len(replaced)
        ):
            self.feedback = None
        del self._output_of, self._indices

    def _assignment(self, target: Any, part: int, members: Any, clears: bool) -> _Assignment:
        items = [(key, self._index_of(value)) for key, value in members.items()]
        return _Assignment(self._indices[id(target)], part, items, clears)

    def _made(self, value: Any, maker: Callable[[list[Any]], Any]) -> int:
        self._makers.append(maker)
        return self._indices.setdefault(id(value), self._given + len(self._makers) - 1)

    def _index_of(self, value: Any) -> int:
        if id(value) in self._indices:
            return self._indices[id(value)]
        kind = type(value)
        if isinstance(value, tuple):
            parts = list(map(self._index_of, value))
            return self._made(value, lambda pool: rebuild_tuple(kind, [pool[i] for i in parts]))
        is_traced = isinstance(value, Tensor | torch.SymInt)
        if is_traced and (output := self._output_of(value)) is not None:
            self.outputs.append(output)
            return self._indices.setdefault(id(value), -len(self.outputs))
        if is_traced or is_constant(value):
            return self._made(value, lambda _: value)
        index = self._made(value, lambda _: empty_of(kind))
        for part, members in enumerate(members_of(value)):
            self._new.append(self._assignment(value, part, dict(items_of(members)), clears=True))
        return index

    def apply(self, call: Arguments, outputs: list[Any], changes_arguments: bool = True) -> Any:
        """Returns the call's result."""
        pool = [*call.leaves, *call.objects, *self._makers, *reversed(outputs)]
        for index, make in enumerate(self._makers, self._given):
            pool[index] = make(pool)
        for target, part, items, clears in self._new + self._changes * changes_arguments:
            members = members_of(pool[target])[part]
            if clears or type(members) is not dict:
                assign(members, [(key, pool[index]) for key, index in items], clears)
            else:
                for key, index in items:
                    members[key] = pool[index]
        return pool[self._result]
