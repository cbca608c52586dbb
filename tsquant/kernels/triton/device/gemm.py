"""GEMM kernels that dequantize as they go. Sums are float32, and large offsets int64."""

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
from tsquant.kernels.triton.device.instructions import await_inputs
from tsquant.kernels.triton.device.pairs import decode_pairs, load_codebook, row_factors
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


@triton.jit
def _swizzle(L: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's row and token tile. Up to 8 token tiles share a row tile in L2."""
    ROW_TILES: tl.constexpr = (L.rows + ROWS - 1) // ROWS
    first = tl.program_id(0) // (8 * ROW_TILES) * 8
    band = tl.minimum(tl.num_programs(0) // ROW_TILES - first, 8)
    index = tl.program_id(0) % (8 * ROW_TILES)
    return index // band, first + index % band


@triton.jit
def _in_register_order(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Permutes each chunk of columns, so that a thread's pairs come in runs of RUN columns.

    Triton gives each thread such runs of an operand. Permuting both operands alike changes no sum,
    and moves no value out of the thread that loaded it.
    """
    pairs = tile.reshape(tile.numel // (4 * RUN), RUN // 2, 4, 2)
    return pairs.permute(0, 2, 1, 3).reshape(tile.shape)


@triton.jit
def _in_slices(tile: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    return tile.reshape(tile.shape[0], SLICES, tile.shape[1] // SLICES).permute(1, 0, 2)


@triton.jit
def _load_tokens(
    input: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    columns = start + tl.arange(0, WIDTH)
    is_real = tokens[:, None] < end
    if L.columns % WIDTH != 0:
        is_real &= columns[None, :] < L.columns
    return tl.load(input + tokens[:, None] * L.columns + columns[None, :], is_real, 0.0)


@triton.jit
def _sum_floats(
    input: tl.tensor,
    weight: Operands,
    rows: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    blocks: tl.tuple,
    L: tl.constexpr,
    T: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Multiplies a range of blocks of columns, in the input's dtype."""
    DTYPE: tl.constexpr = input.dtype.element_ty
    IN_PAIRS: tl.constexpr = DTYPE == tl.bfloat16 or (DTYPE == tl.float16 and L.fits_float16)
    codebook = load_codebook(weight, L, DTYPE)
    SHAPE: tl.constexpr = (T.slices, T.rows, T.tokens) if T.slices > 1 else (T.rows, T.tokens)
    sums = tl.zeros(SHAPE, tl.float32)
    for block in range(blocks[0], blocks[1]):
        start = block * T.width
        values = _load_tokens(input, tokens, end, start, L, T.width)
        if IN_PAIRS:
            tile = decode_pairs(weight, codebook, rows, start, L, T.width, DTYPE)
        else:
            tile = decode(weight, rows, start, L, T.width).to(DTYPE)
        if RUN > 2 and L.bits < 8:
            tile, values = _in_register_order(tile, RUN), _in_register_order(values, RUN)
        if T.slices > 1:  # Triton gives each entry of a batch to one warp.
            tile, values = _in_slices(tile, T.slices), _in_slices(values, T.slices)
            sums = _dot(tile, values.permute(0, 2, 1), sums)
        else:
            sums = _dot(tile, values.T, sums)
    if T.slices > 1:
        sums = tl.sum(sums, 0)
    if IN_PAIRS:
        sums *= row_factors(weight, rows, L, DTYPE)
    return sums


@triton.jit
def _sum_bytes(
    input: tl.tensor,
    weight: Operands,
    rows: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    blocks: tl.tuple,
    L: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Multiplies a range of blocks of columns on 8-bit tensor cores. A block has one scale."""
    IS_FP8: tl.constexpr = L.element == "e4m3"
    # An int32 holds the sum of 2^17 products of bytes.
    SCALES_LAST: tl.constexpr = L.groups == 1 and L.columns <= 1 << 17
    source = input.to(tl.pointer_type(tl.float8e4nv if IS_FP8 else tl.int8))
    SHAPE: tl.constexpr = (T.rows, T.tokens)
    sums = tl.zeros(SHAPE, tl.int32 if SCALES_LAST and not IS_FP8 else tl.float32)
    for block in range(blocks[0], blocks[1]):
        start = block * T.width
        values = _load_tokens(source, tokens, end, start, L, T.width).T
        tile = byte_operands(weight, rows, start, L, T.width)
        if SCALES_LAST:
            # fp8 tensor cores keep fewer bits of a sum, so each block is added in float32.
            sums = tl.dot(tile, values, sums, max_num_imprecise_acc=T.width, out_dtype=sums.dtype)
        else:
            scales = group_scales(weight, rows, start, L, T.width, False)
            sums += tl.dot(tile, values).to(tl.float32) * scales
    if SCALES_LAST:
        sums = sums.to(tl.float32) * group_scales(weight, rows, 0, L, T.width, False)
    return sums


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bias"])
def matmul(
    input: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    count: tl.int64,
    L: tl.constexpr,
    T: tl.constexpr,
    EXPERTS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Runs a GEMM with tiles T. The grid's second axis is split-K; each split has an output.

    The input is in the weight's stored basis. A byte input contains int8 or e4m3, matching the
    weight. The weight is the left operand, because only that side of Hopper's product may stay in
    registers.
    """
    await_inputs(OVERLAPS)
    row_tile, token_tile = _swizzle(L, T.rows)
    expert, first, end = find_tokens(ends, count, token_tile, EXPERTS, T.tokens)
    if first < end:
        outputs, tokens = row_tile * T.rows + tl.arange(0, T.rows), first + tl.arange(0, T.tokens)
        # Past the edge the last row repeats, which spares the loop a mask.
        inside = outputs if L.rows % T.rows == 0 else tl.minimum(outputs, L.rows - 1)
        rows = expert * L.rows + inside
        BLOCKS: tl.constexpr = (L.columns + T.width - 1) // T.width
        split, splits = tl.program_id(1), tl.num_programs(1)
        blocks = split * BLOCKS // splits, (split + 1) * BLOCKS // splits
        if input.dtype.element_ty == tl.int8:
            sums = _sum_bytes(input, weight, rows, tokens, end, blocks, L, T)
        else:
            sums = _sum_floats(input, weight, rows, tokens, end, blocks, L, T, RUN)
        present = tl.minimum(tokens, end - 1)
        result = _epilogue(sums, token_scales, bias, present[None, :], inside[:, None])
        output_rows = split * count + tokens  # Each split has `count` rows.
        is_real = (outputs[:, None] < L.rows) & (tokens[None, :] < end)
        tl.store(output + output_rows[None, :] * L.rows + outputs[:, None], result, is_real)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bias"])
def add_splits(
    splits: tl.tensor,
    row_scales: tl.tensor | None,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    bias: tl.tensor | None,
    count: tl.int64,
    LENGTH: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Finishes a product: sums its split-K outputs, and applies the scales and the bias.

    The order of the sum is fixed, where atomic adds would differ from run to run.
    """
    await_inputs(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(splits + (token + split * count) * LENGTH + outputs, outputs < LENGTH, 0.0)
    inside = tl.minimum(outputs, LENGTH - 1)
    if row_scales is not None:
        sums *= tl.load(row_scales + inside).to(tl.float32)
    result = _epilogue(sums, token_scales, bias, token, inside)
    tl.store(output + token * LENGTH + outputs, result, outputs < LENGTH)


@triton.jit(do_not_specialize=["count"])
def input_gradient(
    gradient: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    count: tl.int64,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Computes `gradient @ weight`. The columns come out in their stored order."""
    await_inputs(OVERLAPS)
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
