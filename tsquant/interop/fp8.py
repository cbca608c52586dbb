"""Reads FP8 checkpoints with a scale for each block or tensor, as Qwen and DeepSeek publish them.

Despite its name, `weight_scale_inv` multiplies the codes. DeepSeek-V4 keeps its experts in FP4
under the same method, with two codes in each int8.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tsquant.formats import FORMATS, StoredWeight
from tsquant.interop.reading import (
    ForeignModel,
    Found,
    Layer,
    ModuleInfo,
    Parts,
    Settings,
    take,
    warn_of_dropped_rounding,
)
from tsquant.interop.unpacking import SCALE_DTYPES, SCALE_TYPES, blockwise_weight, ceil_div

_FP4_BLOCK = (1, 32)
_EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
# A scale's key is that of its weight with a suffix, or has one of these names in place of "weight".
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_SCALE_NAMES = ("scale", "qscale_weight")
# These keys quantize activations and the KV cache, and the converted model does not use them.
_INPUT_SCALES = (".input_scale", "activation_scale", ".qscale_act", ".output_scale")
_CACHE_SCALES = (".kv_scale", ".k_scale", ".v_scale", ".q_scale", ".prob_scale")


def _configured_block(settings: Settings) -> tuple[int, int] | None:
    default = [1, 32] if settings.get("quant_method") == "mxfp8" else None
    match settings.get("weight_block_size", default):
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case other:
            raise ValueError(f"weight_block_size={other!r} is not two positive whole numbers")


def _block(shape: tuple[int, ...], scale: Tensor, given: tuple[int, int] | None) -> list[int]:
    """Returns how many rows and columns share a scale. The last block of each may be cut short."""
    sides, counts = shape[-2:], scale.shape[-2:]
    if given and all(
        ceil_div(n, size) == c for n, size, c in zip(sides, given, counts, strict=True)
    ):
        return list(given)
    is_whole = all(side % count == 0 for side, count in zip(sides, counts, strict=True))
    if is_whole and (not given or counts[1] == 1):
        return [side // count for side, count in zip(sides, counts, strict=True)]
    raise ValueError(
        f"its scales of shape {tuple(scale.shape)} do not fit a weight of shape {shape} in blocks "
        f"of {given or 'any one size'}"
    )


def _convert(block: tuple[int, int] | None, parts: Parts, module: ModuleInfo) -> StoredWeight:
    codes = take(parts, "weight", dtypes=[torch.float8_e4m3fn, torch.int8])
    scale = take(parts, "scale", dtypes=[*SCALE_DTYPES, *_EXPONENT_DTYPES])
    if codes.ndim not in (2, 3):
        raise ValueError(f"it has shape {tuple(codes.shape)}, and is not a matrix or a stack")
    experts = codes.shape[:-2]
    if scale.numel() == 1:
        scale = scale.reshape(1, 1).expand(*experts, 1, 1)
    elif scale.ndim < codes.ndim:  # It has one value for each row, or for each expert.
        scale = scale.reshape(*scale.shape, *[1] * (codes.ndim - scale.ndim))
    scale = take({"scale": scale}, "scale", (*experts, None, None))
    take(parts, "weight", [None] * codes.ndim)

    is_fp4 = codes.dtype == torch.int8
    format = FORMATS["mxfp4" if is_fp4 else "mxfp8"]
    if scale.dtype in _EXPONENT_DTYPES:
        scale = scale.view(torch.uint8)
    else:
        format = replace(format if is_fp4 else FORMATS["fp8"], scale_type=SCALE_TYPES[scale.dtype])
    stream = codes.view(torch.uint8)
    shape = (*stream.shape[:-1], stream.shape[-1] * 8 // format.bits)
    sizes = _block(shape, scale, _FP4_BLOCK if is_fp4 else block)
    if module.is_stored_transposed and not is_fp4:
        stream, scale, shape, sizes = stream.mT, scale.mT, stream.mT.shape, sizes[::-1]
    return blockwise_weight(format, stream, shape[-1], [*[1] * len(experts), *sizes], scale=scale)


def _scale_key(source: ForeignModel, key: str) -> str | None:
    candidates = [key + suffix for suffix in _SCALE_SUFFIXES]
    if key.endswith(".weight"):
        candidates += [key.removesuffix("weight") + name for name in _SCALE_NAMES]
    return next((each for each in candidates if each in source.tensors), None)


def find_fp8_layers(source: ForeignModel) -> Found:
    tensors, settings, _ = source
    block = _configured_block(settings)
    layers = {
        key: Layer({"weight": key, "scale": scale}, partial(_convert, block))
        for key in tensors
        if tensors.type_name(key).startswith(("F8_", "I8")) and (scale := _scale_key(source, key))
    }
    timing = "static" if settings.get("activation_scheme") == "static" else "dynamic"
    extent = "per-group" if block and timing == "dynamic" else "per-tensor"
    roundings = [f"inputs ({timing} {extent} float8)"]
    dropped = [key for key in tensors if key.endswith((*_INPUT_SCALES, *_CACHE_SCALES))]
    if any(key.endswith(_CACHE_SCALES) for key in dropped):
        roundings.append("the key-value cache (static per-tensor float8)")
    if layers:
        warn_of_dropped_rounding(roundings)
    return Found(layers, dropped)
