"""Reads bitsandbytes' 4-bit checkpoints: NF4 and FP4, with or without double quantization."""

import json
import math

import torch
from torch import Tensor

from tsquant.formats import Format, StoredWeight
from tsquant.formats.validation import check_shape
from tsquant.interop.reading import ForeignModel, Found, ModuleInfo, Parts, Settings, positive, take
from tsquant.interop.unpacking import ceil_div, dividing_size

_STATES = {f"weight.quant_state.bitsandbytes__{name}": name for name in ("nf4", "fp4")}
_SCALE_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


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
    return levels[codes.int()] * outer[torch.arange(count) // size] + offset


def _convert(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight:
    marker = next(part for part in parts if part in _STATES)
    state = _state(take(parts, marker, (None,), [torch.uint8]))
    shape, block = check_shape(state.get("shape")), positive(state, "blocksize")
    count = math.prod(shape)
    # A bitsandbytes block may span two rows, so the group size must divide the width as well.
    size = dividing_size(math.gcd(block, shape[-1]))
    # The option quant_storage lets bitsandbytes store these bytes under any dtype.
    parts["weight"] = take(parts, "weight").reshape(-1).view(torch.uint8)
    pairs = take(parts, "weight", (count // 2,)).view(*shape[:-1], -1)
    scale = _block_scales(parts, state, ceil_div(count, block)).repeat_interleave(block // size)
    levels = tuple(take(parts, "weight.quant_map", (16,), [torch.float32]).tolist())
    components = {
        "qdata": (pairs >> 4).bitwise_or_(pairs << 4),  # bitsandbytes has the nibbles swapped.
        "scale": scale[: count // size].view(*shape[:-1], -1),
    }
    format = Format(_STATES[marker], "levels", 4, size, scale_type="float32", levels=levels)
    return StoredWeight(components, format, shape)


def find_bitsandbytes_layers(source: ForeignModel) -> Found:
    if source.settings.get("load_in_8bit"):
        raise ValueError("it is LLM.int8(), and only bitsandbytes' 4-bit layouts can be converted")
    others = ["weight", *(f"weight.{part}" for part in _SCALE_PARTS)]
    return Found(source.claim_layers(list(_STATES), others, _convert))
