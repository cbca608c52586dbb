"""The layout of a weight on the GPU. Only the codes differ from the stored layout.

A row of codes is padded to a multiple of 32, and split into bit planes ("fields") of 4, 2 and 1
bits, lowest first, so that eight codes of a field fill one integer. Codes of 8 bits stay bytes, and
int8 codes are signed, as tensor cores take them.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.codec import level_table, paired_zero_step
from tsquant.kernels.base import Packed

_CHUNK_COLUMNS = 32


class Layout(NamedTuple):
    """The compile-time constants that describe a weight. Device code calls this `L`."""

    rows: int
    columns: int
    padded_columns: int
    element: str
    bits: int
    field_sizes: tuple[int, ...]
    groups: int
    group_size: int
    scale_type: str
    zero_point: str
    outer_scale: str
    has_column_scale: bool
    super_group: int  # This is 0 unless scales are nested.
    shares_scale_byte: bool
    zero_step: float  # This is 0 unless scales are paired.
    is_rotated: bool


@cache
def layout_of(format: Format, rows: int, columns: int) -> Layout:
    return Layout(
        rows,
        columns,
        _padded(columns),
        format.element,
        format.bits,
        tuple(size for _, size in _fields(format.bits)),
        format.group_count(columns),
        format.group_width(columns),
        format.scale_type,
        format.zero_point or "",
        format.outer_scale or "",
        format.column_scale,
        format.super_group or 0,
        format.shares_scale_byte,
        paired_zero_step(format) if format.has_paired_scales else 0.0,
        format.rotation,
    )


class Operands(NamedTuple):
    """The tensors of a weight that a kernel reads. `codes` is a dummy for each absent tensor."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    outer_scale: Tensor
    super_scale: Tensor
    super_zero: Tensor
    levels: Tensor
    column_scale: Tensor
    permutation: Tensor


def _padded(columns: int) -> int:
    return columns + -columns % _CHUNK_COLUMNS


def _fields(bits: int) -> list[tuple[int, int]]:
    """Returns the lowest bit and the width of each field of a code."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return list(zip(accumulate(widths, initial=0), widths, strict=False))


def _sign_flip(format: Format) -> int:
    return 128 if format.element == "int" and format.bits == 8 else 0  # XOR makes a byte signed.


def pack(components: Components, format: Format, columns: int) -> dict[str, Tensor]:
    codes = unpack_bits(components["qdata"], format.bits, columns) ^ _sign_flip(format)
    codes = F.pad(codes, (0, _padded(columns) - columns))
    fields = [pack_bits((codes >> low) & (2**n - 1), n) for low, n in _fields(format.bits)]
    parts = {"codes": torch.cat(fields, -1)}
    for name, tensor in components.items():
        if name != "qdata":
            parts[name] = tensor.clone(memory_format=torch.contiguous_format)
    if format.levels:
        parts["levels"] = level_table(format, codes.device)
    return parts


def unpack(weight: Packed) -> Components:
    parts, format, octets = dict(weight.parts), weight.format, _padded(weight.columns) // 8
    parts.pop("levels", None)
    packed = parts.pop("codes")
    codes = packed.new_full((*packed.shape[:-1], weight.columns), _sign_flip(format))
    for low, width in _fields(format.bits):
        field = packed[..., low * octets : (low + width) * octets]
        codes = codes ^ (unpack_bits(field, width, 8 * octets)[..., : weight.columns] << low)
    return {"qdata": pack_bits(codes, format.bits).contiguous()} | parts


def stored(weight: Packed) -> Packed:
    return weight._replace(parts=unpack(weight))
