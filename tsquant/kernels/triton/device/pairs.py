"""Dequantizes a tile to a 16-bit float type, two weights to an instruction.

A "pair" is an int32 that holds the bits of two neighbouring weights, the first in its low half. The
scale is rounded to the 16-bit type before it multiplies, so a weight may differ from the exact one
of `dequant.py` in its last bit.
"""

import triton
import triton.language as tl

from tsquant.kernels.triton.device.codes import byte_codes, code_words, in_column_order
from tsquant.kernels.triton.device.dequant import group_values, inner_scales, outer_scales
from tsquant.kernels.triton.device.instructions import pick_bytes
from tsquant.kernels.triton.layout import Operands


@triton.constexpr_function
def _shrinking(layout: tl.constexpr, dtype: tl.dtype) -> float:
    """Returns by what factor `_elements` is too small."""
    is_integer = layout.element == "int" or layout.level_step != 0
    return 64.0 if is_integer and dtype == tl.bfloat16 else 1.0


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _multiply_add(
    pairs: tl.tensor, factor: tl.tensor, offset: tl.tensor | None, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns `pairs * factor + offset` for both halves, which ptxas makes one instruction of."""
    low, high = _halves(pairs, DTYPE)
    # If the low halves came first, ptxas would swap the two before and after the instruction.
    if offset is None:
        high, low = high * factor, low * factor
    else:
        high, low = tl.fma(high, factor, offset), tl.fma(low, factor, offset)
    bits = high.to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return bits | low.to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _integers(
    pairs: tl.tensor, STEP: tl.constexpr, MIDDLE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Converts a pair of integers n, from 0 to 255, to the floats `n / STEP - MIDDLE`.

    The bits of n are taken as the mantissa of a float, which one exact multiply-add corrects.
    """
    if DTYPE == tl.float16:
        pairs |= 0x64006400  # With this exponent, the float is 1024 plus its mantissa.
        factor, offset = tl.full((), 1 / STEP, DTYPE), tl.full((), -1024 / STEP - MIDDLE, DTYPE)
    else:
        # A mantissa of 7 bits is too short for that. But the bfloat16 whose bits are n is
        # n * 2^-133, up to n = 255. The greatest factor brings that to n / 64.
        factor, offset = tl.full((), 2.0**127 / STEP, DTYPE), tl.full((), -MIDDLE / 64, DTYPE)
    return _multiply_add(pairs, factor, offset, DTYPE)


@triton.jit
def load_codebook(weight: Operands, L: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Returns the codebook as 8 words, which stay in registers: its low bytes, then its high."""
    words: tl.tuple = ()
    if L.element == "levels":
        # Triton unpacks in the operand's layout only if all inputs are constants or loaded tiles.
        first: tl.tensor = weight.levels
        first += (16 if DTYPE == tl.bfloat16 else 48) + tl.arange(0, 4)[None, None, :]
        for index in tl.static_range(8):
            words += (tl.load(first + 4 * index),)
    return words


@triton.jit
def _levels(words: tl.tensor, codebook: tl.tuple, L: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Looks up the eight nibbles of each word, and returns four pairs."""
    # The low 3 bits of a code pick a byte from each half of the codebook, and the top bit a half.
    which = words >> 1 & 0x44444444 | 0x32103210
    pairs: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        planes: tl.tuple = ()
        for at in tl.static_range(0, 4 if L.level_step else 8, 4):
            plane = pick_bytes(codebook[at], codebook[at + 1], words >> shift)
            if L.bits == 4:
                upper = pick_bytes(codebook[at + 2], codebook[at + 3], words >> shift)
                plane = pick_bytes(plane, upper, which >> shift)
            planes += (plane,)
        if L.level_step:  # The codebook is bytes, which takes half the lookups.
            first, second = planes[0] & 0x00FF00FF, pick_bytes(planes[0], 0, 0x4341)
            pairs += (_integers(first, L.level_step, 128 // L.level_step, DTYPE),)
            pairs += (_integers(second, L.level_step, 128 // L.level_step, DTYPE),)
        else:
            pairs += (pick_bytes(*planes, 0x6240), pick_bytes(*planes, 0x7351))
    return pairs


@triton.jit
def _elements(
    weight: Operands,
    codebook: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the values of the codes in pairs. Integers are centred on their midpoint."""
    if L.bits == 8:
        units = byte_codes(weight, rows, start, L, WIDTH, tl.uint16).to(tl.int32)
        if L.element == "int":
            values = _integers(pick_bytes(units ^ 0x8080, 0, 0x4140), 1, 128, DTYPE)
        else:
            # This lines e4m3's mantissa up with DTYPE's. The factor makes up for the exponent bias.
            codes = pick_bytes(units, 0, 0x1404)
            sizes = (codes & 0x7F007F00) >> 11 - DTYPE.fp_mantissa_width
            factor = tl.full((), 2.0 ** (DTYPE.exponent_bias - 7), DTYPE)
            values = _multiply_add(codes & ~0x7FFF7FFF | sizes, factor, None, DTYPE)
    else:
        words = code_words(weight, rows, start, L, WIDTH)
        pairs: tl.tuple = ()
        if L.element == "levels":
            pairs = _levels(words[0], codebook, L, DTYPE)
        else:
            for p in tl.static_range(4):
                if L.bits > 4:
                    codes = words[p % 2] >> 8 * (p // 2) & 0x007F007F
                else:  # The high nibble of a byte stays in place, as 16 times its code.
                    codes = words[0] >> 8 * (p // 2) & 0x000F000F << 4 * (p % 2)
                pairs += (
                    _integers(codes, 16 ** (p % 2) if L.bits <= 4 else 1, 1 << (L.bits - 1), DTYPE),
                )
        values = in_column_order(pairs)
    return values


@triton.jit
def decode_pairs(
    weight: Operands,
    codebook: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the tile in DTYPE, in the stored basis, without the factors of `row_factors`."""
    values = _elements(weight, codebook, rows, start, L, WIDTH, DTYPE)
    if not L.has_row_scale:
        scales, offsets = inner_scales(weight, rows, start, L, WIDTH, False), None
        if L.zero_point != "":
            # The offset is the value of the midpoint. It is small, so rounding it costs little.
            centres = scales * (1 << (L.bits - 1))
            if L.zero_point == "int":
                zeros = group_values(weight.zero_point, rows, start, L, WIDTH).to(tl.float32)
                centres -= scales * zeros
            else:
                centres += inner_scales(weight, rows, start, L, WIDTH, True)
            offsets = (centres * (1 / _shrinking(L, DTYPE))).to(DTYPE)[:, :, None]
        values = values.reshape(rows.shape[0], scales.shape[1], WIDTH // 2 // scales.shape[1])
        values = _multiply_add(values, scales.to(DTYPE)[:, :, None], offsets, DTYPE)
    low, high = _halves(values, DTYPE)
    return tl.join(low, high).reshape(rows.shape[0], WIDTH)


@triton.jit
def row_factors(
    weight: Operands, rows: tl.tensor, L: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns what `decode_pairs` leaves out, which multiplies the sum of each row."""
    factors = outer_scales(weight, rows, L) * _shrinking(L, DTYPE)
    if L.has_row_scale:
        factors *= inner_scales(weight, rows, 0, L, 32, False)
    return factors
