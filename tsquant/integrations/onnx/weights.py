"""Writes a stored weight with ONNX ops: MatMulNBits for integers, and standard ops for the rest.

The file holds the stored components. A runtime computes the rest once, as it loads the file.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tsquant.formats import Components, StoredWeight, component_specs
from tsquant.formats.codec import (
    decode_pairs,
    factors_by_group,
    group_parameters,
    level_table,
    rotate,
)
from tsquant.formats.format import ROTATION_WIDTH
from tsquant.formats.scales import decode_scales, from_e4m3
from tsquant.formats.stored import SUPER_COMPONENTS


def constant(make: Callable[[], Tensor]) -> Tensor:
    """Computes a tensor outside the trace, so that it becomes an initializer of the graph."""
    with _disable_current_modes():
        return make()


def _kept_small(stored: Tensor) -> Tensor:
    """Returns a constant in a form that keeps the exporter from storing what is computed from it.

    The exporter folds nothing that follows from a ConstantOfShape, while a runtime does.
    """
    one = constant(lambda: torch.ones(1, dtype=torch.int64))
    zero = torch.onnx.ops.symbolic("ConstantOfShape", [one], dtype=torch.float32, shape=[1])
    if stored.dtype == torch.bfloat16:  # ONNX Runtime cannot expand this type.
        return stored.float() + zero
    inputs = [stored, zero.long() + 1]
    return torch.onnx.ops.symbolic("Expand", inputs, dtype=stored.dtype, shape=stored.shape)


def _look_up(table: Callable[..., Tensor], codes: Tensor) -> Tensor:
    """Applies a function of a byte, through its 256 values."""
    return constant(lambda: table(torch.arange(256, dtype=torch.uint8)))[codes.long()]


def _rotated(values: Tensor) -> Tensor:
    whole = values.shape[-1] - values.shape[-1] % ROTATION_WIDTH
    matrix = constant(lambda: rotate(torch.eye(ROTATION_WIDTH)))
    runs = values[..., :whole].unflatten(-1, (-1, ROTATION_WIDTH)) @ matrix
    return torch.cat([runs.flatten(-2), values[..., whole:]], -1) if whole else values


class GraphWeight:
    """A matrix, a stack of experts or a convolution's filters, as constants of the graph."""

    def __init__(self, stored: StoredWeight) -> None:
        self._stored, self.format = stored, stored.format
        self._columns, format = stored.matrix_shape[-1], stored.format
        # MatMulNBits takes blocks of 16 to 256 codes, each of 4 or 8 bits.
        self._block = 32 if format.group_size == "row" else math.gcd(format.group_size, 256)
        self._bits = 4 if format.bits <= 4 else 8
        # Each component enters the graph once, so the file holds it once however often it is used.
        parts = dict(stored.components)
        self._blocks: Tensor | None = None
        if format.element == "int" and format.bits == self._bits:
            data, width = parts.pop("qdata"), self._block * self._bits // 8
            data = constant(
                lambda: F.pad(data, (0, -data.shape[-1] % width)).unflatten(-1, (-1, width))
            )
            self._blocks = torch.onnx.ops.symbolic(
                "Identity", [data], dtype=data.dtype, shape=data.shape
            )
        self._parts = {name: _kept_small(part) for name, part in parts.items()}
        if self._blocks is not None:
            self._parts["qdata"] = _kept_small(self._blocks).flatten(-2)

    def _rows(self, rows: Tensor) -> Components:
        specs = component_specs(self.format, self._stored.matrix_shape)
        parts = self._parts.items()
        return {name: x.index_select(0, rows) if specs[name].axes[0] else x for name, x in parts}

    def _codes(self, qdata: Tensor) -> Tensor:
        """Unpacks the bytes of each row to int32 codes. A code may lie in two bytes."""
        bits, data = self.format.bits, qdata.int()
        if bits == 8:
            return data[..., : self._columns]
        # Eight codes fill `bits` whole bytes.
        data = F.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
        first = constant(lambda: torch.arange(8) * bits // 8)
        second = constant(lambda: (first + 1).clamp(max=bits - 1))
        shifts = constant(lambda: 2 ** (torch.arange(8, dtype=torch.int32) * bits % 8))
        pairs = data.index_select(-1, first) + 256 * data.index_select(-1, second)
        shifted = torch.onnx.ops.symbolic(
            "Div", [pairs, shifts], dtype=pairs.dtype, shape=pairs.shape
        )
        return (shifted % 2**bits).flatten(-2)[..., : self._columns]

    def _parameters(self, components: Components) -> tuple[Tensor, Tensor | None]:
        """Returns each group's scale, and the value of code 0 if the codes are integers."""
        format = self.format
        parts = {n: x.float() if x.is_floating_point() else x for n, x in components.items()}
        if (kind := format.scale_type) in ("e4m3", "e8m0"):  # ONNX cannot reinterpret bytes.
            for name in {"scale", "zero_point"} & parts.keys():
                if name == "scale" or format.zero_point == "float":
                    parts[name] = _look_up(lambda x: decode_scales(x, kind), parts[name])
            format = replace(format.with_plain_scales("float32"), outer_scale=format.outer_scale)
        elif format.shares_scale_byte:
            return self._shared_parameters(parts)
        scale, zero = group_parameters(parts, format)
        scale, zero = scale[..., 0], None if zero is None else zero[..., 0]
        if format.element != "int" or format.zero_point == "float":
            return scale, zero
        return scale, -scale * (format.midpoint if zero is None else zero)

    def _shared_parameters(self, parts: Components) -> tuple[Tensor, Tensor]:
        """Returns scales and zero points for formats that store both of them in one byte.

        It uses lookup tables, because ONNX's bit operations take few types of integers.
        """
        format, pairs = self.format, parts["scale"].long() % 256
        if format.has_paired_scales:
            one = constant(lambda: torch.ones(()))
            tables = [lambda x, i=i: decode_pairs(x, one, format)[i] for i in range(2)]
            scale, zero = (_look_up(table, pairs) * parts["outer_scale"] for table in tables)
            return scale, zero
        factors = (factors_by_group(parts[n], pairs.shape[-1], format) for n in SUPER_COMPONENTS)
        halves = (
            _look_up(lambda x: (x & 15).float(), pairs),
            _look_up(lambda x: (x >> 4).float(), pairs),
        )
        scale, zero = map(torch.mul, halves, factors)
        return scale, zero

    def _by_columns(self, values: Tensor, step: int = 1) -> Tensor:
        """Repeats each group's value for every `step` of its columns."""
        width, count = self.format.group_width(self._columns), math.ceil(self._columns / step)
        repeats = math.ceil(width / step)
        if repeats == 1:
            return values
        return values[..., None].expand(*values.shape, repeats).flatten(-2)[..., :count]

    def matrices(self, rows: Tensor | None = None) -> Tensor:
        """Returns the float32 values as `[experts,] out, in`, or only some rows of a matrix."""
        format, components = self.format, self._parts if rows is None else self._rows(rows)
        codes = self._codes(components["qdata"])
        if format.levels:
            values = constant(lambda: level_table(format, torch.device("cpu")))[codes.long()]
        else:
            values = _look_up(from_e4m3, codes) if format.element == "e4m3" else codes.float()
        scale, zero = self._parameters(components)
        values = values * self._by_columns(scale)
        values = values if zero is None else values + self._by_columns(zero)
        values = _rotated(values) if format.rotation else values
        if format.column_scale:
            values = values * components["column_scale"]
        if format.permutation:
            sources = constant(lambda: self._stored.components["permutation"].long().argsort())
            values = values.gather(-1, _kept_small(sources).expand(values.shape))
        return values

    def values(self) -> Tensor:
        """Returns the float32 values in the shape that the model sees."""
        return self._stored.from_matrices(self.matrices())

    def _widened_blocks(self) -> Tensor:
        """Returns codes of another width than 4 or 8 bits as MatMulNBits takes them."""
        codes = self._codes(self._parts["qdata"]) + (2 ** (self._bits - 1) - self.format.midpoint)
        codes = F.pad(codes, (0, -self._columns % self._block)).unflatten(1, (-1, self._block))
        return (codes if self._bits == 8 else codes[..., ::2] + 16 * codes[..., 1::2]).byte()

    def multiply(self, input: Tensor) -> Tensor:
        """Returns `input` times the transposed matrix, in float32. Its codes must be integers."""
        format, components, input = self.format, self._parts, input.float()
        if format.permutation:
            input = input.index_select(-1, components["permutation"][0].long())
        if format.column_scale:
            input = input * components["column_scale"][0]
        input = _rotated(input) if format.rotation else input
        codes = self._widened_blocks() if self._blocks is None else self._blocks
        scale, zero = self._parameters(components)
        rows = self._stored.matrix_shape[0]
        output = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            [input, codes, self._by_columns(scale, self._block)],
            {"K": self._columns, "N": rows, "bits": self._bits, "block_size": self._block},
            dtype=torch.float32,
            shape=[*input.shape[:-1], rows],
            version=1,
        )
        if zero is None or not format.zero_point:
            return output
        # The op's own zero points must be whole codes. These add to it, once for each group.
        width = format.group_width(self._columns)
        sums = F.pad(input, (0, -self._columns % width)).unflatten(-1, (-1, width)).sum(-1)
        return output + sums @ (zero + format.midpoint * scale).T
