"""Declares the native ops, and their shapes for tracing. native/*_ops.cpp implement them."""

from typing import Any

import torch
from torch import Tensor

from tsquant.kernels.cpu.descriptor import group_count, packed_shape, padded_columns, stored_widths

# Ops name a dtype by its position here.
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("tsquant", "FRAGMENT")
_LAYOUT = "Tensor? levels, int descriptor, int rows, int columns"
_MAPS = "Tensor? column_scale, Tensor? permutation"
_WEIGHT = f"{_MAPS}, {_LAYOUT}, Tensor? energies=None"
_PROJECTION = (
    "Tensor packed{0}, Tensor format{0}, Tensor? column_scale{0}, Tensor? permutation{0}, "
    "Tensor? energies{0}, Tensor? bias{0}, int rows{0}"
)
# An op for each number of weights, because Inductor's C++ calls an op with a list through Python.
_LINEARS = tuple(
    f"cpu_linears{count}(Tensor input, int columns, "
    f"{', '.join(map(_PROJECTION.format, range(count)))}) -> ({', '.join(['Tensor'] * count)})"
    for count in (1, 2, 3)
)
_ATTENTION = (
    "cpu_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, "
    "bool is_causal, int backend) -> Tensor"
)
SCHEMAS = (
    *_LINEARS,
    _ATTENTION,
    f"cpu_pack(Tensor codes, Tensor scales, Tensor zeros, Tensor outer, {_LAYOUT}) -> Tensor",
    f"cpu_unpack(Tensor packed, {_LAYOUT}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"cpu_energies(Tensor packed, {_LAYOUT}) -> Tensor",
    f"cpu_linear(Tensor input, Tensor packed, Tensor? bias, {_WEIGHT}) -> Tensor",
    f"cpu_grouped_linear(Tensor input, Tensor packed, Tensor ends, {_WEIGHT}) -> Tensor",
    f"cpu_dequantize(Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    f"cpu_lookup(Tensor indices, Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    f"cpu_search(Tensor weight, Tensor importance, Tensor targets, {_LAYOUT}) -> Tensor",
)
for _schema in SCHEMAS:
    # Or Inductor would copy the cache of keys to the strides that it had while tracing.
    _layout = (torch.Tag.flexible_layout,) if _schema is _ATTENTION else ()
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, *_layout))

pack = torch.ops.tsquant.cpu_pack.default
unpack = torch.ops.tsquant.cpu_unpack.default
energies = torch.ops.tsquant.cpu_energies.default
linear = torch.ops.tsquant.cpu_linear.default
grouped_linear = torch.ops.tsquant.cpu_grouped_linear.default
dequantize = torch.ops.tsquant.cpu_dequantize.default
lookup = torch.ops.tsquant.cpu_lookup.default
search = torch.ops.tsquant.cpu_search.default
attention = torch.ops.tsquant.cpu_attention.default
linears = [getattr(torch.ops.tsquant, schema.partition("(")[0]).default for schema in _LINEARS]


@torch.library.register_fake(pack, lib=_library)
def _pack_shape(codes: Tensor, *arguments: Any) -> Tensor:
    return codes.new_empty(packed_shape(*arguments[-3:]))


@torch.library.register_fake(unpack, lib=_library)
def _unpack_shapes(packed: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, descriptor, rows, columns = arguments
    return tuple(packed.new_empty(rows, width) for width in stored_widths(descriptor, columns))


@torch.library.register_fake(energies, lib=_library)
def _energies_shape(packed: Tensor, *arguments: Any) -> Tensor:
    return packed.new_empty(1, padded_columns(arguments[-1]))


@torch.library.register_fake(grouped_linear, lib=_library)
@torch.library.register_fake(linear, lib=_library)
def _linear_shape(input: Tensor, *arguments: Any) -> Tensor:
    rows = arguments[6]
    return input.new_empty(*input.shape[:-1], rows)


def _linears_shapes(input: Tensor, columns: int, *projections: Any) -> Tensor | tuple[Tensor, ...]:
    outputs = tuple(input.new_empty(*input.shape[:-1], rows) for rows in projections[6::7])
    return outputs if len(outputs) > 1 else outputs[0]


for _op in linears:
    torch.library.register_fake(_op, _linears_shapes, lib=_library)


@torch.library.register_fake(attention, lib=_library)
def _attention_shape(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])


@torch.library.register_fake(dequantize, lib=_library)
def _dequantize_shape(packed: Tensor, float_type: int, *arguments: Any) -> Tensor:
    return packed.new_empty(arguments[-2:], dtype=FLOAT_TYPES[float_type])


@torch.library.register_fake(lookup, lib=_library)
def _lookup_shape(indices: Tensor, packed: Tensor, float_type: int, *arguments: Any) -> Tensor:
    return packed.new_empty((*indices.shape, arguments[-1]), dtype=FLOAT_TYPES[float_type])


@torch.library.register_fake(search, lib=_library)
def _search_shape(weight: Tensor, importance: Tensor, *arguments: Any) -> Tensor:
    *_, descriptor, rows, columns = arguments
    return importance.new_empty(rows, group_count(descriptor, columns))
