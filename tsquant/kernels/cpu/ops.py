"""Declares the native ops, and their shapes for tracing. native/ops.cpp implements them."""

from typing import Any

import torch
from torch import Tensor

from tsquant.kernels.cpu.descriptor import group_count, packed_shape, stored_widths

# Ops name a dtype by its position here.
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("tsquant", "FRAGMENT")
_LAYOUT = "Tensor? levels, int descriptor, int rows, int columns"
_MAPS = "Tensor? column_scale, Tensor? permutation"
SCHEMAS = (
    f"cpu_pack(Tensor codes, Tensor scales, Tensor zeros, Tensor outer, {_LAYOUT}) -> Tensor",
    f"cpu_unpack(Tensor packed, {_LAYOUT}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"cpu_linear(Tensor input, Tensor packed, Tensor? bias, {_MAPS}, {_LAYOUT}) -> Tensor",
    f"cpu_grouped_linear(Tensor input, Tensor packed, Tensor ends, {_MAPS}, {_LAYOUT}) -> Tensor",
    f"cpu_dequantize(Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    f"cpu_lookup(Tensor indices, Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    f"cpu_search(Tensor weight, Tensor importance, Tensor targets, {_LAYOUT}) -> Tensor",
)
for _schema in SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))

pack = torch.ops.tsquant.cpu_pack.default
unpack = torch.ops.tsquant.cpu_unpack.default
linear = torch.ops.tsquant.cpu_linear.default
grouped_linear = torch.ops.tsquant.cpu_grouped_linear.default
dequantize = torch.ops.tsquant.cpu_dequantize.default
lookup = torch.ops.tsquant.cpu_lookup.default
search = torch.ops.tsquant.cpu_search.default


@torch.library.register_fake(pack, lib=_library)
def _pack_shape(codes: Tensor, *arguments: Any) -> Tensor:
    return codes.new_empty(packed_shape(*arguments[-3:]))


@torch.library.register_fake(unpack, lib=_library)
def _unpack_shapes(packed: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, descriptor, rows, columns = arguments
    return tuple(packed.new_empty(rows, width) for width in stored_widths(descriptor, columns))


@torch.library.register_fake(grouped_linear, lib=_library)
@torch.library.register_fake(linear, lib=_library)
def _linear_shape(input: Tensor, *arguments: Any) -> Tensor:
    *_, rows, _ = arguments
    return input.new_empty(*input.shape[:-1], rows)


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
