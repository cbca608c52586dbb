"""The number types in which scales and float zero points are stored."""

import torch
from torch import Tensor

from tsquant.formats.format import E4M3_MAX, ScaleType

# The 8-bit floats are stored as bytes, which no loader will cast.
STORAGE_DTYPES: dict[ScaleType, torch.dtype] = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "e4m3": torch.uint8,
    "e8m0": torch.uint8,
    "int8": torch.int8,
}
FLOAT16_STEP = 2.0**-24  # The spacing of float16's subnormal values.


def to_e4m3(values: Tensor) -> Tensor:
    if values.is_mps:  # Apple's GPUs have no 8-bit floats.
        return to_e4m3(values.cpu()).to(values.device)
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor) -> Tensor:
    if codes.is_mps:
        table = from_e4m3(torch.arange(256, dtype=torch.uint8, device="cpu"))
        return table.to(codes.device)[codes.int()]
    return codes.view(torch.float8_e4m3fn).float()


def encode_scales(scales: Tensor, scale_type: ScaleType) -> Tensor:
    """Rounds scales to their stored type. Powers of two round up, so that nothing clips."""
    if scale_type == "e4m3":
        return to_e4m3(scales)
    if scale_type == "e8m0":
        # Adding 23 one-bits carries into the float32's exponent unless its mantissa is zero.
        exponent = (scales.abs().view(torch.int32) + 0x7FFFFF) >> 23
        return exponent.clamp(1, 254).to(torch.uint8)
    if scale_type == "int8":
        return scales.round().clamp(-128, 127).to(torch.int8)
    dtype = STORAGE_DTYPES[scale_type]
    return scales.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def round_up_below(scales: Tensor, limit: float, step: float) -> Tensor:
    """Rounds scales under `limit` away from zero, as rounding down would clip the absmax."""
    rounded_up = (scales.abs() / step).ceil().copysign(scales) * step
    return torch.where(scales.abs() < limit, rounded_up, scales)


def encode_float16(scales: Tensor) -> Tensor:
    """Rounds scales to float16. Subnormal ones, which are coarse, round away from zero."""
    tiny = torch.finfo(torch.float16).tiny
    return encode_scales(round_up_below(scales, tiny, FLOAT16_STEP), "float16")


def decode_scales(stored: Tensor, scale_type: ScaleType) -> Tensor:
    if scale_type == "e4m3":
        return from_e4m3(stored)
    if scale_type == "e8m0":
        # The byte is a float32's exponent field. Byte 0 means 2^-127, the subnormal `1 << 22`.
        return (stored.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return stored.float()
