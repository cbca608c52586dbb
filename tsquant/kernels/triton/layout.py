"""The layout of a weight on the GPU. Only the codes differ from the stored layout.

Codes of 8 bits stay bytes in column order, and int8 codes are signed, as torch's 8-bit products and
the tensor cores take them. A row is padded to whole chunks of 32 columns.

Narrower codes are laid out for the 16-bit tensor cores. Four threads hold one chunk of a row of
their left operand: thread t has the pairs of columns `8p + 2t` and `8p + 2t + 1`, for p from 0
to 3. So those eight codes are stored together, and unpack straight into that thread's registers.
Each code is split into bit planes ("fields") of 4, 2 and 1 bits, lowest first, and a row stores one
field after the other. A thread's eight codes then fill one integer of each field.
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
from tsquant.formats.format import E4M3_MAX
from tsquant.formats.scales import STORAGE_DTYPES
from tsquant.kernels.base import Packed

CHUNK_COLUMNS = 32
VERSION = 2  # An exported program contains packed weights, so its ops name their layout.


class Layout(NamedTuple):
    """The compile-time constants that describe a weight. Device code calls this `L`."""

    rows: int
    columns: int
    padded_columns: int
    element: str
    bits: int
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
    is_permuted: bool
    level_step: int  # `level_step` defines this.
    has_row_scale: bool  # A row has one scale and no zero point, so its sum can be scaled instead.
    fits_float16: bool  # Scaling the elements in float16 can neither overflow nor underflow.
    loads_bytes: bool  # Some part that a product's loop reads has 8-bit entries.


def level_step(format: Format) -> int:
    """Returns the factor, 1 or 2, that makes each codebook entry a signed byte, or else 0."""
    for step in (1, 2) if format.levels else ():
        if all(step * level in range(-128, 128) for level in format.levels or ()):
            return step
    return 0


def _fits_float16(format: Format) -> bool:
    if not format.outer_scale:  # The products are then the weights themselves.
        # Rounding a wider scale costs little if the scale is about as large as its weights.
        is_exact = format.scale_type in ("float16", "e4m3", "int8")
        return is_exact or 1 <= format.largest_magnitude <= 8
    largest_scale = {"int8": 128, "e4m3": E4M3_MAX}.get(format.scale_type, torch.inf)
    largest_element = format.largest_magnitude * (3 if format.zero_point else 1)
    return largest_scale * largest_element <= torch.finfo(torch.float16).max


@cache
def layout_of(format: Format, rows: int, columns: int) -> Layout:
    groups = format.group_count(columns)
    has_row_scale = groups == 1 and not format.zero_point
    has_byte_scales = STORAGE_DTYPES[format.scale_type].itemsize == 1 and not has_row_scale
    return Layout(
        rows,
        columns,
        _padded(columns),
        format.element,
        format.bits,
        groups,
        format.group_width(columns),
        format.scale_type,
        format.zero_point or "",
        format.outer_scale or "",
        format.column_scale,
        format.super_group or 0,
        format.shares_scale_byte,
        paired_zero_step(format) if format.has_paired_scales else 0.0,
        format.rotation,
        format.permutation,
        level_step(format),
        has_row_scale,
        has_row_scale or _fits_float16(format),
        has_byte_scales or format.zero_point == "int" or format.bits % 2 == 1,
    )


class Operands(NamedTuple):
    """The tensors of a weight that a kernel reads."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    outer_scale: Tensor | None = None
    super_scale: Tensor | None = None
    super_zero: Tensor | None = None
    levels: Tensor | None = None
    column_scale: Tensor | None = None
    permutation: Tensor | None = None


def _padded(columns: int) -> int:
    return columns + -columns % CHUNK_COLUMNS


def _fields(bits: int) -> list[tuple[int, int]]:
    """Returns the lowest bit and the width of each field of a code."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return list(zip(accumulate(widths, initial=0), widths, strict=False))


def _sign_flip(format: Format) -> int:
    return 128 if format.element == "int" and format.bits == 8 else 0  # XOR makes a byte signed.


def _order(format: Format, width: int) -> list[int]:
    """Returns which bit of a column's index gives each bit of its place in a field, highest first.

    The 5 bits of a column within its chunk are numbered from the highest: p, p, t, t, and the half
    of the pair. `device.codes` spreads each field over the 8 nibbles of a word. The two integers of
    a pair must then be 16 bits apart. Two indices into a codebook must be 8 bits apart, since the
    lookup turns each nibble into a byte.
    """
    if width == 8:
        return [0, 1, 2, 3, 4]
    high, middle, low = (0, 4, 1) if format.levels else (4, 0, 1)  # The bits of a nibble's index.
    return [2, 3, *{4: (high, middle, low), 2: (middle, low, high), 1: (low, high, middle)}[width]]


def _reordered(codes: Tensor, order: list[int]) -> Tensor:
    return codes.reshape(-1, 2, 2, 2, 2, 2).permute(0, *(1 + i for i in order)).reshape(codes.shape)


def _level_words(format: Format, device: torch.device) -> Tensor:
    """Returns the codebook in float32, then in bfloat16, then in float16, as 80 words.

    A 16-bit codebook has the low bytes of its 16 entries first, and then their high bytes. If the
    entries fit in bytes, it has `128 + entry * level_step` in place of the floats. Each of its
    words is stored four times. If all threads read one copy, the compiler would keep it in a
    uniform register, and copy it to an ordinary one before each use.
    """
    table = F.pad(level_table(format, device), (0, 16 - 2**format.bits))
    halves = [table.to(each) for each in (torch.bfloat16, torch.float16)]
    if step := level_step(format):
        halves = 2 * [(128 + table * step).to(torch.int16)]
    planes = torch.cat([each.view(torch.uint8)[start::2] for each in halves for start in (0, 1)])
    return torch.cat([table.view(torch.int32), planes.view(torch.int32).repeat_interleave(4)])


def pack(components: Components, format: Format, columns: int) -> dict[str, Tensor]:
    codes = unpack_bits(components["qdata"], format.bits, columns) ^ _sign_flip(format)
    codes = F.pad(codes, (0, _padded(columns) - columns))
    fields = [
        pack_bits(_reordered(codes >> low, _order(format, width)), width)
        for low, width in _fields(format.bits)
    ]
    parts = {"codes": torch.cat(fields, -1)}
    for name, tensor in components.items():
        if name != "qdata":
            parts[name] = tensor.clone(memory_format=torch.contiguous_format)
    if format.levels:
        parts["levels"] = _level_words(format, codes.device)
    return parts


def unpack(weight: Packed) -> Components:
    parts, format, octets = dict(weight.parts), weight.format, _padded(weight.columns) // 8
    parts.pop("levels", None)
    packed = parts.pop("codes")
    codes = packed.new_full((*packed.shape[:-1], weight.columns), _sign_flip(format))
    for low, width in _fields(format.bits):
        field = unpack_bits(packed[..., low * octets : (low + width) * octets], width, 8 * octets)
        inverse = [_order(format, width).index(bit) for bit in range(5)]
        codes = codes ^ (_reordered(field, inverse)[..., : weight.columns] << low)
    return {"qdata": pack_bits(codes, format.bits).contiguous()} | parts


def stored(weight: Packed) -> Packed:
    return weight._replace(parts=unpack(weight))
