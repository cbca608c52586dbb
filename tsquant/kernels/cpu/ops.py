"""Declares the native ops, and their shapes for tracing. native/ops.cpp implements them."""

import torch
from torch import Tensor

from tsquant.kernels.cpu.descriptor import group_count, packed_shape, stored_widths

# Ops name a dtype by its position here.
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("tsquant", "FRAGMENT")
_LAYOUT = "int descriptor, int rows, int columns"
for _schema in (
    "cpu_pack(Tensor codes, Tensor scales, Tensor zeros, Tensor outer_scales, Tensor levels, "
    f"{_LAYOUT}) -> Tensor",
    f"cpu_unpack(Tensor packed, {_LAYOUT}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"cpu_linear(Tensor input, Tensor packed, Tensor? bias, {_LAYOUT}) -> Tensor",
    f"cpu_grouped_linear(Tensor input, Tensor packed, Tensor ends, {_LAYOUT}) -> Tensor",
    f"cpu_dequantize(Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    f"cpu_lookup(Tensor indices, Tensor packed, int float_type, {_LAYOUT}) -> Tensor",
    "cpu_search(Tensor weight, Tensor importance, Tensor levels, Tensor targets, "
    f"{_LAYOUT}) -> Tensor",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))

pack = torch.ops.tsquant.cpu_pack.default
unpack = torch.ops.tsquant.cpu_unpack.default
linear = torch.ops.tsquant.cpu_linear.default
grouped_linear = torch.ops.tsquant.cpu_grouped_linear.default
dequantize = torch.ops.tsquant.cpu_dequantize.default
lookup = torch.ops.tsquant.cpu_lookup.default
search = torch.ops.tsquant.cpu_search.default


@torch.library.register_fake(pack, lib=_library)
def _pack_shape(
    codes: Tensor, scales: Tensor, zeros: Tensor, outer_scales: Tensor, levels: Tensor, *layout: int
) -> Tensor:
    return codes.new_empty(packed_shape(*layout))


@torch.library.register_fake(unpack, lib=_library)
def _unpack_shapes(packed: Tensor, descriptor: int, rows: int, columns: int) -> tuple[Tensor, ...]:
    return tuple(packed.new_empty(rows, width) for width in stored_widths(descriptor, columns))


@torch.library.register_fake(grouped_linear, lib=_library)
@torch.library.register_fake(linear, lib=_library)
def _linear_shape(
    input: Tensor, packed: Tensor, extra: Tensor | None, descriptor: int, rows: int, columns: int
) -> Tensor:
    return input.new_empty(*input.shape[:-1], rows)


@torch.library.register_fake(dequantize, lib=_library)
def _dequantize_shape(packed: Tensor, float_type: int, descriptor: int, *shape: int) -> Tensor:
    return packed.new_empty(shape, dtype=FLOAT_TYPES[float_type])


@torch.library.register_fake(lookup, lib=_library)
def _lookup_shape(
    indices: Tensor, packed: Tensor, float_type: int, descriptor: int, rows: int, columns: int
) -> Tensor:
    return packed.new_empty((*indices.shape, columns), dtype=FLOAT_TYPES[float_type])


@torch.library.register_fake(search, lib=_library)
def _search_shape(
    weight: Tensor, importance: Tensor, levels: Tensor, targets: Tensor, *layout: int
) -> Tensor:
    descriptor, rows, columns = layout
    return importance.new_empty(rows, group_count(descriptor, columns))
