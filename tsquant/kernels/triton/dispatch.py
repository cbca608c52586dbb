"""Implements the ops. If an op's Triton path fails the self-check, the reference kernel runs."""

import torch
from torch import Tensor

from tsquant.kernels.base import Packed
from tsquant.kernels.reference import REFERENCE
from tsquant.kernels.triton import launchers, paths, self_check
from tsquant.kernels.triton.launchers import ready
from tsquant.kernels.triton.layout import stored
from tsquant.kernels.triton.support import gpu_of


def _device_of(weight: Packed, *operands: Tensor | None) -> torch.device:
    device = weight.parts["codes"].device
    for each in operands:
        if each is not None and each.device != device:
            raise RuntimeError(
                f"an operand is on {each.device}, but the quantized weight is on {device}"
            )
    return device


def _matrix(input: Tensor, width: int) -> Tensor:
    if input.shape[-1:] != (width,):
        raise RuntimeError(f"the input's last size is not {width}, as the quantized weight needs")
    return ready(input.reshape(-1, width))


def _passes(trial: self_check.Trial, path: paths.Path, weight: Packed, *arguments: object) -> bool:
    is_sound = self_check.is_sound(trial, path, weight, *arguments)
    paths.latest.path = path if is_sound else None
    return is_sound


def linear(weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    device, matrix = _device_of(weight, input, bias, ends), _matrix(input, weight.columns)
    if bias is not None and (bias.shape != (weight.rows,) or bias.dtype != input.dtype):
        raise RuntimeError("the bias must have the input's dtype and one value for each output")
    if (() if ends is None else ends.shape) != weight.parts["codes"].shape[:-2]:
        raise RuntimeError("each expert needs exactly one group of rows")
    if not len(matrix):
        return input.new_empty(*input.shape[:-1], weight.rows)
    experts = 0 if ends is None else len(ends)
    path = paths.product_path(*weight[1:], input.dtype, len(matrix), experts, gpu_of(device))
    bias, ends = (None if each is None else ready(each) for each in (bias, ends))
    if _passes(self_check.try_product, path, weight, matrix, bias, ends):
        output = launchers.linear(path, weight, matrix, bias, ends)
    elif ends is None:
        output = REFERENCE.linear(stored(weight))(matrix, bias)
    else:
        output = REFERENCE.grouped_linear(matrix, stored(weight), ends)
    return output.view(*input.shape[:-1], weight.rows)


def input_gradient(weight: Packed, gradient: Tensor) -> Tensor:
    gpu, matrix = gpu_of(_device_of(weight, gradient)), _matrix(gradient, weight.rows)
    path = paths.gradient_path(weight.columns, gradient.dtype, len(matrix), gpu)
    if len(matrix) and _passes(self_check.try_gradient, path, weight, matrix):
        output = launchers.input_gradient(path, weight, matrix)
        return output.view(*gradient.shape[:-1], weight.columns)
    return REFERENCE.input_gradient(gradient, stored(weight))


def decode(weight: Packed, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    path = paths.decoding_path(weight.columns, gpu_of(_device_of(weight, indices)))
    if indices is not None:
        indices = ready(indices)
        # Index one column only to get torch's bounds check, which needs no GPU sync.
        weight.parts["scale"][:, 0].index_select(0, indices)
        if not len(indices):
            return indices.new_empty((0, weight.columns), dtype=dtype)
    if _passes(self_check.try_decoding, path, weight, indices, dtype):
        return launchers.dequantize(path, weight, indices, dtype)
    if indices is None:
        return REFERENCE.dequantize(stored(weight), dtype)
    return REFERENCE.lookup(indices, stored(weight), dtype)
