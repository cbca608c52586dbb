"""Loads the codes of a tile, for a weight whose `Layout` is L. `layout.py` describes their order.

A tile is WIDTH columns from `start`, of the int64 `rows`, which index the rows of all experts.
"""

import triton
import triton.language as tl

from tsquant.kernels.triton.layout import Operands


@triton.jit
def load_rows(
    first: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """Loads COUNT entries from each row of LENGTH entries. COUNT must divide `start`."""
    places = tl.multiple_of(start, COUNT) + tl.arange(0, COUNT)[None, :]
    if LENGTH % COUNT == 0:
        entries = tl.load(first[:, None] + places)
    else:
        entries = tl.load(first[:, None] + places, places < LENGTH, 0)
    return entries


@triton.jit
def byte_codes(
    weight: Operands,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Loads codes of 8 bits, in integers of type UNIT."""
    SIZE: tl.constexpr = UNIT.primitive_bitwidth // 8
    first = (weight.codes + rows * L.padded_columns).to(tl.pointer_type(UNIT))
    return load_rows(first, start // SIZE, WIDTH // SIZE, L.padded_columns // SIZE)


@triton.jit
def _spread_field(
    first: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Loads the field of SIZE bits, and moves each of eight codes to a nibble of an int32."""
    OCTETS: tl.constexpr = L.padded_columns // 8
    UNIT: tl.constexpr = tl.int32 if SIZE == 4 else tl.uint16 if SIZE == 2 else tl.uint8
    # `L.bits & -2 * SIZE` is the total width of the wider fields, which come first.
    units = (first + (L.bits & -2 * SIZE) * OCTETS).to(tl.pointer_type(UNIT))
    words = load_rows(units, start // 8, WIDTH // 8, OCTETS).to(tl.int32)
    if SIZE == 2:
        words = (words | words << 14) & 0x33333333
    elif SIZE == 1:
        words |= words << 7
        words = (words | words << 14) & 0x11111111
    return words.reshape(first.shape[0], WIDTH // 32, 4)


@triton.jit
def code_words(
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns codes of under 8 bits in words of shape `[rows, chunks, threads]`.

    Up to 4 bits, the first word has a thread's eight codes in its nibbles, and the second is
    unused. Wider codes take a byte each: the first word has the even ones, and the second the odd.
    """
    first = weight.codes + rows * (L.padded_columns // 8 * L.bits)
    rest: tl.tensor = 0
    if L.bits & 2:
        rest = _spread_field(first, start, L, WIDTH, 2)
    if L.bits & 1:
        rest |= _spread_field(first, start, L, WIDTH, 1) << (L.bits & 2)
    low = rest if L.bits < 4 else _spread_field(first, start, L, WIDTH, 4)
    if L.bits > 4:
        even, odd = low & 0x0F0F0F0F, low >> 4 & 0x0F0F0F0F
        low, rest = even | rest << 4 & 0x70707070, odd | rest & 0x70707070
    return low, rest


@triton.jit
def in_column_order(pairs: tl.tuple) -> tl.tensor:
    """Joins one int32 for each of a thread's four pairs into `[rows, pairs of columns]`."""
    # Joins keep the values in the thread that computed them, where a broadcast would scatter them.
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return joined.permute(0, 1, 3, 4, 2).reshape(joined.shape[0], 16 * joined.shape[1])


@triton.jit
def narrow_codes(
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns a tile of codes of under 8 bits, as int32."""
    words = code_words(weight, rows, start, L, WIDTH)
    pairs: tl.tuple = ()
    for p in tl.static_range(4):
        if L.element == "levels":
            pairs += (words[0] >> 16 * (p // 2) + 4 * (p % 2),)
        elif L.bits > 4:
            pairs += (words[p % 2] >> 8 * (p // 2),)
        else:
            pairs += (words[0] >> 4 * p,)
    both = in_column_order(pairs)
    codes = tl.join(both, both >> (8 if L.element == "levels" else 16))
    return codes.reshape(rows.shape[0], WIDTH) & ((1 << L.bits) - 1)
