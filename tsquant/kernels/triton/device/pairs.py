"""Dequantizes a tile to a 16-bit float type, two weights to an instruction.

This rounds the scale to that type before it multiplies, so a weight may differ from the exact one
of `dequant.py` in its last bit.
"""

import triton
import triton.language as tl

from tsquant.kernels.triton.device.codes import byte_codes, code_words, in_column_order
from tsquant.kernels.triton.device.dequant import group_values, inner_scales, outer_scales
from tsquant.kernels.triton.device.instructions import (
    halves,
    mask_and_flip,
    multiply_add,
    pick_bytes,
    twice,
)
from tsquant.kernels.triton.layout import Operands

# The two sign bits, as an int32. They are also the pair of -0.0, whose addition changes nothing.
_SIGNS = tl.constexpr(0x80008000 - (1 << 32))


@triton.constexpr_function
def _pair(value: float, dtype: tl.dtype) -> int:
    """Returns the pair that holds `value` twice. It must be a normal number of that type."""
    numerator, denominator = value.as_integer_ratio()
    exponent, width = numerator.bit_length() - denominator.bit_length(), dtype.fp_mantissa_width
    mantissa = int(abs(value) * 2.0 ** (width - exponent)) - (1 << width)
    pair = ((exponent + dtype.exponent_bias) << width | mantissa) * 0x10001
    return pair | _SIGNS.value if value < 0 else pair


@triton.constexpr_function
def _shrinking(layout: tl.constexpr, dtype: tl.dtype) -> float:
    """Returns by what factor `_elements` is too small."""
    return 64.0 if layout.element == "int" and dtype == tl.bfloat16 else 1.0


@triton.jit
def _integers(
    words: tl.tensor, MASK: tl.constexpr, L: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Converts the bits that MASK picks from each half of a word to `code - midpoint`.

    The bits of a code are taken as the mantissa of a float, which one multiply-add then corrects.
    """
    STEP: tl.constexpr = MASK & -MASK
    MIDDLE: tl.constexpr = 1 << (L.bits - 1)
    SIGN: tl.constexpr = 0x00800080 if L.bits == 8 else 0
    if DTYPE == tl.float16:
        # With this exponent, the float is 1024 plus its mantissa.
        floats = mask_and_flip(words, MASK * 0x10001, 0x64006400 | SIGN)
        FACTOR: tl.constexpr = 1 / STEP
        OFFSET: tl.constexpr = -1024 / STEP - MIDDLE
    else:
        # A mantissa of 7 bits is too short for that. But the bfloat16 whose bits are n is
        # n * 2^-133, up to n = 255. The greatest factor brings that to n / 64.
        floats = mask_and_flip(words, MASK * 0x10001, SIGN)
        FACTOR: tl.constexpr = 2.0**127 / STEP  # type: ignore[no-redef]
        OFFSET: tl.constexpr = -MIDDLE / 64  # type: ignore[no-redef]
    return multiply_add(floats, _pair(FACTOR, DTYPE), _pair(OFFSET, DTYPE), DTYPE)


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
def _levels(words: tl.tensor, codebook: tl.tuple, L: tl.constexpr) -> tl.tuple:
    """Looks up the eight nibbles of each word, and returns four pairs."""
    # The low 3 bits of a code pick a byte from each half of the codebook, and the top bit a half.
    within = words & 0x77777777
    which = mask_and_flip(words >> 1, 0x44444444, 0x32103210)
    pairs: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        planes: tl.tuple = ()
        for at in tl.static_range(0, 8, 4):
            plane = pick_bytes(codebook[at], codebook[at + 1], within >> shift)
            if L.bits == 4:
                upper = pick_bytes(codebook[at + 2], codebook[at + 3], within >> shift)
                plane = pick_bytes(plane, upper, which >> shift)
            planes += (plane,)
        pairs += (pick_bytes(*planes, 0x5140), pick_bytes(*planes, 0x7362))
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
        values = pick_bytes(units, 0, 0x9180)  # Each byte is sign-extended to 16 bits.
        if L.element == "int":
            values = _integers(values, 255, L, DTYPE)
        else:
            # This lines e4m3's mantissa up with DTYPE's. The factor makes up for the exponent bias.
            SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 3
            floats = values << SHIFT & (_SIGNS | 0x7F007F << SHIFT)
            FACTOR: tl.constexpr = _pair(2.0 ** (DTYPE.exponent_bias - 7), DTYPE)
            values = multiply_add(floats, FACTOR, _SIGNS, DTYPE)
    else:
        words = code_words(weight, rows, start, L, WIDTH)
        pairs: tl.tuple = ()
        if L.element == "levels":
            pairs = _levels(words[0], codebook, L)
        else:
            for p in tl.static_range(4):
                if L.bits > 4:
                    pairs += (_integers(words[p % 2] >> 8 * (p // 2), 127, L, DTYPE),)
                else:
                    pairs += (_integers(words[0] >> 8 * (p // 2), 15 << 4 * (p % 2), L, DTYPE),)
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
        scales = inner_scales(weight, rows, start, L, WIDTH, False)
        offsets = _SIGNS
        if L.zero_point != "":
            # The offset is the value of the midpoint. It is small, so rounding it costs little.
            centres = scales * (1 << (L.bits - 1))
            if L.zero_point == "int":
                zeros = group_values(weight.zero_point, rows, start, L, WIDTH).to(tl.float32)
                centres -= scales * zeros
            else:
                centres += inner_scales(weight, rows, start, L, WIDTH, True)
            offsets = twice(centres / _shrinking(L, DTYPE), DTYPE)[:, :, None]
        values = values.reshape(rows.shape[0], scales.shape[1], WIDTH // 2 // scales.shape[1])
        values = multiply_add(values, twice(scales, DTYPE)[:, :, None], offsets, DTYPE)
    return halves(values, DTYPE).reshape(rows.shape[0], WIDTH)


@triton.jit
def row_factors(
    weight: Operands, rows: tl.tensor, L: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns what `decode_pairs` leaves out, which multiplies the sum of each row."""
    factors = outer_scales(weight, rows, L) * _shrinking(L, DTYPE)
    if L.has_row_scale:
        factors *= inner_scales(weight, rows, 0, L, 32, False)
    return factors
