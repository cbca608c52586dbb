"""Converts the fields of a torchao tensor to a `StoredWeight` with the same values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.errors import warn_once
from tsquant.formats import FORMATS, Format, StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.formats.validation import check_weight
from tsquant.interop.torchao.settings import KERNEL_OPTIONS, Fields, activations_of, plain
from tsquant.interop.unpacking import blockwise_weight, ceil_div, unpack_words


def _blockwise(
    format: Format, codes: Tensor, block: Sequence[int], **components: Tensor
) -> StoredWeight:
    """Builds a weight from unpacked codes, with the scale type of its `components`."""
    columns, width = codes.shape[-1], block[-1]
    if width < columns and width % 16:
        raise ValueError(f"its groups have {width} columns, which is no multiple of 16")
    format = replace(format, scale_type=plain(components["scale"].dtype))
    return blockwise_weight(format, pack_bits(codes, format.bits), columns, block, **components)


def _integers(fields: Fields) -> StoredWeight:
    if (name := fields.get("target_dtype", "int8")) == "int1":
        raise ValueError("it has 1 bit, and tsquant's integers have 2 to 8")
    format, components, zeros = FORMATS[name], {"scale": fields["scale"]}, fields.get("zero_point")
    middle = format.midpoint
    if zeros is not None and zeros.any():
        if zeros.is_floating_point() or zeros.min() < -middle or zeros.max().item() >= middle:
            raise ValueError(f"its zero points are not integers of {format.bits} bits")
        components["zero_point"] = (zeros.short() + middle).byte()
        format = replace(format, zero_point="int")
    codes = (fields["qdata"].short() + middle).byte()
    return _blockwise(format, codes, fields["block_size"], **components)


def _float8(fields: Fields) -> StoredWeight:
    codes, scale = fields["qdata"], fields["scale"].float()
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its elements are {codes.dtype}, and tsquant has only float8_e4m3fn")
    if not (block := fields.get("block_size")):
        counts = [1] * (codes.ndim - scale.ndim) + list(scale.shape)
        block = [side // count for side, count in zip(codes.shape, counts, strict=True)]
    return _blockwise(FORMATS["fp8"], codes.view(torch.uint8), block, scale=scale)


def _with_offsets(fields: Fields, codes: Tensor, scale: Tensor, middle: Tensor) -> StoredWeight:
    """Builds a weight from padded codes of 0 to 15, where code 8 has the value `middle`."""
    (*_, rows, columns), block = fields["shape"], fields["block_size"]
    groups = ceil_div(columns, block[-1])
    # Use float32, because the value of code 0 would be rounded in torchao's own dtype.
    scale, middle = (each.mT[..., :rows, :groups].float() for each in (scale, middle))
    format, codes = replace(FORMATS["int4"], zero_point="float"), codes[..., :rows, :columns]
    return _blockwise(format, codes, block, scale=scale, zero_point=middle - 8 * scale)


def _int4(fields: Fields) -> StoredWeight:
    codes = unpack_words(fields["qdata"], 4) ^ 8  # Flipping the top bit adds 8 to a signed code.
    return _with_offsets(fields, codes, fields["scale"], fields["zero_point"])


def _int4_tiles(fields: Fields) -> StoredWeight:
    """Reads codes in the order of an NVIDIA warp's registers: four lanes share 32 columns."""
    *experts, row_tiles, column_tiles, _, words = fields["qdata"].shape
    # The axes are: row tile, column tile, row, lane, word, even or odd column, pair of columns.
    codes = unpack_words(fields["qdata"], 4).view(-1, column_tiles, 8, 4, words, 2, 4)
    codes = codes.permute(0, 2, 1, 4, 6, 3, 5).reshape(*experts, 8 * row_tiles, -1)
    return _with_offsets(fields, codes, *fields["scale_and_zero"].unbind(-1))


def _microscaled(fields: Fields, name: str) -> StoredWeight:
    codes, scale = (fields[key].view(torch.uint8) for key in ("qdata", "scale"))
    format = replace(FORMATS[name], group_size=fields["block_size"], outer_scale=None)
    *leading, columns = shape = (*codes.shape[:-1], codes.shape[-1] * 8 // format.bits)
    groups = format.group_count(columns)
    if fields.get("is_swizzled_scales"):
        # Scales lie in tiles of 128 rows by 4 groups, each with four bands of 32 rows interleaved.
        blocks = scale.reshape(-1, ceil_div(groups, 4), 32, 4, 4).permute(0, 3, 2, 1, 4)
        scale = blocks.flatten(3).flatten(0, 2)[: math.prod(leading), :groups]
    components = {"qdata": codes, "scale": scale.reshape(*leading, groups)}
    if (outer := fields.get("per_tensor_scale")) is not None:
        components["outer_scale"] = outer.float().reshape(-1, 1).expand(math.prod(leading[:-1]), 1)
        components["outer_scale"] = components["outer_scale"].reshape(*leading[:-1], 1, 1)
        format = replace(format, outer_scale="tensor")
    return StoredWeight(components, format, shape)


def _mx(fields: Fields) -> StoredWeight:
    names = {"float8_e4m3fn": "mxfp8", "float4_e2m1fn_x2": "mxfp4"}
    if (element := fields["elem_dtype"]) not in names:
        raise ValueError(f"its elements are {element}, and tsquant has only {' and '.join(names)}")
    return _microscaled(fields, names[element])


_CONVERTERS: dict[str, Callable[[Fields], StoredWeight]] = {
    "Int8Tensor": _integers,
    "IntxUnpackedToInt8Tensor": _integers,
    "Float8Tensor": _float8,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": _int4_tiles,
    "MXTensor": _mx,
    "NVFP4Tensor": lambda fields: _microscaled(fields, "nvfp4"),
}
# The conversion accounts for these fields, or they only pick a kernel. Others get a warning.
_KNOWN_FIELDS = {
    *("qdata", "scale", "zero_point", "scale_and_zero", "per_tensor_scale", "act_pre_scale"),
    *("shape", "block_size", "dtype", "orig_dtype", "target_dtype", "elem_dtype", "reduce_range"),
    *("act_quant_kwargs", "act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale"),
    *("activation_dtype", "activation_quantization", *KERNEL_OPTIONS),
}


def _warn_of_unknown(class_name: str, fields: Fields) -> None:
    for name, value in fields.items():
        if name not in _KNOWN_FIELDS and value is not None and value is not False:
            warn_once(
                ("torchao field", class_name, name),
                f"this {class_name} of torchao's has {name}, which tsquant does not know and "
                "leaves out. That may change the outputs; check the result's quality.",
            )


def convert(class_name: str, fields: Fields) -> StoredWeight:
    """Converts a tensor from `fields`: its inner tensors, and its attributes, live or as JSON."""
    if class_name not in _CONVERTERS:
        raise ValueError(
            f"torchao's {class_name} cannot be converted; these can: {', '.join(_CONVERTERS)}"
        )
    fields = {name: plain(value) for name, value in fields.items()}
    try:
        weight = _CONVERTERS[class_name](fields)
        components, shape = weight.components, weight.shape
        if (factors := fields.get("act_pre_scale")) is not None:
            components["column_scale"] = factors.float().expand(*shape[:-2], 1, shape[-1])
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the parts of this {class_name} do not fit together: {error!r}"
        ) from error
    _warn_of_unknown(class_name, fields)
    activations = activations_of(class_name, fields)
    format = replace(weight.format, column_scale=factors is not None, activations=activations)
    components = {name: part.contiguous() for name, part in components.items()}
    weight = StoredWeight(components, format, shape)
    check_weight(weight)
    return weight
