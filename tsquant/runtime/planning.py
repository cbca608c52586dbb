"""Orders a graph's nodes into native stretches, with torch calls between them.

Within a stretch, each step has a level, and needs only steps of lower levels. Threads wait for each
other only between levels. Steps of one level are joined where they can be.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from tsquant.kernels.cpu import ops
from tsquant.runtime.graph import Buffer, Kind, Node, Value, contiguous_strides
from tsquant.runtime.loops import Loop, can_fuse, keep_in_registers, loop_of
from tsquant.runtime.sizes import Sizes

_MOST_JOINED_PRODUCTS = 4  # This follows kernels/cpu/native/replay.h.
# A torch call may move ahead of a stretch, to keep it whole, if it makes at most so many values.
_MOST_MOVED_VALUES = 1 << 16


@dataclass(eq=False, slots=True)
class Step:
    """Native work: a loop, one call of a kernel, or products that share their input."""

    nodes: list[Node]
    loop: Loop | None
    level: int

    def buffers(self) -> set[Buffer]:
        if self.loop:
            return {access.buffer for access in self.loop.accesses()}
        return {buffer for node in self.nodes for buffer in node.buffers()}


Stretch = list[Step]


class _Uses:
    """Remembers which steps have read and changed each buffer."""

    def __init__(self) -> None:
        self._readers: dict[Buffer, list[Step]] = defaultdict(list)
        self._writers: dict[Buffer, list[Step]] = defaultdict(list)

    def add(self, node: Node, step: Step) -> None:
        for value in node.reads:
            self._readers[value.buffer].append(step)
        for buffer in node.changed_buffers():
            self._writers[buffer].append(step)

    def before(self, node: Node) -> set[Step]:
        """Returns the steps that must finish before a node starts."""
        steps = {step for buffer in node.buffers() for step in self._writers.get(buffer, ())}
        return steps.union(*(self._readers.get(buffer, ()) for buffer in node.changed_buffers()))


def _is_contiguous(value: Value) -> bool:
    layout = value.layout
    wanted = zip(layout.shape, layout.strides, contiguous_strides(layout.shape), strict=True)
    return all(size == 1 or actual == stride for size, actual, stride in wanted)


def _is_native_kernel(node: Node) -> bool:
    if node.op is ops.linear:
        input, _, bias = node.args[:3]
        has_bias_of_its_type = bias is None or bias.layout.dtype == input.layout.dtype
        return has_bias_of_its_type and all(map(_is_contiguous, node.reads))
    if node.op is ops.lookup:
        return node.args[0].layout.dtype == torch.int64 and all(map(_is_contiguous, node.reads))
    if node.op in (ops.attention, ops.quantize_heads):
        return all(x.layout.strides[-1] == 1 for x in node.reads)
    return False


def _share_input(first: Node, second: Node) -> bool:
    """Returns whether two nodes are products of one input."""

    def key(node: Node) -> tuple[object, ...]:
        input = node.args[0]
        return input.buffer, input.offset, input.layout.shape, input.layout.dtype

    return first.op is second.op is ops.linear and key(first) == key(second)


class _Planner:
    """Adds nodes in order. The open stretch has torch calls before it, and others after it."""

    def __init__(self, sizes: Sizes) -> None:
        self.plan: list[Node | Stretch] = []
        self._sizes = sizes
        self._open_stretch()

    def _open_stretch(self) -> None:
        self._levels: list[list[Step]] = []
        self._native_uses, self._later_uses = _Uses(), _Uses()
        self._after: list[Node] = []
        self._is_fenced = False

    def close_stretch(self) -> None:
        if stretch := [step for level in self._levels for step in level]:
            self.plan.append(stretch)
        self.plan += self._after
        self._open_stretch()

    def add(self, node: Node) -> None:
        loop = loop_of(node, self._sizes.example)
        if loop or _is_native_kernel(node):
            if self._is_fenced or self._later_uses.before(node):
                self.close_stretch()
            self._native_uses.add(node, self._step_for(node, loop))
        elif not self._levels or self._can_move_ahead(node):
            self.plan.append(node)
        else:
            self._after.append(node)
            self._later_uses.add(node, Step([node], None, 0))
            self._is_fenced |= node.is_fence

    def _can_move_ahead(self, node: Node) -> bool:
        shapes = (value.layout.shape for value in node.results if value)
        return (
            not (node.is_fence or self._is_fenced)
            and not (self._native_uses.before(node) or self._later_uses.before(node))
            and sum(math.prod(map(self._sizes.example, x)) for x in shapes) <= _MOST_MOVED_VALUES
        )

    def _step_for(self, node: Node, loop: Loop | None) -> Step:
        """Puts a node into the earliest step that can take it, or else into a new one."""
        needed = self._native_uses.before(node)
        level = max((step.level + 1 for step in needed), default=0)
        if level == len(self._levels):
            self._levels.append([])
        latest = [step for step in needed if step.level == level - 1]
        # A loop can also join the one step that it waits for.
        for step in (*(latest if loop and len(latest) == 1 else ()), *self._levels[level][-4:]):
            if loop and step.loop and can_fuse(step.loop, loop):
                step.loop.instructions.extend(loop.instructions)
            elif len(step.nodes) >= _MOST_JOINED_PRODUCTS or not _share_input(step.nodes[0], node):
                continue
            step.nodes.append(node)
            return step
        self._levels[level].append(step := Step([node], loop, level))
        return step


def _narrows(node: Node) -> bool:
    """Returns whether a node asks for rounding, which a register of float32 would leave out."""
    is_cast = node.op is torch.ops.aten._to_copy.default
    return is_cast and node.kwargs.get("dtype") in (torch.bfloat16, torch.float16)


def plan(nodes: list[Node], outputs: list[Value], sizes: Sizes) -> list[Node | Stretch]:
    """Returns torch calls and native stretches, in the order in which they run."""
    planner = _Planner(sizes)
    for node in nodes:
        planner.add(node)
    planner.close_stretch()

    steps = [step for each in planner.plan if isinstance(each, list) for step in each]
    users: dict[Buffer, int] = defaultdict(int)
    for buffers in (
        *(step.buffers() for step in steps),
        *(each.buffers() for each in planner.plan if isinstance(each, Node)),
        [value.buffer for value in outputs],
        [buffer for node in nodes if _narrows(node) for buffer in node.changed_buffers()],
    ):
        for buffer in buffers:
            users[buffer] += 1
    for step in steps:
        if step.loop:
            step.loop = keep_in_registers(
                step.loop, lambda buffer: buffer.kind is Kind.TEMPORARY and users[buffer] == 1
            )
    return planner.plan
