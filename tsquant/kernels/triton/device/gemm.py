"""GEMV and GEMM kernels that dequantize as they go. Sums are float32, and large offsets int64."""

import triton
import triton.language as tl

from tsquant.kernels.triton.device.dequant import (
    byte_operands,
    column_scales,
    decode,
    group_scales,
    rotate,
)
from tsquant.kernels.triton.device.experts import find_tokens
from tsquant.kernels.triton.layout import Operands


@triton.jit
def _epilogue(
    sums: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    tokens: tl.tensor,
    outputs: tl.tensor,
) -> tl.tensor:
    if token_scales is not None:
        sums *= tl.load(token_scales + tokens)
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)
    return sums


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    # `input_precision` affects only float32, where three TF32 passes are about as exact as an FMA.
    return tl.dot(left, right, sums, input_precision="tf32x3")


@triton.jit(do_not_specialize=["count"])
def matvec(
    input: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    count: tl.tensor,
    L: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Multiplies one token by a few whole rows of the weight (GEMV), without tensor cores."""
    expert, token, end = find_tokens(ends, count, tl.program_id(1), EXPERTS, 1)
    if token < end:
        outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        inside = tl.minimum(outputs, L.rows - 1)
        rows = expert * L.rows + inside
        sums = tl.zeros((ROWS, WIDTH // 32), tl.float32)
        for start in range(0, L.columns, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            values = tl.load(input + token * L.columns + columns, columns < L.columns, 0.0)
            values = values.to(tl.float32)
            if L.has_column_scale:
                values *= column_scales(weight, expert, columns, L)
            products = decode(weight, rows, start, L, WIDTH) * values[None, :]
            sums += tl.sum(products.reshape(ROWS, WIDTH // 32, 32), 2)
        result = _epilogue(tl.sum(sums, 1), token_scales, bias, token, inside)
        tl.store(output + token * L.rows + outputs, result, outputs < L.rows)


@triton.jit
def _swizzle(L: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's row and token tile. Up to 8 token tiles share a row tile in L2."""
    ROW_TILES: tl.constexpr = (L.rows + ROWS - 1) // ROWS
    first = tl.program_id(0) // (8 * ROW_TILES) * 8
    band = tl.minimum(tl.num_programs(0) // ROW_TILES - first, 8)
    index = tl.program_id(0) % (8 * ROW_TILES)
    return index // band, first + index % band


@triton.jit(do_not_specialize=["count"])
def matmul(
    input: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    count: tl.tensor,
    L: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Runs a GEMM on tensor cores. The grid's second axis is split-K; each split has an output.

    A byte input contains int8 or e4m3, matching the weight. The weight is the left operand,
    because only that side of Hopper's product may stay in registers.
    """
    row_tile, token_tile = _swizzle(L, ROWS)
    expert, first, end = find_tokens(ends, count, token_tile, EXPERTS, TOKENS)
    if first < end:
        outputs, tokens = row_tile * ROWS + tl.arange(0, ROWS), first + tl.arange(0, TOKENS)
        # Past the edges the last row and token repeat, which spares the loop two masks.
        inside, present = tl.minimum(outputs, L.rows - 1), tl.minimum(tokens, end - 1)
        rows = expert * L.rows + inside
        IN_BYTES: tl.constexpr = input.dtype.element_ty == tl.int8
        if IN_BYTES and L.element == "e4m3":
            source = input.to(tl.pointer_type(tl.float8e4nv))
        else:
            source = input
        BLOCKS: tl.constexpr = (L.columns + WIDTH - 1) // WIDTH
        split, splits = tl.program_id(1), tl.num_programs(1)
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for block in range(split * BLOCKS // splits, (split + 1) * BLOCKS // splits):
            start = block * WIDTH
            columns = start + tl.arange(0, WIDTH)
            places = source + present[None, :] * L.columns + columns[:, None]
            if L.columns % WIDTH == 0:
                values = tl.load(places)
            else:
                values = tl.load(places, columns[:, None] < L.columns, 0.0)
            if IN_BYTES:
                # Each block is added here, since fp8 tensor cores keep fewer bits of a sum.
                dots = tl.dot(byte_operands(weight, rows, start, L, WIDTH), values).to(tl.float32)
                sums += dots * group_scales(weight, rows, start, L, WIDTH, False)
            else:
                tile = decode(weight, rows, start, L, WIDTH)
                if L.has_column_scale:
                    tile *= column_scales(weight, expert, columns, L)[None, :]
                sums = _dot(tile.to(values.dtype), values, sums)
        result = _epilogue(sums, token_scales, bias, present[None, :], inside[:, None])
        output_rows = split.to(tl.int64) * count + tokens  # Each split has `count` rows.
        is_real = (outputs[:, None] < L.rows) & (tokens[None, :] < end)
        tl.store(output + output_rows[None, :] * L.rows + outputs[:, None], result, is_real)


@triton.jit(do_not_specialize=["count"])
def add_splits(
    splits: tl.tensor,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    count: tl.tensor,
    LENGTH: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sums the split-K outputs in a fixed order, as atomic adds would differ from run to run."""
    token = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(splits + (token + split * count) * LENGTH + outputs, outputs < LENGTH, 0.0)
    result = _epilogue(sums, token_scales, bias, token, tl.minimum(outputs, LENGTH - 1))
    tl.store(output + token * LENGTH + outputs, result, outputs < LENGTH)


@triton.jit(do_not_specialize=["count"])
def input_gradient(
    gradient: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    count: tl.tensor,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Computes `gradient @ weight`. The columns come out in their stored order."""
    start = tl.program_id(0) * WIDTH
    columns = start + tl.arange(0, WIDTH)
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    token_pointers = gradient + tl.minimum(tokens, count - 1)[:, None] * L.rows
    sums = tl.zeros((TOKENS, WIDTH), tl.float32)
    for first in range(0, L.rows, ROWS):
        rows = first + tl.arange(0, ROWS)
        values = tl.load(token_pointers + rows[None, :], rows[None, :] < L.rows, 0.0)
        tile = decode(weight, tl.minimum(rows, L.rows - 1).to(tl.int64), start, L, WIDTH)
        if L.has_column_scale and not L.is_rotated:
            tile *= column_scales(weight, 0, columns, L)[None, :]
        sums = _dot(values, tile.to(values.dtype), sums)
    if L.is_rotated:
        sums = rotate(sums, columns[None, :], L)
        if L.has_column_scale:
            sums *= column_scales(weight, 0, columns, L)[None, :]
    is_real = (tokens[:, None] < count) & (columns[None, :] < L.columns)
    tl.store(output + tokens[:, None] * L.columns + columns[None, :], sums, is_real)
