"""Dequantizes a tile of a weight to float32, exactly as the format defines it."""

import triton
import triton.language as tl

from tsquant.kernels.triton.device.codes import byte_codes, load_rows, narrow_codes
from tsquant.kernels.triton.device.instructions import gather
from tsquant.kernels.triton.layout import Operands


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Converts fp8 codes to float32 by moving bits, since not every GPU has the type."""
    # The mask keeps the sign, and bits 20-26, where e4m3's exponent and mantissa line up with
    # float32's. The factor 2^120 is the difference of their exponent biases, 127 - 7.
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & -0x78100000
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def group_values(
    part: tl.tensor, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads one scale or zero point for each run of columns that is sure to lie in one group."""
    # `x & -x` is the largest power of two that divides x.
    RUN: tl.constexpr = WIDTH if L.groups == 1 else min(WIDTH, L.group_size & -L.group_size)
    first = part + rows * L.groups
    if L.groups == 1:
        values = tl.load(first[:, None])
    elif L.group_size == RUN:
        values = load_rows(first, start // RUN, WIDTH // RUN, L.groups)
    else:
        groups = (start + RUN * tl.arange(0, WIDTH // RUN)) // L.group_size
        values = tl.load(first[:, None] + tl.minimum(groups, L.groups - 1)[None, :])
    return values


@triton.jit
def _super_factors(
    part: tl.tensor, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads the factor of nested scales for each run of columns that `group_values` has."""
    COUNT: tl.constexpr = (L.columns + L.super_group - 1) // L.super_group
    first = (part + rows * COUNT)[:, None]
    if L.groups == 1 or L.super_group >= WIDTH:
        factors = tl.load(first + tl.minimum(start // L.super_group, COUNT - 1))
    else:
        columns = start + L.group_size * tl.arange(0, WIDTH // L.group_size)
        factors = tl.load(first + tl.minimum(columns // L.super_group, COUNT - 1)[None, :])
    return factors.to(tl.float32)


@triton.jit
def inner_scales(
    weight: Operands,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_ZERO: tl.constexpr,
) -> tl.tensor:
    """Returns a tile's scales, or with `IS_ZERO` its float zero points, without the outer scale."""
    if L.zero_step != 0:  # `formats.codec.decode_pairs` defines this.
        pairs = group_values(weight.scale, rows, start, L, WIDTH)
        stored = ((pairs & 15) + 4).to(tl.float32)
        if IS_ZERO:
            shifts = (((pairs >> 4) & 15).to(tl.float32) - 7.5) * L.zero_step
            stored *= shifts - ((1 << (L.bits - 1)) - 0.5)
    elif L.shares_scale_byte:
        stored = (group_values(weight.scale, rows, start, L, WIDTH) >> (4 if IS_ZERO else 0)) & 15
    else:
        part = weight.zero_point if IS_ZERO else weight.scale
        stored = group_values(part, rows, start, L, WIDTH)
    if L.scale_type == "e4m3":
        scales = from_e4m3(stored)
    elif L.scale_type == "e8m0":
        # The byte is a float32's exponent. Code 0 means 2^-127, a subnormal with bits `1 << 22`.
        scales = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    if L.super_group != 0:
        factors = weight.super_zero if IS_ZERO else weight.super_scale
        scales *= _super_factors(factors, rows, start, L, WIDTH)
    return scales


@triton.jit
def outer_scales(weight: Operands, rows: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Returns a column with the outer scale of each row, which is 1 if the format has none."""
    if L.outer_scale == "":
        scales = tl.full(rows.shape, 1, tl.float32)
    else:
        # `rows` spans all experts, so `rows // L.rows` is the expert's index.
        scales = tl.load(weight.outer_scale + (rows if L.outer_scale == "row" else rows // L.rows))
    return scales.to(tl.float32)[:, None]


@triton.jit
def group_scales(
    weight: Operands,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_ZERO: tl.constexpr,
) -> tl.tensor:
    """Returns the whole scales of a tile, or with `IS_ZERO` its float zero points."""
    return inner_scales(weight, rows, start, L, WIDTH, IS_ZERO) * outer_scales(weight, rows, L)


@triton.jit
def _elements(
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the values that the codes represent, before any zero point and scale."""
    MIDDLE: tl.constexpr = 1 << (L.bits - 1) if L.zero_point == "" else 0
    if L.bits == 8:
        codes = byte_codes(weight, rows, start, L, WIDTH, tl.int8)
    else:
        codes = narrow_codes(weight, rows, start, L, WIDTH)
    if L.element == "e4m3":
        values = from_e4m3(codes)
    elif L.element == "levels":
        values = gather(weight.levels + codes)
    else:
        # This builds the float32 2^23 + code, as the GPU's conversion from an integer is slow.
        # Adding 128 makes a signed byte unsigned.
        bits = codes.to(tl.int32) + (0x4B000080 if L.bits == 8 else 0x4B000000)
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + MIDDLE)
    return values


@triton.jit
def decode(
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the tile in float32, in the stored basis. Columns past the last are zero."""
    scales = group_scales(weight, rows, start, L, WIDTH, False)
    values = _elements(weight, rows, start, L, WIDTH)
    values = values.reshape(rows.shape[0], scales.shape[1], WIDTH // scales.shape[1])
    if L.zero_point == "int":
        values -= group_values(weight.zero_point, rows, start, L, WIDTH).to(tl.float32)[:, :, None]
    values *= scales[:, :, None]
    if L.zero_point == "float":
        values += group_scales(weight, rows, start, L, WIDTH, True)[:, :, None]
    values = values.reshape(rows.shape[0], WIDTH)
    if L.columns % WIDTH != 0:
        values = tl.where(start + tl.arange(0, WIDTH)[None, :] < L.columns, values, 0.0)
    return values


@triton.jit
def rotate(tile: tl.tensor, columns: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Applies `formats.codec.rotate` along the last axis, whose indices are `columns`."""
    RUNS: tl.constexpr = tile.numel // 16
    runs = tile.reshape(RUNS, 8, 2) * 0.25
    for _ in tl.static_range(4):
        even, odd = tl.split(runs)
        runs = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(RUNS, 8, 2)
    return tl.where(columns < L.columns // 16 * 16, runs.reshape(tile.shape), tile)


@triton.jit
def column_scales(
    weight: Operands, expert: tl.tensor, columns: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    return tl.load(weight.column_scale + expert * L.columns + columns, columns < L.columns, 0.0)


@triton.jit
def byte_operands(
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns a tile that lies in one group as unscaled int8 or e4m3, for 8-bit tensor cores."""
    if L.element == "e4m3":
        operands = byte_codes(weight, rows, start, L, WIDTH, tl.int8).to(
            tl.float8e4nv, bitcast=True
        )
    elif L.element == "levels":
        operands = _elements(weight, rows, start, L, WIDTH).to(tl.int8)
    elif L.bits == 8:
        operands = byte_codes(weight, rows, start, L, WIDTH, tl.int8)
    else:
        zeros = 1 << (L.bits - 1)
        if L.zero_point == "int":
            zeros = group_values(weight.zero_point, rows, start, L, WIDTH).to(tl.int32)
        operands = (narrow_codes(weight, rows, start, L, WIDTH) - zeros).to(tl.int8)
    return operands
