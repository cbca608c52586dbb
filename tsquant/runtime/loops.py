"""Fuses elementwise ops into loops, which run all their instructions on one row before the next.

A row is the last axis. Ops fuse if they have the same rows, and each row needs only itself. So any
spelling of a norm or of rotary embeddings becomes one loop, and none needs a pattern of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tsquant.kernels.cpu.ops import FLOAT_TYPES
from tsquant.runtime.elementwise import REDUCTIONS, Operation, Term, term_of
from tsquant.runtime.graph import Buffer, Kind, Layout, Node, Size, Value

# These follow kernels/cpu/native/float_backend.h.
OPERAND_TYPES = (*FLOAT_TYPES, torch.bool, torch.int32, torch.int64)
ROW_AXES, _MOST_INSTRUCTIONS = 4, 24
# One thread runs a whole row, and each row has a fixed cost. So torch is faster on a very wide row,
# and on many narrow ones.
_WIDEST, _NARROW, _MOST_NARROW_ROWS = 1 << 16, 8, 128
# Rows that do not fill whole vectors are slower, so contiguous ones are joined up to this width.
_VECTOR, _WIDEST_JOINED = 16, 4096

Shape = tuple[Size, ...]


class Access(NamedTuple):
    """How a loop walks a tensor. Strides are in bytes, and zero where the tensor is broadcast."""

    buffer: Buffer
    offset: Size
    dtype: torch.dtype
    row_strides: Shape
    column_stride: Size
    width: Size


@dataclass(eq=False, slots=True)
class Register:
    """A row of float32 that never reaches a tensor."""

    width: Size


class Instruction(NamedTuple):
    operation: Operation
    width: Size
    result: Access | Register
    sources: tuple[Access | Register | float, ...]


class Loop(NamedTuple):
    rows: Shape  # Axes of size 1 are left out.
    instructions: list[Instruction]

    def accesses(self) -> list[Access]:
        operands = (x for each in self.instructions for x in (*each.sources, each.result))
        return [each for each in operands if type(each) is Access]

    def written(self) -> set[Buffer]:
        return {each.result.buffer for each in self.instructions if type(each.result) is Access}


class _NoNativeForm(Exception):
    pass


@lru_cache(4096)
def times(*sizes: Size) -> Size:
    """Returns the product of some sizes. SymPy is slow, and a model has few distinct sizes."""
    return math.prod(sizes)


def _broadcast(layout: Layout, shape: Shape, example: Callable[[Size], int]) -> Shape:
    """Returns the strides in bytes with which a tensor covers `shape`."""
    own = zip(layout.shape, layout.strides, shape[len(shape) - len(layout.shape) :], strict=True)
    strides = [
        0 if size == 1 or example(size) < example(full) else times(stride, layout.dtype.itemsize)
        for size, stride, full in own
    ]
    return (0,) * (len(shape) - len(strides)) + tuple(strides)


def _values(term: Any) -> list[Value]:
    if type(term) is Term:
        return [value for source in term.sources for value in _values(source)]
    return [term] if type(term) is Value else []


def _reduces(term: Any) -> bool:
    return type(term) is Term and (term.operation in REDUCTIONS or any(map(_reduces, term.sources)))


def is_pointwise(node: Node) -> bool:
    return (term := term_of(node)) is not None and not _reduces(term)


def _join_rows(shape: Shape, strides: dict[Value, Shape], example: Callable[[Size], int]) -> Shape:
    """Merges the last axes while that widens a ragged row. It changes `strides` to match."""
    while (
        len(shape) > 1
        and (example(shape[-1]) % _VECTOR or type(shape[-1]) is not int)
        and shape[-1] != 1
        and example(shape[-2]) * example(shape[-1]) <= _WIDEST_JOINED
        and all(each[-2] == times(each[-1], shape[-1]) for each in strides.values())
    ):
        shape = (*shape[:-2], times(*shape[-2:]))
        strides.update({value: (*each[:-2], each[-1]) for value, each in strides.items()})
    return shape


def _lower(term: Term, result: Value, example: Callable[[Size], int]) -> Loop:
    values = _values(term)
    if result.layout.dtype not in FLOAT_TYPES:
        raise _NoNativeForm
    if any(each.layout.dtype not in OPERAND_TYPES or 0 in each.layout.shape for each in values):
        raise _NoNativeForm
    is_reduction = term.operation in REDUCTIONS
    shape = (values[0] if is_reduction else result).layout.shape or (1,)
    if is_reduction and len((layout := result.layout).shape) < len(shape):
        kept = Layout(layout.dtype, (*layout.shape, 1), (*layout.strides, 1))
        result = Value(result.buffer, kept, result.offset)
    strides = {value: _broadcast(value.layout, shape, example) for value in (*values, result)}
    if not _reduces(term):
        if len(shape) > 2 and shape[1] != 1 and strides[result][1] == result.layout.dtype.itemsize:
            # The result has its channels last, so they are the row.
            shape = (shape[0], *shape[2:], shape[1])
            strides = {value: (x[0], *x[2:], x[1]) for value, x in strides.items()}
        shape = _join_rows(shape, strides, example)
    axes = [axis for axis, size in enumerate(shape[:-1]) if size != 1]
    rows, width = tuple(shape[axis] for axis in axes), shape[-1]
    known_rows = math.prod(size for size in rows if type(size) is int)
    if len(rows) > ROW_AXES or example(width) > _WIDEST or 0 in shape:
        raise _NoNativeForm
    if example(width) < _NARROW and known_rows > _MOST_NARROW_ROWS:
        raise _NoNativeForm

    def access(value: Value) -> Access:
        own = strides[value]
        walk = tuple(own[axis] for axis in axes), own[-1], 1 if own[-1] == 0 else width
        return Access(value.buffer, value.offset, value.layout.dtype, *walk)

    instructions: list[Instruction] = []
    registers: dict[Term, Register] = {}

    def operand(source: Any) -> Access | Register | float:
        if type(source) is Value:
            return access(source)
        if type(source) in (bool, int, float):
            return float(source)
        if type(source) is not Term:
            raise _NoNativeForm  # It is a symbolic size or a complex number.
        if source not in registers:
            sources = tuple(map(operand, source.sources))
            reduces = source.operation in REDUCTIONS
            is_wide = reduces or any(getattr(each, "width", 1) != 1 for each in sources)
            read = width if is_wide else 1
            registers[source] = Register(1 if reduces else read)
            instructions.append(Instruction(source.operation, read, registers[source], sources))
        return registers[source]

    target, sources = access(result), tuple(map(operand, term.sources))
    instructions.append(Instruction(term.operation, width, target, sources))
    is_row = target.column_stride == target.dtype.itemsize or width == 1 or is_reduction
    overlaps = any(value.buffer is result.buffer and access(value) != target for value in values)
    if not is_row or overlaps or 0 in target.row_strides:
        raise _NoNativeForm
    return Loop(rows, instructions)


def _has_words(*values: Any) -> bool:
    return all(type(x) is Value and x.layout.dtype == torch.int32 for x in values)


def _as_floats(value: Value) -> Value:
    layout = Layout(torch.float32, value.layout.shape, value.layout.strides)
    return Value(value.buffer, layout, value.offset)


def loop_of(node: Node, example: Callable[[Size], int]) -> Loop | None:
    """Returns a loop that computes a node, or None if torch has to."""
    if node.is_fence or (term := term_of(node)) is None:
        return None
    result, *others = node.writes or node.results
    if result is None or any(each and each.buffer.is_read for each in others):
        return None
    if term.operation is Operation.COPY and _has_words(result, term.sources[0]):
        # A copy of float32 keeps every bit, so it serves for these too, as in a quantized KV cache.
        term, result = Term(Operation.COPY, _as_floats(term.sources[0])), _as_floats(result)
    try:
        return _lower(term, result, example)
    except _NoNativeForm:
        return None


def _is_within_row(access: Access, rows: Shape) -> bool:
    """Returns whether row i of an access is a part of row i of its buffer."""
    layout = access.buffer.layout
    if access.buffer.kind is not Kind.TEMPORARY or access.dtype != layout.dtype or not layout.shape:
        return False
    size, axes = layout.dtype.itemsize, [i for i, n in enumerate(layout.shape[:-1]) if n != 1]
    numbers = access.offset, access.width, access.column_stride, layout.shape[-1]
    return (
        all(type(number) is int for number in numbers)
        and layout.strides[-1] == 1
        and rows == tuple(layout.shape[axis] for axis in axes)
        and access.row_strides == tuple(times(layout.strides[axis], size) for axis in axes)
        and access.offset + (access.width - 1) * access.column_stride < layout.shape[-1] * size
    )


def can_fuse(first: Loop, second: Loop) -> bool:
    """Returns whether `second` may run on each row as soon as `first` has finished that row."""
    if first.rows != second.rows:
        return False
    if len(first.instructions) + len(second.instructions) > _MOST_INSTRUCTIONS:
        return False
    if not first.rows:
        return True
    earlier, later, written = (
        first.accesses(),
        second.accesses(),
        first.written() | second.written(),
    )
    for buffer in written & {each.buffer for each in earlier} & {each.buffer for each in later}:
        shared = {each for each in earlier + later if each.buffer is buffer}
        if len(shared) > 1 and not all(_is_within_row(each, first.rows) for each in shared):
            return False
    return True


def keep_in_registers(loop: Loop, is_private: Callable[[Buffer], bool]) -> Loop:
    """Replaces the tensors that only this loop uses, and always in the same way, by registers."""
    accesses: dict[Buffer, set[Access]] = {}
    for access in loop.accesses():
        accesses.setdefault(access.buffer, set()).add(access)
    registers: dict[Any, Register] = {
        only: Register(only.width)
        for buffer, (only, *others) in accesses.items()
        if not others and is_private(buffer)
    }
    instructions = [
        Instruction(
            operation, width, registers.get(result, result), tuple(map(registers.get, x, x))
        )
        for operation, width, result, x in loop.instructions
    ]
    return Loop(loop.rows, instructions)
