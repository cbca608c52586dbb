"""Kernels that write whole rows: dequantized weights, and activations prepared for a GEMM."""

import triton
import triton.language as tl

from tsquant.kernels.triton.device.dequant import column_scales, decode, rotate
from tsquant.kernels.triton.device.experts import find_tokens
from tsquant.kernels.triton.device.instructions import await_inputs
from tsquant.kernels.triton.layout import Operands


@triton.jit(do_not_specialize=["count"])
def decode_rows(
    weight: Operands,
    indices: tl.tensor | None,
    output: tl.tensor,
    count: tl.int64,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    output_rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    weight_rows = tl.minimum(output_rows, count - 1)
    if indices is not None:
        weight_rows = tl.minimum(
            tl.maximum(tl.load(indices + weight_rows).to(tl.int64), 0), L.rows - 1
        )
    start = tl.program_id(1) * WIDTH
    columns = start + tl.arange(0, WIDTH)
    is_real = (output_rows[:, None] < count) & (columns[None, :] < L.columns)
    tile = decode(weight, weight_rows, start, L, WIDTH)
    if L.is_rotated:
        tile = rotate(tile, columns[None, :], L)
    if L.has_column_scale:
        tile *= column_scales(weight, 0, columns, L)[None, :]
    if L.is_permuted:
        columns = tl.load(weight.permutation + columns, columns < L.columns, 0)
    tl.store(output + output_rows[:, None] * L.columns + columns[None, :], tile, is_real)


@triton.jit
def _read_token(
    token_pointer: tl.tensor,
    weight: Operands,
    expert: tl.tensor,
    columns: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    sources = columns
    if L.is_permuted:
        sources = tl.load(weight.permutation + expert * L.columns + columns, columns < L.columns, 0)
    values = tl.load(token_pointer + sources, columns < L.columns, 0.0).to(tl.float32)
    if L.has_column_scale:
        values *= column_scales(weight, expert, columns, L)
    if L.is_rotated:
        values = rotate(values, columns, L)
    return values


@triton.jit
def _rounded(values: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Rounds to int8 or e4m3, ties to even. Adding a large number pushes out the low bits."""
    if MODE == "int8":
        large, LIMIT = 1.5 * 2.0**23, 127.0
    else:
        # Adding 2^20 times a value's power of two (2^-6 or more) keeps 3 of its 23 mantissa bits.
        exponents = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
        large, LIMIT = exponents.to(tl.float32, bitcast=True) * (1.5 * 2.0**20), 448.0
    return tl.minimum(tl.maximum((values + large) - large, -LIMIT), LIMIT)


@triton.jit(do_not_specialize=["count"])
def prepare_tokens(
    input: tl.tensor,
    weight: Operands,
    output: tl.tensor,
    token_scales: tl.tensor | None,
    ends: tl.tensor | None,
    count: tl.int64,
    L: tl.constexpr,
    EXPERTS: tl.constexpr,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Brings a token into the weight's stored basis.

    With `token_scales`, it is also divided by a scale, and rounded if `MODE` is int8 or fp8.
    Without them, the grid's second axis runs over blocks of columns.
    """
    await_inputs(OVERLAPS)
    expert, token, end = find_tokens(ends, count, tl.program_id(0), EXPERTS, 1)
    if token < end:
        token_pointer = input + token * L.columns
        if token_scales is not None:
            peaks = tl.zeros((WIDTH,), tl.float32)
            for start in range(0, L.columns, WIDTH):
                columns = start + tl.arange(0, WIDTH)
                sizes = tl.abs(_read_token(token_pointer, weight, expert, columns, L))
                # A GPU's maximum ignores NaN. Map NaN to infinity, so that the token becomes NaN.
                peaks = tl.maximum(peaks, tl.where(sizes == sizes, sizes, float("inf")))
            scale = tl.math.div_rn(tl.max(peaks), 127.0 if MODE == "int8" else 448.0)
            divisor = tl.where(scale == 0, 1.0, scale)
        for start in range(0, WIDTH if token_scales is None else L.columns, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            if token_scales is None:
                columns += tl.program_id(1) * WIDTH
            values = _read_token(token_pointer, weight, expert, columns, L)
            if token_scales is not None:
                values = tl.math.div_rn(values, divisor)
            if MODE == "int8" or MODE == "fp8":
                values = _rounded(values, MODE)
            if output.dtype.element_ty == tl.int8 and MODE == "fp8":
                # The e4m3 bits are stored in an int8. This is the inverse of `from_e4m3`.
                bits = (values * 2.0**-120).to(tl.int32, bitcast=True)
                ready = ((bits >> 20) & 0x7F) | ((bits >> 24) & 0x80)
            else:
                ready = values
            tl.store(output + token * L.columns + columns, ready, columns < L.columns)
        if token_scales is not None:
            tl.store(token_scales + token, scale + scale * 0.0)  # This turns infinity into NaN.
