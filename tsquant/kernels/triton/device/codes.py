"""Loads and unpacks the codes of a tile, for a weight whose `Layout` is L.

A tile is WIDTH columns from `start`, of the int64 `rows`, which index the rows of all experts.
`layout.py` describes the fields of a code. The field of SIZE bits starts at bit
`L.bits & -2 * SIZE`, which is the total width of the wider fields.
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
    weight: Operands, rows: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    first = weight.codes.to(tl.pointer_type(tl.int8)) + rows * L.padded_columns
    return load_rows(first, start, WIDTH, L.padded_columns)


@triton.jit
def _load_field(
    first: tl.tensor, start: tl.tensor, L: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    OCTETS: tl.constexpr = L.padded_columns // 8
    UNIT: tl.constexpr = tl.int32 if SIZE == 4 else tl.int16 if SIZE == 2 else tl.int8
    units = (first + (L.bits & -2 * SIZE) * OCTETS).to(tl.pointer_type(UNIT))
    return load_rows(units, start // 8, WIDTH // 8, OCTETS).to(tl.int32)


@triton.jit
def _moved_field(
    words: tl.tensor, L: tl.constexpr, SIZE: tl.constexpr, COLUMN: tl.constexpr, PLACE: tl.constexpr
) -> tl.tensor:
    """Extracts one field of one code, shifted so that the code would start at bit PLACE."""
    SOURCE: tl.constexpr = SIZE * COLUMN
    TARGET: tl.constexpr = (L.bits & -2 * SIZE) + PLACE
    if SOURCE > TARGET:
        words >>= SOURCE - TARGET
    elif SOURCE < TARGET:
        words <<= TARGET - SOURCE
    return words & (((1 << SIZE) - 1) << TARGET)


@triton.jit
def _plane(
    fields: tl.tuple, L: tl.constexpr, COLUMN: tl.constexpr, MIDDLE: tl.constexpr
) -> tl.tensor:
    """Extracts the code at position COLUMN from each word of eight codes.

    With MIDDLE, the code goes to bit PLACE of the float32 2^(23 - PLACE), where that bit is worth
    1, and the power of two is subtracted. So most codes need no shift, and none needs the GPU's
    slow int-to-float conversion.
    """
    PLACE: tl.constexpr = 0 if MIDDLE is None else L.field_sizes[0] * COLUMN % 16
    # The grid's depth is 1, which the compiler cannot know. So the exponent stays in a register,
    # and one instruction applies both the exponent and the mask.
    plane: tl.tensor = 0 if MIDDLE is None else tl.num_programs(2) * ((127 + 23 - PLACE) << 23)
    for index in tl.static_range(len(fields)):
        plane |= _moved_field(fields[index], L, L.field_sizes[index], COLUMN, PLACE)
    if MIDDLE is not None:
        plane = plane.to(tl.float32, bitcast=True) - ((1 << (23 - PLACE)) + MIDDLE)
    return plane


@triton.jit
def narrow_codes(
    weight: Operands,
    rows: tl.tensor,
    start: tl.tensor,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    MIDDLE: tl.constexpr,
) -> tl.tensor:
    """Returns codes of under 8 bits as int32, or as float32 `code - MIDDLE` if that is given."""
    first = weight.codes + rows * (L.padded_columns // 8 * L.bits)
    fields: tl.tuple = ()
    planes: tl.tuple = ()
    for index in tl.static_range(len(L.field_sizes)):
        fields += (_load_field(first, start, L, WIDTH, L.field_sizes[index]),)
    for column in tl.static_range(8):
        planes += (_plane(fields, L, column, MIDDLE),)
    # Each join adds a last axis, so this nesting gives the order 0 to 7. Joins keep a word's codes
    # in the thread that loaded it, where a broadcast would scatter them.
    evens = tl.join(tl.join(planes[0], planes[4]), tl.join(planes[2], planes[6]))
    odds = tl.join(tl.join(planes[1], planes[5]), tl.join(planes[3], planes[7]))
    return tl.join(evens, odds).reshape(rows.shape[0], WIDTH)
