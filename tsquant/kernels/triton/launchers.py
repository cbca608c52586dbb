"""Launches the kernels. Nothing here syncs or keeps memory, so CUDA graphs can capture it all."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.kernels.base import Packed
from tsquant.kernels.triton.device import gemm, rows
from tsquant.kernels.triton.layout import Layout, Operands, layout_of
from tsquant.kernels.triton.paths import Path, Tile

_ROW_TILE = Tile(1, 1024, 1, 4, 1)
_compiled: dict[Any, Any] = {}


def ready(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned, as Triton compiles for the alignment it sees."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tile: Tile,
    operands: tuple[Any, ...],
    count: int,
    constants: tuple[Any, ...],
    is_exact: bool = False,
) -> None:
    """Launches a kernel, with less overhead than Triton's `kernel[grid](...)` after the first call.

    `operands` must be `ready` and on the current device. `is_exact` forbids fused multiply-adds.
    """
    # The constants decide the types of a weight's parts.
    kinds = [
        (each.dtype, each.device) if type(each) is Tensor else each is None for each in operands
    ]
    key = (kernel.fn, tile, constants, count >> 31, *kinds)  # From 2^31, `count` is an int64.
    if compiled := _compiled.get(key):
        compiled[(*grid, 1)](*operands, count, *constants)
    else:
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        options["enable_fp_fusion"] = not is_exact
        _compiled[key] = kernel[grid](*operands, count, *constants, **options)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _operands(weight: Packed) -> tuple[Operands, Layout]:
    parts = {name: ready(part) for name, part in weight.parts.items()}
    operands = Operands(*(parts.get(name, parts["codes"]) for name in Operands._fields))
    return operands, layout_of(*weight[1:])


def dequantize(path: Path, weight: Packed, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantizes all rows, or the rows at `indices`, which are clamped to the valid range."""
    (operands, layout), tile = _operands(weight), path.tile
    count = weight.rows if indices is None else len(indices)
    output = operands.codes.new_empty((count, weight.columns), dtype=dtype)
    grid = _ceil(count, tile.rows), _ceil(weight.columns, tile.width)
    constants = (layout, weight.format.permutation, tile.rows, tile.width)
    tensors = (operands, indices, output)
    launch(rows.decode_rows, grid, tile, tensors, count, constants, is_exact=True)
    return output


def _prepare_input(
    input: Tensor, weight: Packed, ends: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Returns the input in the weight's stored column order, and its per-token scales.

    There are scales if the format quantizes activations or is rotated. The column scales and the
    rotation are then applied too, and a token's scale keeps it within the range of float16.
    """
    format, (operands, layout) = weight.format, _operands(weight)
    is_scaled = format.activations in ("int8", "fp8") or format.rotation
    if not is_scaled and not format.permutation:
        return input, None
    output, count = torch.empty_like(input, dtype=dtype), len(input)
    token_scales = input.new_empty(count, dtype=torch.float32) if is_scaled else None
    layout = layout._replace(has_column_scale=is_scaled and format.column_scale)
    experts = 0 if ends is None else len(ends)
    tensors = (input, operands, output, token_scales, ends)
    constants = (layout, experts, format.permutation, format.activations, _ROW_TILE.width)
    launch(rows.prepare_tokens, (count, 1), _ROW_TILE, tensors, count, constants, is_exact=True)
    return output, token_scales


def _through_cublas(path: Path, weight: Packed, input: Tensor, bias: Tensor | None) -> Tensor:
    if weight.format.activations in ("int8", "fp8"):
        codes, token_scales = _prepare_input(input, weight, None, input.dtype)
        assert token_scales is not None
        input = torch.mul(codes, token_scales[:, None], out=codes)
        plain = replace(weight.format, column_scale=False, permutation=False, rotation=False)
        weight = weight._replace(format=plain)
    return F.linear(input, dequantize(path, weight, None, input.dtype), bias)


def linear(
    path: Path, weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    """Multiplies the matrix `input` by the weight, which with `ends` is a stack of experts."""
    if path.regime == "decoded":
        return _through_cublas(path, weight, input, bias)
    tile, count, experts = path.tile, len(input), 0 if ends is None else len(ends)
    output = (input.new_zeros if experts else input.new_empty)((count, weight.rows))
    dtype = torch.int8 if path.work == "8-bit" else input.dtype
    input, token_scales = _prepare_input(input, weight, ends, dtype)
    operands, layout = _operands(weight)
    if token_scales is not None and layout.has_column_scale:
        layout = layout._replace(has_column_scale=False)
    row_tiles, constants = _ceil(weight.rows, tile.rows), (layout, experts, tile.rows, tile.width)
    tensors = (input, operands, output, token_scales, bias, ends)
    if path.regime == "matvec":
        launch(gemm.matvec, (row_tiles, count), tile, tensors, count, constants)
        return output
    # Each expert may leave one tile partly empty.
    grid = row_tiles * (_ceil(count, tile.tokens) + max(0, experts - 1)), path.splits
    if path.splits == 1:
        launch(gemm.matmul, grid, tile, tensors, count, (*constants, tile.tokens))
        return output
    parts = output.new_empty((path.splits, *output.shape), dtype=torch.float32)
    partial = (input, operands, parts, None, None, None)
    launch(gemm.matmul, grid, tile, partial, count, (*constants, tile.tokens))
    grid = _ceil(weight.rows, _ROW_TILE.width), count
    sizes = (weight.rows, path.splits, _ROW_TILE.width)
    launch(gemm.add_splits, grid, _ROW_TILE, (parts, output, token_scales, bias), count, sizes)
    return output


def input_gradient(path: Path, weight: Packed, gradient: Tensor) -> Tensor:
    if path.regime == "decoded":
        return gradient @ dequantize(path, weight, None, gradient.dtype)
    (operands, layout), tile, count = _operands(weight), path.tile, len(gradient)
    output = gradient.new_empty((count, weight.columns))
    grid = _ceil(weight.columns, tile.width), _ceil(count, tile.tokens)
    constants = (layout, tile.rows, tile.width, tile.tokens)
    launch(gemm.input_gradient, grid, tile, (gradient, operands, output), count, constants)
    if weight.format.permutation:
        return torch.empty_like(output).index_copy_(1, operands.permutation[0].long(), output)
    return output
