"""Convolutions with a quantized weight, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tsquant.kernels import Convolution
from tsquant.tensor.dispatch import implements
from tsquant.tensor.ops.fallback import dequantized, floats_of
from tsquant.tensor.ops.products import check_dtype_and_device
from tsquant.tensor.quantized import QuantizedTensor


def settings_of(
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Convolution:
    """Reads the arguments of `aten.convolution`, in which one number may stand for every axis."""
    window = tuple(map(int, weight.shape[2:]))
    stride, padding, dilation = (
        tuple(map(int, each)) * (len(window) if len(each) == 1 else 1)
        for each in (stride, padding, dilation)
    )
    return Convolution(window, stride, padding, dilation, groups)


def _has_channels_last(tensor: Tensor) -> bool:
    """Tells whether torch treats a tensor as channels-last, judging by its strides.

    That needs strides that ascend from the channels, through the last axis, to the first.
    """
    least = tensor.stride(1)
    if tensor.ndim < 4 or least == 0 or tensor.numel() == 0:
        return False
    for axis in (1, *range(tensor.ndim - 1, 1, -1)):
        if tensor.stride(axis) < least:
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return tensor.stride(0) >= least != tensor.stride(1)


def _check_operands(input: Tensor, weight: QuantizedTensor, settings: Convolution) -> None:
    check_dtype_and_device(input, weight)
    if input.ndim != weight.ndim or input.shape[1] != weight.shape[1] * settings.groups:
        raise RuntimeError(
            f"a weight of shape {tuple(weight.shape)} with groups={settings.groups} cannot be "
            f"convolved with an input of shape {tuple(input.shape)}"
        )
    axes = zip(input.shape[2:], settings.window, settings.padding, settings.dilation, strict=True)
    if any(size + 2 * padding <= (taps - 1) * dilation for size, taps, padding, dilation in axes):
        raise RuntimeError(
            f"the window of a weight of shape {tuple(weight.shape)} is larger than its padded "
            f"input of shape {tuple(input.shape)}"
        )


@implements("aten::convolution")
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if is_transposed or not (isinstance(weight, QuantizedTensor) and weight._spec.is_convolution):
        return NotImplemented
    input = dequantized(input, "a convolution of two quantized tensors")
    settings = settings_of(weight, stride, padding, dilation, groups)
    _check_operands(input, weight, settings)
    # The output gets the memory format that torch would give it, since models call `view` on it.
    is_channels_last = _has_channels_last(input) or _has_channels_last(weight)
    output = weight._kernel.convolution(input, weight._packed, bias, settings, is_channels_last)
    if not is_channels_last:
        return output.contiguous()
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return output.contiguous(memory_format=formats[output.ndim])


# The older name of the op arrives from TorchScript. Its last arguments only concern cuDNN.
implements("aten::_convolution")(lambda *arguments: _convolution(*arguments[:9]))


@implements("aten::convolution_backward")
def _convolution_backward(gradient: Tensor, input: Tensor, weight: Tensor, *settings: Any) -> Any:
    """Computes the gradients with a float copy of the weight, which is freed afterwards."""
    operands = gradient, floats_of(input), floats_of(weight)
    return torch.ops.aten.convolution_backward.default(*operands, *settings)
