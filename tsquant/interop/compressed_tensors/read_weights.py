"""Converts one compressed-tensors layer. `arguments` is the `weights` entry of its scheme."""

from dataclasses import replace

import torch
from torch import Tensor

from tsquant.formats import FORMATS, Format, StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.interop import unpacking
from tsquant.interop.reading import Parts, Settings, positive, take
from tsquant.interop.unpacking import INDEX_DTYPES, SCALE_DTYPES, WORD_BITS, ceil_div, word_count

# Offsets in float32 ULPs to try around the reciprocal of NVFP4's global scale, nearest first.
_NEIGHBOURS = (0, -1, 1, -2, 2)


def _block(arguments: Settings, rows: int, columns: int) -> tuple[int, int]:
    """Returns how many output and input features share a scale."""
    match arguments.get("strategy"), arguments.get("block_structure"):
        case "tensor", _:
            return rows, columns
        case "channel", _:
            return 1, columns
        case (("group" | "tensor_group"), _):
            return 1, positive(arguments, "group_size")
        case "block", [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ValueError(f"its strategy {arguments.get('strategy')!r} cannot be converted")


def _for_each_row(parts: Parts, name: str, arguments: Settings, shape: tuple[int, int]) -> Tensor:
    """Returns the scale or the zero point, expanded to `[out, groups]`."""
    height, width = _block(arguments, *shape)
    if take(parts, name).ndim < 2:
        parts[name] = parts[name].reshape(-1, 1)
    values = take(parts, name, (ceil_div(shape[0], height), ceil_div(shape[1], width)))
    return values if height == 1 else values[unpacking.even_groups(shape[0], height)]


def _groups(parts: Parts, arguments: Settings, shape: tuple[int, int]) -> Tensor:
    if "weight_g_idx" in parts:
        groups = take(parts, "weight_g_idx", shape[1:], INDEX_DTYPES)
        if (groups != -1).any():  # All -1 means that the index was never filled in.
            return groups
    return unpacking.even_groups(shape[1], _block(arguments, *shape)[1])


def _has_gaps(words: Tensor, bits: int, columns: int) -> bool:
    """Detects the packing of older checkpoints, which never split a code between two words."""
    if WORD_BITS % bits == 0 or words.shape[1] != ceil_div(columns, WORD_BITS // bits):
        return False
    is_too_wide = words.shape[1] != word_count(columns, bits)
    # If both packings have this width, gaps show as top bits that are zero in every word.
    return is_too_wide or not (words >> (WORD_BITS - WORD_BITS % bits)).any()


def _unpack(parts: Parts, name: str, bits: int, shape: tuple[int, int], has_gaps: bool) -> Tensor:
    (rows, count), in_word = shape, WORD_BITS // bits
    width = ceil_div(count, in_word) if has_gaps else word_count(count, bits)
    words = take(parts, name, (rows, width), [torch.int32])
    if not has_gaps:
        return unpacking.unpack_words(words, bits, count)
    fields = [((words >> (bits * i)) & (2**bits - 1)).to(torch.uint8) for i in range(in_word)]
    return torch.stack(fields, -1).flatten(1)[:, :count]


def _unsigned(values: Tensor, bits: int, name: str) -> Tensor:
    midpoint = 2 ** (bits - 1)
    if (
        values.dtype != torch.int8
        or int(values.amin()) < -midpoint
        or int(values.amax()) >= midpoint
    ):
        raise ValueError(f"its {name} does not hold signed integers of {bits} bits")
    return values.view(torch.uint8) + midpoint  # Bytes wrap around, so -midpoint becomes 0.


def _integers(parts: Parts, arguments: Settings, bits: int) -> StoredWeight:
    has_gaps = False
    if "weight_packed" in parts:
        rows, columns = take(parts, "weight_shape", (2,), INDEX_DTYPES).tolist()
        words = take(parts, "weight_packed", (rows, None), [torch.int32])
        if has_gaps := _has_gaps(words, bits, columns):
            stream = pack_bits(_unpack(parts, "weight_packed", bits, (rows, columns), True), bits)
        else:
            words = take(parts, "weight_packed", (rows, word_count(columns, bits)))
            stream = unpacking.as_stream(words, bits, columns)
    else:
        rows, columns = take(parts, "weight", (None, None)).shape
        stream = pack_bits(_unsigned(parts.pop("weight"), bits, "weight"), bits)
    shape, name, zero = (rows, columns), "weight_zero_point", None
    take(parts, "weight_scale", dtypes=SCALE_DTYPES)
    scale = _for_each_row(parts, "weight_scale", arguments, shape)
    if name in parts and parts[name].dtype == torch.int32:
        parts[name] = take(parts, name, (None, None)).T  # Packed along the output axis.
        zero = _unpack(parts, name, bits, (scale.shape[1], rows), has_gaps).T
    # Early releases leave out zero points that are all 0, which only a lone one is likely to be.
    elif name in parts or not (
        arguments.get("symmetric", True) or arguments["strategy"] == "tensor"
    ):
        zero = _unsigned(_for_each_row(parts, name, arguments, shape), bits, name)
    return unpacking.integer_weight(stream, bits, scale, zero, _groups(parts, arguments, shape))


def _under_global_scale(scale: Tensor, divisor: Tensor) -> tuple[Format, Parts]:
    """Converts NVFP4's global scale, which is a divisor, into a factor for the stored layout.

    Dividing and multiplying can differ in the last bit, and so round to different bfloat16 values.
    If no factor gives the library's bfloat16 weights, the quotients themselves become the scales.
    """
    format, codes = FORMATS["nvfp4"], scale.view(torch.uint8)
    used = codes.flatten().bincount().nonzero().to(torch.uint8).view(scale.dtype).float()
    levels = torch.tensor(format.levels)
    expected = (used / divisor * levels).bfloat16()
    for step in _NEIGHBOURS:
        # Adding 1 to the bits of a positive float gives the next float.
        factor = (divisor.reciprocal().view(torch.int32) + step).view(torch.float32)
        if (used * factor * levels).bfloat16().equal(expected):
            return format, {"scale": codes, "outer_scale": factor}
    wide = replace(format, scale_type="float32", outer_scale=None)
    return wide, {"scale": scale.float() / divisor}


def _floats(parts: Parts, arguments: Settings, bits: int) -> StoredWeight:
    if bits == 8:
        stream = take(parts, "weight", (None, None), [torch.float8_e4m3fn]).view(torch.uint8)
    else:
        stream = take(parts, "weight_packed", (None, None), [torch.uint8])
    if "weight_zero_point" in parts and parts["weight_zero_point"].float().any():
        raise ValueError("it has float elements with zero points, which no format holds")
    shape = (len(stream), stream.shape[1] * 8 // bits)
    scale = _for_each_row(parts, "weight_scale", arguments, shape)
    if bits == 4 and scale.dtype != torch.uint8:
        take(parts, "weight_scale", dtypes=[torch.float8_e4m3fn])
        parts["weight_global_scale"] = take(parts, "weight_global_scale").reshape(-1, 1)
        divisor = take(parts, "weight_global_scale", (1, 1), [torch.float32])
        format, components = _under_global_scale(scale, divisor)
        del parts["weight_global_scale"]
    elif scale.dtype == torch.uint8:
        format, components = FORMATS[f"mxfp{bits}"], {"scale": scale}
    else:
        take(parts, "weight_scale", dtypes=SCALE_DTYPES)
        format = replace(FORMATS["fp8"], scale_type=unpacking.SCALE_TYPES[scale.dtype])
        components = {"scale": scale}
    groups = _groups(parts, arguments, shape)
    return unpacking.grouped_weight(format, components | {"qdata": stream}, groups)


def convert_weight(parts: Parts, arguments: Settings) -> StoredWeight:
    kind, bits = arguments.get("type"), positive(arguments, "num_bits")
    if "weight" in parts and parts["weight"].dtype in SCALE_DTYPES:
        raise ValueError("it has scales but is still float; save it with save_compressed=True")
    if kind == "int" and bits in range(2, 9):
        weight = _integers(parts, arguments, bits)
    elif kind == "float" and bits in (4, 8):
        weight = _floats(parts, arguments, bits)
    else:
        raise ValueError(f"its elements are {bits}-bit {kind}, which no format holds")
    if "weight_global_scale" in parts:
        raise ValueError("it has a weight_global_scale, which converts only with NVFP4")
    return weight
