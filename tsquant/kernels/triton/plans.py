"""Works out once how to launch a product, so that a call only allocates and launches.

A plan serves all weights of one format and shape, and any number of tokens. No plan syncs or keeps
memory, so CUDA graphs can capture them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Format
from tsquant.kernels.base import Packed
from tsquant.kernels.triton.device import gemm, rows
from tsquant.kernels.triton.device.launch import Launcher
from tsquant.kernels.triton.layout import Layout, Operands, layout_of
from tsquant.kernels.triton.paths import Path, Tile, next_power_of_two
from tsquant.kernels.triton.support import IS_INTERPRETED, gpu_of

_ROW_TILE = Tile(1, 1024, 1, 4, 1)
_WIDEST_TOKEN = 8192  # A token of up to this many columns is scaled in registers, in one pass.

# A product takes the weight, the input, the bias, the experts' ends, the number of tokens, and the
# shape of the output.
Product = Callable[[Operands, Tensor, Tensor | None, Tensor | None, int, Sequence[int]], Tensor]
_Preparation = Callable[[Operands, Tensor, Tensor | None, int], tuple[Tensor, Tensor | None]]


class _Variant(NamedTuple):
    """All that decides a plan's compiled code, apart from its path."""

    format: Format
    rows: int
    columns: int
    device: torch.device
    dtype: torch.dtype
    has_bias: bool = False
    index_dtype: torch.dtype | None = None  # The dtype of the experts' ends, or of row indices.
    experts: int = 0

    @property
    def layout(self) -> Layout:
        return layout_of(self.format, self.rows, self.columns)

    def launcher(self, kernel: Any, tile: Tile, *constants: Any, fuses: bool = True) -> Launcher:
        """Returns a launcher of the kernel with these constants, on the variant's device.

        Without `fuses`, a product and a sum are rounded separately, as torch rounds them.
        """
        overlaps = gpu_of(self.device).capability >= 90 and not IS_INTERPRETED
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": fuses}
        return Launcher(kernel, constants, overlaps, **options)


def _variant(weight: Packed, dtype: torch.dtype, *rest: Any) -> _Variant:
    return _Variant(*weight[1:], weight.parts["codes"].device, dtype, *rest)


def ready(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned, as Triton compiles for the alignment it sees."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def operands_of(weight: Packed) -> Operands:
    return Operands(**{name: ready(part) for name, part in weight.parts.items()})


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


@lru_cache(maxsize=4096)
def _plan_decoding(tile: Tile, variant: _Variant) -> Callable[[Operands, Tensor | None], Tensor]:
    constants = variant.layout, tile.rows, tile.width
    launch = variant.launcher(rows.decode_rows, tile, *constants, fuses=False)
    blocks = _ceil(variant.columns, tile.width)

    def decode(weight: Operands, indices: Tensor | None) -> Tensor:
        count = variant.rows if indices is None else len(indices)
        output = weight.codes.new_empty((count, variant.columns), dtype=variant.dtype)
        launch(_ceil(count, tile.rows), blocks, weight, indices, output, count)
        return output

    return decode


def dequantize(path: Path, weight: Packed, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantizes all rows, or the rows at `indices`, which are clamped to the valid range."""
    variant = _variant(weight, dtype, False, None if indices is None else indices.dtype)
    return _plan_decoding(path.tile, variant)(operands_of(weight), indices)


def _plan_preparation(variant: _Variant, dtype: torch.dtype) -> _Preparation | None:
    """Plans how the input is brought into the weight's stored basis, and rounded to `dtype`.

    A token gets a scale if the format quantizes activations, or if it could overflow float16.
    """
    format, columns = variant.format, variant.columns
    is_resized = format.rotation or format.column_scale
    is_scaled = format.activations in ("int8", "fp8") or (is_resized and dtype == torch.float16)
    if not (is_scaled or is_resized or format.permutation):
        return None
    width = min(next_power_of_two(columns), _WIDEST_TOKEN if is_scaled else _ROW_TILE.width)
    tile, blocks = _ROW_TILE._replace(warps=max(4, width // 512)), _ceil(columns, width)
    constants = variant.layout, variant.experts, format.activations, width
    launch = variant.launcher(rows.prepare_tokens, tile, *constants, fuses=False)

    def prepare(
        weight: Operands, input: Tensor, ends: Tensor | None, count: int
    ) -> tuple[Tensor, Tensor | None]:
        output = torch.empty_like(input, dtype=dtype)
        scales = input.new_empty((count, 1), dtype=torch.float32) if is_scaled else None
        launch(count, 1 if is_scaled else blocks, input, weight, output, scales, ends, count)
        return output, scales

    return prepare


def _plan_cublas(path: Path, variant: _Variant) -> Product:
    """Plans a float product with a temporary float copy of the weight."""
    format, prepare = variant.format, None
    if format.activations in ("int8", "fp8"):
        prepare = _plan_preparation(variant, variant.dtype)
        format = replace(format, column_scale=False, permutation=False, rotation=False)
    # The format may have lost parts that the operands still have, so this plan is not shared.
    decode = _plan_decoding.__wrapped__(path.tile, variant._replace(format=format))

    def product(weight: Operands, input: Tensor, bias: Any, _: Any, count: int, __: Any) -> Tensor:
        if prepare:
            input, scales = prepare(weight, input, None, count)
            assert scales is not None
            input.view(count, -1).mul_(scales)
        return F.linear(input, decode(weight, None), bias)

    return product


def _plan_scaled_mm(variant: _Variant) -> Product:
    """Plans torch's own product of fp8 matrices that have a scale for each row."""
    prepare, fp8 = _plan_preparation(variant, torch.int8), torch.float8_e4m3fn
    assert prepare

    def product(weight: Operands, input: Tensor, bias: Any, _: Any, count: int, shape: Any) -> Any:
        codes, scales = prepare(weight, input, None, count)
        assert scales is not None
        left, right = codes.view(fp8).view(count, -1), weight.codes.view(fp8).T
        factors = scales, weight.scale.view(1, -1)
        bias = None if bias is None else ready(bias)
        return torch._scaled_mm(left, right, *factors, bias, out_dtype=input.dtype).view(shape)

    return product


def _plan_int_mm(variant: _Variant) -> Product:
    """Plans torch's own product of int8 matrices, whose integer sums a second launch scales."""
    prepare, width = _plan_preparation(variant, torch.int8), variant.rows
    finish = variant.launcher(gemm.add_splits, _ROW_TILE, width, 1, _ROW_TILE.width)
    assert prepare

    def product(weight: Operands, input: Tensor, bias: Any, _: Any, count: int, shape: Any) -> Any:
        (codes, scales), output = prepare(weight, input, None, count), input.new_empty(shape)
        sums = torch._int_mm(codes.view(count, -1), weight.codes.view(torch.int8).T)
        finish(
            count, _ceil(width, _ROW_TILE.width), sums, weight.scale, output, scales, bias, count
        )
        return output

    return product


def _run_length(variant: _Variant, tile: Tile) -> int:
    """Returns how many neighbouring columns of an operand Triton gives to one thread."""
    is_whole = tile.slices == 1 and tile.rows >= 64 and tile.tokens >= 16
    if (is_whole and gpu_of(variant.device).has_wide_products) or variant.dtype == torch.float32:
        return 2
    return 8 if variant.layout.loads_bytes else 4


def _plan_fused(path: Path, variant: _Variant) -> Product:
    tile, splits, experts, width = path.tile, path.splits, variant.experts, variant.rows
    prepare = _plan_preparation(variant, torch.int8 if path.work == "8-bit" else variant.dtype)
    constants = variant.layout, tile, experts, _run_length(variant, tile)
    multiply = variant.launcher(gemm.matmul, tile, *constants)
    add = variant.launcher(gemm.add_splits, _ROW_TILE, width, splits, _ROW_TILE.width)
    row_tiles, tokens = _ceil(width, tile.rows), tile.tokens

    def product(
        weight: Operands, input: Tensor, bias: Any, ends: Any, count: int, shape: Sequence[int]
    ) -> Tensor:
        scales, token_tiles = None, -(-count // tokens)
        if experts:
            output = input.new_zeros(shape)
            token_tiles = min(count, token_tiles + experts - 1)  # Each may leave one partly empty.
        else:
            output = input.new_empty(shape)
        if prepare:
            input, scales = prepare(weight, input, ends, count)
        if splits == 1:
            multiply(row_tiles * token_tiles, 1, input, weight, output, scales, bias, ends, count)
        else:
            parts = input.new_empty((splits, count, width), dtype=torch.float32)
            multiply(row_tiles * token_tiles, splits, input, weight, parts, None, None, None, count)
            add(count, _ceil(width, _ROW_TILE.width), parts, None, output, scales, bias, count)
        return output

    return product


@lru_cache(maxsize=4096)
def _plan_product(path: Path, variant: _Variant) -> Product:
    if path.regime == "decoded":
        return _plan_cublas(path, variant)
    if path.regime == "fused":
        return _plan_fused(path, variant)
    return _plan_scaled_mm(variant) if path.regime == "scaled_mm" else _plan_int_mm(variant)


def plan_product(
    path: Path, weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Product:
    """Returns the plan for operands like these. With `ends`, the weight is a stack of experts."""
    experts = () if ends is None else (ends.dtype, len(ends))
    return _plan_product(path, _variant(weight, input.dtype, bias is not None, *experts))


def linear(
    path: Path, weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    product, shape = plan_product(path, weight, input, bias, ends), input.shape[:-1]
    return product(operands_of(weight), input, bias, ends, shape.numel(), (*shape, weight.rows))


@lru_cache(maxsize=4096)
def _plan_gradient(tile: Tile, variant: _Variant) -> Launcher:
    constants = variant.layout, tile.rows, tile.width, tile.tokens
    return variant.launcher(gemm.input_gradient, tile, *constants)


def input_gradient(path: Path, weight: Packed, gradient: Tensor) -> Tensor:
    if path.regime == "decoded":
        return gradient @ dequantize(path, weight, None, gradient.dtype)
    operands, tile, count = operands_of(weight), path.tile, len(gradient)
    output = gradient.new_empty((count, weight.columns))
    grid = _ceil(weight.columns, tile.width), _ceil(count, tile.tokens)
    _plan_gradient(tile, _variant(weight, gradient.dtype))(*grid, gradient, operands, output, count)
    if operands.permutation is not None:
        return torch.empty_like(output).index_copy_(1, operands.permutation[0].long(), output)
    return output
