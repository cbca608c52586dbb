"""The host's side of each path. Nothing here waits for the GPU or keeps memory between calls.

So all of it may be captured in a CUDA graph.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.kernels.base import Packed
from tsquant.kernels.triton.device import products, rows
from tsquant.kernels.triton.layout import Layout, Operands, layout_of
from tsquant.kernels.triton.paths import Path, Tile

_LINES = Tile(1, 1024, 1, 4, 1)
_compiled: dict[Any, Any] = {}


def ready(tensor: Tensor) -> Tensor:
    """Triton compiles for the alignment that it first sees, so all tensors get the same."""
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
    """`operands` are `ready`, and on the current device. `is_exact` forbids fused sums."""
    # The constants decide the types of a weight's parts.
    kinds = [
        (each.dtype, each.device) if type(each) is Tensor else each is None for each in operands
    ]
    key = (kernel.fn, tile, constants, count >> 31, *kinds)
    if compiled := _compiled.get(key):
        compiled[(*grid, 1)](*operands, count, *constants)
    else:
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        _compiled[key] = kernel[grid](
            *operands, count, *constants, **options, enable_fp_fusion=not is_exact
        )


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _operands(weight: Packed) -> tuple[Operands, Layout]:
    parts = {name: ready(part) for name, part in weight.parts.items()}
    operands = Operands(*(parts.get(name, parts["codes"]) for name in Operands._fields))
    return operands, layout_of(*weight[1:])


def decoded(path: Path, weight: Packed, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """All rows, or those of `indices`, which are clamped."""
    (operands, layout), tile = _operands(weight), path.tile
    count = weight.rows if indices is None else len(indices)
    output = operands.codes.new_empty((count, weight.columns), dtype=dtype)
    grid = _ceil(count, tile.rows), _ceil(weight.columns, tile.width)
    constants = (layout, weight.format.permutation, tile.rows, tile.width)
    launch(
        rows.decode_rows, grid, tile, (operands, indices, output), count, constants, is_exact=True
    )
    return output


def _prepared(
    input: Tensor, weight: Packed, ends: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """In the stored order. If there are steps, it is rounded, and has the column scales in it."""
    format, (operands, layout) = weight.format, _operands(weight)
    is_rounded = format.activations in ("int8", "fp8")
    if not is_rounded and not format.permutation:
        return input, None
    output, count = torch.empty_like(input, dtype=dtype), len(input)
    steps = input.new_empty(count, dtype=torch.float32) if is_rounded else None
    layout = layout._replace(has_column_scale=is_rounded and format.column_scale)
    experts = 0 if ends is None else len(ends)
    tensors = (input, operands, output, steps, ends)
    constants = (layout, experts, format.permutation, format.activations, _LINES.width)
    launch(rows.prepare_tokens, (count, 1), _LINES, tensors, count, constants, is_exact=True)
    return output, steps


def _through_cublas(path: Path, weight: Packed, input: Tensor, bias: Tensor | None) -> Tensor:
    if weight.format.activations in ("int8", "fp8"):
        codes, steps = _prepared(input, weight, None, input.dtype)
        assert steps is not None
        input = torch.mul(codes, steps[:, None], out=codes)
        plain = replace(weight.format, column_scale=False, permutation=False)
        weight = weight._replace(format=plain)
    return F.linear(input, decoded(path, weight, None, input.dtype), bias)


def product(
    path: Path, weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    """`input` is a matrix. With `ends`, the weight is a stack of experts."""
    if path.regime == "decoded":
        return _through_cublas(path, weight, input, bias)
    tile, count, experts = path.tile, len(input), 0 if ends is None else len(ends)
    output = (input.new_zeros if experts else input.new_empty)((count, weight.rows))
    dtype = torch.int8 if path.work == "8-bit" else input.dtype
    input, steps = _prepared(input, weight, ends, dtype)
    operands, layout = _operands(weight)
    if steps is not None and layout.has_column_scale:
        layout = layout._replace(has_column_scale=False)
    row_tiles, constants = _ceil(weight.rows, tile.rows), (layout, experts, tile.rows, tile.width)
    tensors = (input, operands, output, steps, bias, ends)
    if path.regime == "matvec":
        launch(products.matvec, (row_tiles, count), tile, tensors, count, constants)
        return output
    # Each expert may leave one tile part empty.
    grid = row_tiles * (_ceil(count, tile.tokens) + max(0, experts - 1)), path.splits
    if path.splits == 1:
        launch(products.matmul, grid, tile, tensors, count, (*constants, tile.tokens))
        return output
    parts = output.new_empty((path.splits, *output.shape), dtype=torch.float32)
    partial = (input, operands, parts, None, None, None)
    launch(products.matmul, grid, tile, partial, count, (*constants, tile.tokens))
    grid = _ceil(weight.rows, _LINES.width), count
    sizes = (weight.rows, path.splits, _LINES.width)
    launch(products.add_splits, grid, _LINES, (parts, output, steps, bias), count, sizes)
    return output


def input_gradient(path: Path, weight: Packed, gradient: Tensor) -> Tensor:
    if path.regime == "decoded":
        return gradient @ decoded(path, weight, None, gradient.dtype)
    (operands, layout), tile, count = _operands(weight), path.tile, len(gradient)
    output = gradient.new_empty((count, weight.columns))
    grid = _ceil(weight.columns, tile.width), _ceil(count, tile.tokens)
    constants = (layout, tile.rows, tile.width, tile.tokens)
    launch(products.input_gradient, grid, tile, (gradient, operands, output), count, constants)
    if weight.format.permutation:
        return torch.empty_like(output).index_copy_(1, operands.permutation[0].long(), output)
    return output
