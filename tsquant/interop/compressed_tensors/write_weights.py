"""The tensors in which compressed-tensors stores a layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats.bits import pack_bits
from tsquant.interop import Obstacle
from tsquant.interop.compressed_tensors.write_config import TARGET, layout_of
from tsquant.interop.target import exactly
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight


def _words(stream: Tensor) -> Tensor:
    """Both libraries pack a row as one little-endian stream of bits."""
    padded = F.pad(stream, (0, -stream.shape[-1] % 4))
    return padded.flatten().clone().view(torch.int32).view(len(stream), -1)


def layer_tensors(weight: Weight, value: QuantizedTensor) -> dict[str, Tensor]:
    """By what follows `weight` in their keys. `value` is the weight, or a part of an expert."""
    format, parts = value.format, {name: part.cpu() for name, part in value._components().items()}
    codes, scale, layout = parts["qdata"], parts["scale"], layout_of(format)
    if format.scale_type == "e4m3":
        scale = scale.view(torch.float8_e4m3fn)
    elif format.scale_type != "e8m0":
        scale = exactly(scale, value.dtype, weight, TARGET)
    tensors = {"_scale": scale}
    if format.element == "e4m3":
        tensors[""] = codes.view(torch.float8_e4m3fn)
    elif format.levels:
        tensors["_packed"] = codes
    elif layout == "int-quantized":
        tensors[""] = (codes ^ 0x80).view(torch.int8)
    else:
        tensors |= {"_packed": _words(codes), "_shape": torch.tensor(value.shape, device="cpu")}
    if format.zero_point:
        if int(parts["zero_point"].amax()) >> format.bits:
            reason = f"a zero point takes more than {format.bits} bits"
            raise TARGET.refusal(weight, format, Obstacle(reason))
        tensors["_zero_point"] = _words(pack_bits(parts["zero_point"].T, format.bits)).T
    if format.outer_scale:
        tensors["_global_scale"] = 1 / parts["outer_scale"].flatten()
    return tensors
