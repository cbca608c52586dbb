"""Decides where each buffer of a plan lives, and for how long."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import Tensor

from tsquant.runtime.graph import Buffer, Kind, Node, Size, Value
from tsquant.runtime.planning import Stretch
from tsquant.runtime.sizes import size_of


def view_of(base: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    """Returns a view that starts `offset` bytes after `base` does."""
    if dtype is base.dtype and not offset:
        return base.as_strided(shape, strides)
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    if dtype is base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


@lru_cache(4096)
def _span(shape: tuple[Size, ...], strides: tuple[Size, ...], itemsize: int) -> Size:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return size_of(sympy.expand((last + 1) * itemsize))


class Memory:
    """The lifetimes of buffers, and the slots of the arena.

    A temporary that only native steps touch lives in the arena, which is one allocation for each
    call. Temporaries of equal size share a slot if their lifetimes do not overlap. Every other
    buffer is a tensor.
    """

    def __init__(self, plan: list[Node | Stretch], outputs: list[Value]) -> None:
        self.slot_sizes: list[Size] = []
        self.slots: dict[Buffer, int] = {}
        # For each entry of the plan, the tensors that it is the first and the last to use.
        self.first_used: list[list[Buffer]] = [[] for _ in plan]
        self.last_used: list[list[Buffer]] = [[] for _ in plan]

        kept = {value.buffer for value in outputs}
        tensors = kept.union(*(each.buffers() for each in plan if isinstance(each, Node)))
        lives: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
        for place, each in enumerate(plan):
            for user in [each] if isinstance(each, Node) else each:
                for buffer in user.buffers():
                    lives[buffer].append((place, getattr(user, "level", 0)))

        free_from: dict[Size, dict[int, tuple[int, int]]] = defaultdict(dict)
        for buffer, uses in lives.items():
            if buffer.kind is not Kind.TEMPORARY:
                continue
            if buffer in tensors:
                self.first_used[uses[0][0]].append(buffer)
                self.last_used[uses[-1][0]] += [] if buffer in kept else [buffer]
                continue
            layout = buffer.layout
            size = _span(layout.shape, layout.strides, layout.dtype.itemsize)
            free = (slot for slot, end in free_from[size].items() if end < uses[0])
            slot = self.slots[buffer] = next(free, len(self.slot_sizes))
            self.slot_sizes += [size] if slot == len(self.slot_sizes) else []
            free_from[size][slot] = uses[-1]
