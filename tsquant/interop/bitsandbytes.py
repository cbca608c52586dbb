"""Reads bitsandbytes' checkpoints: LLM.int8, NF4 and FP4, with any double quantization."""

import json
import math
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.formats import Format, StoredWeight
from tsquant.formats.bits import unpack_bits
from tsquant.formats.validation import check_shape
from tsquant.interop.reading import (
    ForeignModel,
    Found,
    ModuleInfo,
    Parts,
    Settings,
    positive,
    take,
    warn_of_dropped_rounding,
)
from tsquant.interop.unpacking import SCALE_DTYPES, ceil_div, dividing_size, even_groups

_STATES = {f"weight.quant_state.bitsandbytes__{name}": name for name in ("nf4", "fp4")}
_SCALE_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_INT8_MAX = 127
_DEFAULT_THRESHOLD = 6.0


def _state(tensor: Tensor) -> Settings:
    try:
        return dict(json.loads(tensor.numpy().tobytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its quant_state is not a JSON object ({error})") from None


def _block_scales(parts: Parts, state: Settings, count: int) -> Tensor:
    if "nested_blocksize" not in state:
        return take(parts, "weight.absmax", (count,), [torch.float32])
    size, offset = positive(state, "nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float):
        raise ValueError(f"its nested_offset is {offset!r}, and not a number")
    codes = take(parts, "weight.absmax", (count,), [torch.uint8])
    levels = take(parts, "weight.nested_quant_map", (256,), [torch.float32])
    outer = take(parts, "weight.nested_absmax", (ceil_div(count, size),), [torch.float32])
    return levels[codes.int()] * outer[even_groups(count, size)] + offset


def _four_bits(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight | Tensor:
    marker = next(part for part in parts if part in _STATES)
    state = _state(take(parts, marker, (None,), [torch.uint8]))
    shape, block = check_shape(state.get("shape")), positive(state, "blocksize")
    count = math.prod(shape)
    # The option quant_storage lets bitsandbytes store these bytes under any dtype.
    parts["weight"] = take(parts, "weight").reshape(-1).view(torch.uint8)
    pairs = take(parts, "weight", (ceil_div(count, 2),))
    stream = (pairs >> 4).bitwise_or_(pairs << 4)  # bitsandbytes has the nibbles swapped.
    scales = _block_scales(parts, state, ceil_div(count, block))
    levels = take(parts, "weight.quant_map", (16,), [torch.float32])
    # Blocks run on from one row into the next, so a group has to divide the width as well.
    if (step := math.gcd(block, shape[-1])) % 16:
        values = levels[unpack_bits(stream, 4, count).int()] * scales[even_groups(count, block)]
        if not values.isfinite().all():
            raise ValueError("its scales hold NaN or infinite values")
        return values.view(shape)
    size = dividing_size(step)
    scale = scales[even_groups(count // size, block // size)]
    components = {"qdata": stream.view(*shape[:-1], -1), "scale": scale.view(*shape[:-1], -1)}
    table = tuple(levels.tolist())
    format = Format(_STATES[marker], "levels", 4, size, scale_type="float32", levels=table)
    return StoredWeight(components, format, shape)


def _splits_off_outliers(settings: Settings) -> bool:
    """Tells whether LLM.int8 keeps large inputs float. If not, it rounds them all per token."""
    return settings.get("llm_int8_threshold", _DEFAULT_THRESHOLD) != 0


def _eight_bits(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight:
    if "weight_format" in parts and parts["weight_format"].any():
        raise ValueError(
            "its codes are in the tiles of one kind of GPU, which bitsandbytes itself no longer "
            "reads; quantize the float model again"
        )
    codes = take(parts, "weight", (None, None), [torch.int8])
    largest = take(parts, "SCB", codes.shape[:1], SCALE_DTYPES)  # Each row's largest magnitude.
    components = {
        "qdata": codes.view(torch.uint8) + 128,  # Bytes wrap around, so -128 becomes 0.
        "scale": largest.float()[:, None] / _INT8_MAX,
    }
    format = Format("int8", "int", 8, "row", scale_type="float32")
    if not _splits_off_outliers(settings):
        format = replace(format, activations="int8")
    return StoredWeight(components, format, tuple(codes.shape))


def find_bitsandbytes_layers(source: ForeignModel) -> Found:
    layers = source.claim_layers(["SCB"], ["weight", "weight_format"], _eight_bits)
    if layers and _splits_off_outliers(source.settings):
        warn_of_dropped_rounding(["inputs (dynamic per-token int8, with outliers kept float)"])
    others = ["weight", *(f"weight.{part}" for part in _SCALE_PARTS)]
    return Found(layers | source.claim_layers(list(_STATES), others, _four_bits))
