"""Implements the ops. If an op's Triton path fails the self-check, the reference kernel runs."""

from typing import Any

import torch
from torch import Tensor

from tsquant.kernels.base import Packed
from tsquant.kernels.reference import REFERENCE
from tsquant.kernels.triton import paths, plans, self_check
from tsquant.kernels.triton.layout import stored
from tsquant.kernels.triton.plans import ready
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


def _checked_path(
    weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> paths.Path | None:
    """Returns the path of a product with ready operands, or None if it fails the self-check."""
    experts, gpu = 0 if ends is None else len(ends), gpu_of(input.device)
    path = paths.product_path(*weight[1:], input.dtype, len(input), experts, gpu)
    return path if _passes(self_check.try_product, path, weight, input, bias, ends) else None


def linear(weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    _device_of(weight, input, bias, ends)
    matrix = _matrix(input, weight.columns)
    if bias is not None and (bias.shape != (weight.rows,) or bias.dtype != input.dtype):
        raise RuntimeError("the bias must have the input's dtype and one value for each output")
    if (() if ends is None else ends.shape) != weight.parts["codes"].shape[:-2]:
        raise RuntimeError("each expert needs exactly one group of rows")
    if not len(matrix):
        return input.new_empty(*input.shape[:-1], weight.rows)
    bias, ends = (None if each is None else ready(each) for each in (bias, ends))
    if path := _checked_path(weight, matrix, bias, ends):
        output = plans.linear(path, weight, matrix, bias, ends)
    elif ends is None:
        output = REFERENCE.linear(stored(weight))(matrix, bias)
    else:
        output = REFERENCE.grouped_linear(matrix, stored(weight), ends)
    return output.view(*input.shape[:-1], weight.rows)


def repeatable(weight: Packed, input: Tensor, bias: Tensor | None) -> tuple[Any, ...] | None:
    """Returns what repeats a call of `linear` that has just succeeded, without any of its checks.

    That is the path, the plan, the weight's operands, the number of tokens and the output's shape.
    The result is None if the call was not checked, or took the reference kernel or copied parts.
    """
    if not input.numel() or self_check.is_capturing(input):
        return None
    path = _checked_path(weight, _matrix(input, weight.columns), bias, None)
    if path is None or any(ready(part) is not part for part in weight.parts.values()):
        return None
    product, shape = plans.plan_product(path, weight, input, bias, None), input.shape[:-1]
    return path, product, plans.operands_of(weight), shape.numel(), (*shape, weight.rows)


def input_gradient(weight: Packed, gradient: Tensor) -> Tensor:
    gpu, matrix = gpu_of(_device_of(weight, gradient)), _matrix(gradient, weight.rows)
    path = paths.gradient_path(weight.columns, gradient.dtype, len(matrix), gpu)
    if len(matrix) and _passes(self_check.try_gradient, path, weight, matrix):
        output = plans.input_gradient(path, weight, matrix)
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
        return plans.dequantize(path, weight, indices, dtype)
    if indices is None:
        return REFERENCE.dequantize(stored(weight), dtype)
    return REFERENCE.lookup(indices, stored(weight), dtype)
