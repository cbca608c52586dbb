"""Writes native steps as the words that kernels/cpu/native/replay.h describes."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from tsquant.kernels.cpu import ops
from tsquant.runtime.graph import Buffer, Node, Size, Value
from tsquant.runtime.loops import OPERAND_TYPES, ROW_AXES, Access, Loop, Register, times
from tsquant.runtime.planning import Stretch

_LINEAR, _ATTENTION, _LOOP, _LOOKUP, _QUANTIZE = range(5)
_REGISTER = len(OPERAND_TYPES)


class Encoder:
    """Collects the words, and the table of numbers that they refer to."""

    def __init__(self, base_of: Callable[[Buffer], int]) -> None:
        """`base_of` gives the entry of the table that holds a buffer's address."""
        self.words = array("i")
        self.table = array("q")
        self.symbolic: dict[Size, int] = {}  # The entries that depend on the sizes of a call.
        self.scalars: dict[bytes, ctypes.c_float] = {}  # The table holds their addresses.
        self._constants: dict[int, int] = {}
        self._base_of = base_of

    def new_entry(self, number: int = 0) -> int:
        self.table.append(number)
        return len(self.table) - 1

    def number(self, size: Size) -> int:
        is_constant = type(size) is int
        entries = self._constants if is_constant else self.symbolic
        if size not in entries:
            entries[size] = self.new_entry(size if is_constant else 0)
        return entries[size]

    def _numbers(self, *sizes: Size) -> Iterable[int]:
        return map(self.number, sizes)

    def _address(self, value: Value | Access | None) -> Iterable[int]:
        if value is None or (type(value) is Value and 0 in value.layout.shape):
            return self._numbers(0, 0)
        return self._base_of(value.buffer), self.number(value.offset)

    def _linear(self, nodes: list[Node]) -> tuple[Size, list[int]]:
        input, columns = nodes[0].args[0], nodes[0].args[8]
        rows = times(*input.layout.shape[:-1])
        words = [*self._address(input), ops.FLOAT_TYPES.index(input.layout.dtype), len(nodes)]
        words += self._numbers(rows, columns)
        for node in nodes:
            words += self._numbers(*node.args[6:8])
            for tensor in (*node.args[1:6], (*node.args, None)[9], node.results[0]):
                words += self._address(tensor)
        return times(rows, columns, sum(node.args[7] for node in nodes)), words

    def _lookup(self, node: Node) -> tuple[Size, list[int]]:
        indices, packed, float_type, levels, *layout = node.args
        count, tensors = times(*indices.layout.shape), (indices, packed, levels, node.results[0])
        words = [word for tensor in tensors for word in self._address(tensor)]
        return times(count, layout[2]), [*words, float_type, *self._numbers(count, *layout)]

    def _heads(self, value: Value | None) -> list[int]:
        if value is None:
            return list(self._numbers(0, 0, 0, 0, 0))
        layout = value.layout
        axes = zip(layout.shape[:3], layout.strides, strict=False)
        strides = (0 if size == 1 else times(step, layout.dtype.itemsize) for size, step in axes)
        return [*self._address(value), *self._numbers(*strides)]

    def _attention(self, node: Node) -> tuple[Size, list[int]]:
        query, key, value, mask, scale, is_causal = node.args[:6]
        sinks, softcap, key_bits, value_bits, width = ops.attention_options(node.args[7:])
        batch, heads, tokens, key_width = query.layout.shape
        _, key_heads, length, stored_width = value.layout.shape
        value_width = width or stored_width
        is_bias = mask and mask.layout.dtype == query.layout.dtype
        tensors = query, key, value, *((None, mask) if is_bias else (mask, None))
        words = [word for tensor in tensors for word in self._heads(tensor)]
        words += self._address(node.results[0])
        words += self._numbers(batch, key_heads, heads // key_heads, tokens, length)
        words += self._numbers(key_width, value_width)
        words += ops.FLOAT_TYPES.index(query.layout.dtype), is_causal
        words += struct.unpack("2i", struct.pack("2f", scale, softcap))
        words += *self._address(sinks), key_bits, value_bits
        return times(batch, heads, tokens, length, key_width + value_width), words

    def _quantize(self, node: Node) -> tuple[Size, list[int]]:
        heads, bits, _ = node.args
        words = [*self._heads(heads), *self._address(node.results[0])]
        words += (
            *self._numbers(*heads.layout.shape),
            ops.FLOAT_TYPES.index(heads.layout.dtype),
            bits,
        )
        return times(*heads.layout.shape), words

    def _operand(self, operand: Any, registers: list[Register]) -> list[int]:
        padding = [0] * ROW_AXES
        if type(operand) is Access:
            strides = (*padding, *operand.row_strides, operand.column_stride)[-1 - ROW_AXES :]
            kind, address = OPERAND_TYPES.index(operand.dtype), self._address(operand)
        elif type(operand) is Register:
            strides = (*padding, 0 if operand.width == 1 else ctypes.sizeof(ctypes.c_float))
            kind, address = _REGISTER, (len(registers), 0)
            registers.append(operand)
        else:
            scalar = self.scalars.setdefault(operand, ctypes.c_float.from_buffer_copy(operand))
            kind, address, strides = 0, self._numbers(ctypes.addressof(scalar), 0), (*padding, 0)
        return [kind, *address, *self._numbers(*strides)]

    def _loop(self, loop: Loop) -> tuple[Size, list[int]]:
        operands: dict[Any, int] = {}
        instructions: list[int] = []
        for operation, width, result, sources in loop.instructions:
            # Scalars are told apart by their bytes, as 0.0 equals -0.0.
            keys = (bytes(ctypes.c_float(x)) if type(x) is float else x for x in (result, *sources))
            indices = [operands.setdefault(key, len(operands)) for key in keys]
            instructions += operation, self.number(width), *(*indices, -1, -1)[:4]
        registers: list[Register] = []
        records = [word for operand in operands for word in self._operand(operand, registers)]
        words = list(self._numbers(*(*[1] * ROW_AXES, *loop.rows)[-ROW_AXES:]))
        words += len(registers), len(operands), len(loop.instructions), *records, *instructions
        return times(*loop.rows, sum(each.width for each in loop.instructions)), words

    def add(self, stretch: Stretch) -> tuple[int, int]:
        """Appends a stretch, and returns the range of its words."""
        begin, level = len(self.words), 0
        for step in stretch:
            if step.loop:
                kind, (size, words) = _LOOP, self._loop(step.loop)
            elif step.nodes[0].op is ops.linear:
                kind, (size, words) = _LINEAR, self._linear(step.nodes)
            elif step.nodes[0].op is ops.lookup:
                kind, (size, words) = _LOOKUP, self._lookup(step.nodes[0])
            elif step.nodes[0].op is ops.quantize_heads:
                kind, (size, words) = _QUANTIZE, self._quantize(step.nodes[0])
            else:
                kind, (size, words) = _ATTENTION, self._attention(step.nodes[0])
            self.words.extend([kind, 4 + len(words), step.level > level, self.number(size), *words])
            level = step.level
        return begin, len(self.words)
