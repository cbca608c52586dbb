"""Turns the parts of a torchao tensor into stored components with the same values."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tsquant.errors import warn_once
from tsquant.formats import FORMATS, Components, Format, StoredWeight
from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.validation import check_weight
from tsquant.interop.torchao.activations import Fields, activations_of
from tsquant.interop.torchao.values import plain


def _regrouped(
    name: str, shape: tuple[int, ...], block: list[int], **parts: Tensor
) -> tuple[Components, Format]:
    """Repeats what a block shares, such as a whole tensor's scale, for each group that it holds."""
    columns, width = shape[-1], block[-1]
    sizes = (size for size in range(256, 0, -16) if width % size == 0)
    if (size := columns if width >= columns else next(sizes, None)) is None:
        raise ValueError(f"its groups have {width} columns, which is no multiple of 16")
    counts = [-(-side // each) for side, each in zip(shape, block, strict=True)]
    wanted = (*shape[:-1], -(-columns // size))
    for key, part in parts.items():
        part = part.reshape(counts)
        for axis, repeats in enumerate([*block[:-1], max(1, width // size)]):
            part = part.repeat_interleave(repeats, axis).narrow(axis, 0, wanted[axis])
        parts[key] = part
    group_size: Any = "row" if size == columns else size
    scale_type = plain(parts["scale"].dtype)
    return parts, replace(FORMATS[name], group_size=group_size, scale_type=scale_type)


def _integers(fields: Fields) -> StoredWeight:
    bits = int(fields.get("target_dtype", "int8").removeprefix("int"))
    if bits == 1:
        raise ValueError("it has 1 bit, and tsquant's integers have 2 to 8")
    signed, zeros, middle = fields["qdata"], fields.get("zero_point"), 1 << (bits - 1)
    parts, shape = {"scale": fields["scale"]}, tuple(signed.shape)
    if zeros is not None and zeros.any():
        if zeros.is_floating_point() or zeros.min() < -middle or zeros.max().item() >= middle:
            raise ValueError(f"its zero points are not integers of {bits} bits")
        parts["zero_point"] = (zeros.short() + middle).byte()
    parts, format = _regrouped(f"int{bits}", shape, fields["block_size"], **parts)
    format = replace(format, zero_point="int" if "zero_point" in parts else None)
    return StoredWeight(
        parts | {"qdata": pack_bits((signed.short() + middle).byte(), bits)}, format, shape
    )


def _float8(fields: Fields) -> StoredWeight:
    codes, scale = fields["qdata"], fields["scale"].float()
    if codes.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its elements are {codes.dtype}, and tsquant has only float8_e4m3fn")
    counts = [1] * (codes.ndim - scale.ndim) + list(scale.shape)
    block = [side // count for side, count in zip(codes.shape, counts, strict=True)]
    parts, format = _regrouped("fp8", codes.shape, fields.get("block_size") or block, scale=scale)
    return StoredWeight(parts | {"qdata": codes.view(torch.uint8)}, format, tuple(codes.shape))


def _with_offsets(fields: Fields, codes: Tensor, scale: Tensor, middle: Tensor) -> StoredWeight:
    """Of padded codes from 0 to 15, where `middle` is the value of 8."""
    *_, rows, columns = shape = tuple(fields["shape"])
    groups = -(-columns // fields["block_size"][-1])
    # In float32, because the value of 0 would round in the source's own type.
    scale, middle = (each.mT[..., :rows, :groups].float() for each in (scale, middle))
    parts, format = _regrouped(
        "int4", shape, fields["block_size"], scale=scale, zero_point=middle - 8 * scale
    )
    qdata = pack_bits(codes[..., :rows, :columns], 4)
    return StoredWeight(parts | {"qdata": qdata}, replace(format, zero_point="float"), shape)


def _nibbles(words: Tensor) -> Tensor:
    stream = words.contiguous().view(torch.uint8)
    return unpack_bits(stream, 4, 2 * stream.shape[-1])


def _int4(fields: Fields) -> StoredWeight:
    codes = _nibbles(fields["qdata"]) ^ 8  # They are signed.
    return _with_offsets(fields, codes, fields["scale"], fields["zero_point"])


def _int4_tiles(fields: Fields) -> StoredWeight:
    """In the order of an NVIDIA warp's registers: four lanes share a row of 32 columns."""
    *experts, row_tiles, column_tiles, _, words = fields["qdata"].shape
    codes = _nibbles(fields["qdata"]).view(-1, column_tiles, 8, 4, words, 2, 4)
    codes = codes.permute(0, 2, 1, 4, 6, 3, 5).reshape(*experts, 8 * row_tiles, -1)
    return _with_offsets(fields, codes, *fields["scale_and_zero"].unbind(-1))


def _microscaled(fields: Fields, name: str) -> StoredWeight:
    codes, scale = (fields[key].view(torch.uint8) for key in ("qdata", "scale"))
    format = replace(FORMATS[name], group_size=fields["block_size"], outer_scale=None)
    *lines, columns = shape = (*codes.shape[:-1], codes.shape[-1] * 8 // format.bits)
    groups = format.group_count(columns)
    if fields.get("is_swizzled_scales"):
        # Blocks of 128 rows by 4 groups, in each of which four bands of 32 rows are interleaved.
        blocks = scale.reshape(-1, -(-groups // 4), 32, 4, 4).permute(0, 3, 2, 1, 4)
        scale = blocks.flatten(3).flatten(0, 2)[: math.prod(lines), :groups]
    parts = {"qdata": codes, "scale": scale.reshape(*lines, groups)}
    if (outer := fields.get("per_tensor_scale")) is not None:
        parts["outer_scale"] = outer.float().reshape(-1, 1).expand(math.prod(lines[:-1]), 1)
        parts["outer_scale"] = parts["outer_scale"].reshape(*lines[:-1], 1, 1)
        format = replace(format, outer_scale="tensor")
    return StoredWeight(parts, format, shape)


def _mx(fields: Fields) -> StoredWeight:
    names = {"float8_e4m3fn": "mxfp8", "float4_e2m1fn_x2": "mxfp4"}
    if (element := fields["elem_dtype"]) not in names:
        raise ValueError(f"its elements are {element}, and tsquant has only {' and '.join(names)}")
    return _microscaled(fields, names[element])


CONVERTERS: dict[str, Callable[[Fields], StoredWeight]] = {
    "Int8Tensor": _integers,
    "IntxUnpackedToInt8Tensor": _integers,
    "Float8Tensor": _float8,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": _int4_tiles,
    "MXTensor": _mx,
    "NVFP4Tensor": lambda fields: _microscaled(fields, "nvfp4"),
}


# What the conversion accounts for, or what only picks a kernel. Anything else is warned of.
_KNOWN_FIELDS = {
    *("qdata", "scale", "zero_point", "scale_and_zero", "per_tensor_scale", "act_pre_scale"),
    *("shape", "block_size", "dtype", "orig_dtype", "target_dtype", "elem_dtype", "reduce_range"),
    *("act_quant_kwargs", "act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale"),
    *("activation_dtype", "activation_quantization"),
    *("is_swizzled_scales", "mm_config", "kernel_preference", "use_triton_kernel"),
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
    """`fields` has the tensor's plain tensors, and its attributes, live or as torchao's JSON."""
    if class_name not in CONVERTERS:
        raise ValueError(
            f"torchao's {class_name} cannot be converted; these can: {', '.join(CONVERTERS)}"
        )
    fields = {name: plain(value) for name, value in fields.items()}
    try:
        components, format, shape, _ = CONVERTERS[class_name](fields)
        if (factors := fields.get("act_pre_scale")) is not None:
            components["column_scale"] = factors.float().expand(*shape[:-2], 1, shape[-1])
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the parts of this {class_name} do not fit together: {error!r}"
        ) from error
    _warn_of_unknown(class_name, fields)
    activations = activations_of(class_name, fields)
    format = replace(format, column_scale=factors is not None, activations=activations)
    components = {name: part.contiguous() for name, part in components.items()}
    check_weight(weight := StoredWeight(components, format, shape))
    return weight
