"""Converts between the bytes of a GGUF tensor and a stored weight, without changing a value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.formats import FORMATS, Components, Format, StoredWeight, component_specs
from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.codec import group_parameters
from tsquant.formats.stored import take_rows
from tsquant.interop.gguf.block_layouts import LAYOUTS

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
READABLE_TYPES = (*FLOAT_TYPES, *LAYOUTS)
# Rows are converted in batches of this many weights, whose temporaries stay in the cache.
_BATCH_ELEMENTS = 1 << 20


class InexactScales(ValueError):
    """A weight has scales that float16, in which GGML stores them, cannot represent."""


def block_type(format: Format, columns: int) -> str | None:
    """Returns the smallest GGML type that represents every value of `format`, if there is one."""
    if format.super_group:
        bare = replace(format, activations="auto", column_scale=False, permutation=False)
        fitting = (name for name, layout in LAYOUTS.items() if columns % layout.width == 0)
        return next((name for name in fitting if LAYOUTS[name].format == bare), None)
    if format.scale_type == "e8m0":
        is_mxfp4 = format.levels == FORMATS["mxfp4"].levels and not format.outer_scale
        return "MXFP4" if is_mxfp4 else None
    if format.element != "int":
        return "IQ4_NL" if format.levels == FORMATS["lut4"].levels else None
    if format.zero_point == "float":
        return "Q4_1" if format.bits <= 4 else "Q5_1" if format.bits == 5 else None
    # Subtracting the zero point from a code takes one more bit.
    needed = format.bits + (format.zero_point == "int")
    return next((f"Q{bits}_0" for bits in (4, 5, 8) if needed <= bits), None)


def _batches(rows: int, columns: int) -> Iterator[slice]:
    height = max(1, _BATCH_ELEMENTS // columns)
    return (slice(first, first + height) for first in range(0, rows, height))


def decode_tensor(type_name: str, data: Tensor, shape: Sequence[int]) -> Tensor | StoredWeight:
    """Reads a tensor of one of `READABLE_TYPES`. `data` has a row of bytes for each of its rows."""
    if type_name in FLOAT_TYPES:
        return data.contiguous().view(FLOAT_TYPES[type_name]).view(*shape)
    layout, rows, columns = LAYOUTS[type_name], math.prod(shape[:-1]), shape[-1]
    specs = component_specs(layout.format, (rows, columns))
    components = {
        name: data.new_empty(spec.shape, dtype=spec.dtype) for name, spec in specs.items()
    }
    data = data.reshape(rows, -1)
    for batch in _batches(rows, columns):
        values = layout.read(data[batch].reshape(-1, layout.nbytes))
        values["qdata"] = pack_bits(values["qdata"], layout.format.bits)
        for name, component in components.items():
            component[batch].view(torch.uint8).view(values[name].shape).copy_(values[name])
    components = {name: each.view(*shape[:-1], -1) for name, each in components.items()}
    return StoredWeight(components, layout.format, tuple(shape))


def _as_float16(scales: Tensor) -> Tensor:
    cast = scales.half()
    if changed := int((cast.float() != scales).sum()):
        raise InexactScales(
            f"its readers take scales as torch.float16, which would change {changed:,} of them"
        )
    return cast


def _in_format(components: Components, old: Format, new: Format, columns: int) -> Components:
    """Returns a matrix's components in the format of its GGML type, with a byte for each code."""
    codes = unpack_bits(components["qdata"], old.bits, columns)
    if new.super_group:
        return components | {"qdata": codes}
    width = new.group_width(columns)
    groups = torch.arange(0, columns, width, device=codes.device) // old.group_width(columns)
    if new.scale_type == "e8m0":
        return {"qdata": codes, "scale": components["scale"][:, groups]}
    scale, zero = group_parameters(components, old)
    converted = {"qdata": codes, "scale": _as_float16(scale)[:, groups]}
    if zero is not None and new.zero_point:
        converted["zero_point"] = _as_float16(zero)[:, groups]
    elif new.element == "int":
        centre = old.midpoint if zero is None else zero[:, groups].to(torch.uint8)
        converted["qdata"] = codes.unflatten(1, (-1, width)) - centre + new.midpoint
    return converted


def encode_blocks(weight: StoredWeight) -> Tensor:
    """Returns a weight's blocks as bytes, shaped `[experts,] out, bytes in a row`.

    The blocks have the type that `block_type` names, in which codes may have more bits. Columns
    stay in their stored order, so the caller has to deal with a permutation.
    """
    *leading, columns = weight.matrix_shape
    layout, rows = LAYOUTS[str(block_type(weight.format, columns))], math.prod(leading)
    matrix = {
        name: each.expand(*leading, -1).reshape(rows, -1)
        for name, each in weight.components.items()
        if name != "permutation"
    }
    format = replace(weight.format, permutation=False)
    result = matrix["qdata"].new_empty(rows, columns // layout.width * layout.nbytes)
    for batch in _batches(rows, columns):
        blocks = result[batch].view(-1, layout.nbytes)
        converted = _in_format(take_rows(matrix, format, batch), format, layout.format, columns)
        values = {
            name: each.flatten().contiguous().view(torch.uint8).view(len(blocks), -1)
            for name, each in converted.items()
        }
        blocks.copy_(layout.write(values))
    return result.view(*leading, -1)
