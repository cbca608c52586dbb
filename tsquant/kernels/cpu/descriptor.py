"""Encodes a format for native/layout.cpp, and computes the sizes of the layout in layout.h."""

import math
from collections.abc import Sequence
from functools import cache
from typing import get_args

from tsquant.formats import Activations, Format
from tsquant.formats.bits import row_bytes
from tsquant.formats.format import Element, ScaleType
from tsquant.formats.scales import STORAGE_DTYPES

_FIELD_BITS = 5
# The positions of the descriptor's fields.
_ELEMENT, _BITS, _GROUP_SIZE, _SCALE_TYPE, _ZERO_POINT, _OUTER_SCALE = range(6)
_ACTIVATIONS, _SUPER_SHIFT = 7, 9
_SCALE_TYPES = (*get_args(ScaleType), "paired", "nested", "nested pair")
PANEL_ROWS = 16
TABLE_LEVELS = 16
_CHUNK_COLUMNS = 32
_LINE_BYTES = 64
# A column's energy takes a byte, which is too much overhead for a column of fewer bits than this.
_LEAST_BITS_WITH_ENERGIES = 256


def _level_factor(format: Format) -> int:
    """Returns the factor that makes every codebook entry an int8 value, or 0 if there is none."""
    for factor in (1, 2):
        if format.levels and all(level * factor in range(-128, 128) for level in format.levels):
            return factor
    return 0


def _scale_type(format: Format) -> str:
    if format.super_group:
        return "nested pair" if format.shares_scale_byte else "nested"
    return "paired" if format.has_paired_scales else format.scale_type


@cache
def describe(format: Format, backend: int) -> int:
    """Packs a format and a backend into one descriptor, as each op argument costs time per call."""
    fields = (
        get_args(Element).index(format.element),
        format.bits,
        0 if format.group_size == "row" else format.group_size // 16,
        _SCALE_TYPES.index(_scale_type(format)),
        (None, "int", "float").index(format.zero_point),
        format.outer_scale is not None,
        _level_factor(format),
        get_args(Activations).index(format.activations),
        backend,
        int(math.log2(format.groups_per_super_group)),
        format.rotation,
    )
    return sum(field << _FIELD_BITS * position for position, field in enumerate(fields))


def _field(descriptor: int, position: int) -> int:
    return (descriptor >> (_FIELD_BITS * position)) % (1 << _FIELD_BITS)


def group_count(descriptor: int, columns: int) -> int:
    return -(-columns // (16 * _field(descriptor, _GROUP_SIZE) or columns))


def stored_widths(descriptor: int, columns: int) -> tuple[int, int, int, int]:
    """Returns the bytes in one row of the codes, scales, zero points and second-level scales."""
    groups = group_count(descriptor, columns)
    codes = row_bytes(columns, _field(descriptor, _BITS))
    scale_type = _SCALE_TYPES[_field(descriptor, _SCALE_TYPE)]
    zero_point = _field(descriptor, _ZERO_POINT)
    if scale_type == "paired":
        return codes, groups, 0, 2
    if scale_type not in STORAGE_DTYPES:
        super_groups = -(-groups // 2 ** _field(descriptor, _SUPER_SHIFT))
        zeros = groups if zero_point and scale_type == "nested" else 0
        return codes, groups, zeros, super_groups * (4 if zero_point else 2)
    scale_size = STORAGE_DTYPES[scale_type].itemsize
    zero_size = (0, 1, scale_size)[zero_point]
    return codes, groups * scale_size, groups * zero_size, 4 * _field(descriptor, _OUTER_SCALE)


def packed_shape(descriptor: int, rows: int, columns: int) -> tuple[int, int]:
    """Returns the number of 16-row panels in a packed weight, and the bytes in each."""
    head_bytes = PANEL_ROWS * sum(stored_widths(descriptor, columns)[1:])
    code_cache_lines = -(-columns // _CHUNK_COLUMNS) * _field(descriptor, _BITS)
    cache_lines = -(-head_bytes // _LINE_BYTES) + code_cache_lines
    return -(-rows // PANEL_ROWS), cache_lines * _LINE_BYTES


def padded_columns(columns: int) -> int:
    return -(-columns // _CHUNK_COLUMNS) * _CHUNK_COLUMNS


def needs_energies(descriptor: int) -> bool:
    """Returns whether products may round their input, for which they need column energies."""
    activations = get_args(Activations)[_field(descriptor, _ACTIVATIONS)]
    return activations == "auto" and get_args(Element)[_field(descriptor, _ELEMENT)] != "e4m3"


def stores_energies(format: Format, rows: int) -> bool:
    """Returns whether a weight stores its columns' energies (sums of squares).

    Energies decide how finely activations are rounded. If not stored, each call measures them.
    """
    return needs_energies(describe(format, 0)) and rows * format.bits >= _LEAST_BITS_WITH_ENERGIES


def packed_nbytes(format: Format, shape: Sequence[int]) -> int:
    """Returns the packed size of an `[experts,] out, in` weight. No kernel's layout is larger."""
    *experts, rows, columns = shape
    panels = math.prod(packed_shape(describe(format, 0), rows, columns))
    column_maps = 4 * columns * sum((format.column_scale, format.permutation))
    levels = 4 * TABLE_LEVELS if format.levels else 0
    return math.prod(experts) * (panels + column_maps + levels)
