"""A weight's bytes in GGUF. Codes move, and may get more bits, but keep their values."""

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.codec import group_parameters
from tsquant.interop import TARGETS
from tsquant.interop.gguf.limits import BLOCK, block_type
from tsquant.interop.target import exactly
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight

_FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# What each symmetric type adds to an element.
_OFFSETS = {"Q4_0": 8, "Q5_0": 16, "Q8_0": 0}


def type_of(weight: Weight) -> GGMLQuantizationType:
    value = weight.value
    if isinstance(value, QuantizedTensor):
        return GGMLQuantizationType[str(block_type(value.format))]
    if value.dtype not in _FLOAT_TYPES:
        raise ValueError(
            f"{weight.name}: llama.cpp has no {value.dtype}; load the model in float32"
        )
    # llama.cpp takes norms and biases in float32 alone.
    return GGMLQuantizationType[_FLOAT_TYPES[value.dtype] if value.ndim > 1 else "F32"]


def _blocks(weight: Weight, value: QuantizedTensor) -> Tensor:
    format, columns, kind = value.format, value.shape[1], type_of(weight).name
    parts = {name: part.cpu() for name, part in value._components().items()}
    codes = unpack_bits(parts["qdata"], format.bits, columns).unflatten(1, (-1, BLOCK))
    scale, zero = group_parameters(parts, format)
    groups = torch.arange(0, columns, BLOCK, device="cpu") // format.group_width(columns)

    def halves(values: Tensor) -> Tensor:
        cast = exactly(values, torch.float16, weight, TARGETS["gguf"])
        return cast[:, groups].contiguous().view(torch.uint8)

    fields = [parts["scale"][:, groups, None] if kind == "MXFP4" else halves(scale)]
    if kind in _OFFSETS:
        # Bytes wrap around, which gives Q8_0 its two's complement.
        centre = format.midpoint if zero is None else zero[:, groups].to(torch.uint8)
        codes = codes - centre + _OFFSETS[kind]
    elif zero is not None:
        fields.append(halves(zero))
    if kind == "Q8_0":
        return torch.cat([*fields, codes], -1)
    if kind.startswith("Q5"):
        fields.append(pack_bits(codes >> 4, 1))
    low, high = (codes & 15).chunk(2, -1)
    return torch.cat([*fields, low | high << 4], -1)


def row_bytes(weight: Weight) -> Tensor:
    """Bytes whose first axis is that of the weight."""
    value = weight.value
    if isinstance(value, QuantizedTensor):
        return _blocks(weight, value).flatten(1)
    value = value.detach().cpu()
    return (value if value.ndim > 1 else value.float()[:, None]).contiguous().view(torch.uint8)
