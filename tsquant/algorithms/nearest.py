"""Data-free quantization: searched scales, then the nearest code for each weight."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.algorithms.search import Fit, search
from tsquant.algorithms.statistics import Statistics, measure, row_blocks
from tsquant.formats import Components, Format, component_specs, decode
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import encode_groups, group_parameters, split_groups
from tsquant.formats.format import E4M3_MAX
from tsquant.formats.scales import encode_scales

_FLOAT16 = torch.finfo(torch.float16)
_FLOAT16_STEP = 2.0**-24  # Between its subnormal values.


def _fits_float16(format: Format, statistics: Statistics, is_rewrite: bool) -> bool:
    peak = statistics.largest_peak if is_rewrite else statistics.smallest_peak
    smallest_scale = (peak or math.inf) / format.largest_magnitude
    return statistics.largest_peak <= _FLOAT16.max / 2 and smallest_scale >= 8 * _FLOAT16_STEP


def _store_fit(fit: Fit, format: Format, outer_scale: Tensor) -> Components:
    scale = fit.scale / outer_scale
    if format.scale_type == "float16":
        # Subnormal scales are coarse, and rounding one down would clip its group's peak.
        rounded_up = (scale.abs() / _FLOAT16_STEP).ceil().copysign(scale) * _FLOAT16_STEP
        scale = torch.where(scale.abs() < _FLOAT16.tiny, rounded_up, scale)
    stored = {"scale": encode_scales(scale, format.scale_type)}
    if fit.zero is not None:
        stored["zero_point"] = (
            fit.zero.to(torch.uint8)
            if format.zero_point == "int"
            else encode_scales(fit.zero / outer_scale, format.scale_type)
        )
    if format.outer_scale:
        stored["outer_scale"] = outer_scale
    return stored


def _quantize_block(
    block: Tensor, format: Format, importance: Tensor, outer_scale: Tensor
) -> Components:
    stored = _store_fit(search(block, format, importance, outer_scale), format, outer_scale)
    # Codes are chosen against the scales as stored, so that they make up for the scales' rounding.
    codes = encode_groups(split_groups(block, format), format, *group_parameters(stored, format))
    stored["qdata"] = pack_bits(codes.flatten(-2)[:, : block.shape[1]], format.bits)
    return stored


def _quantize_matrix(
    matrix: Tensor, format: Format, statistics: Statistics, into: Components
) -> None:
    outer_scale = torch.ones(1, 1, dtype=torch.float32, device=matrix.device)
    if format.outer_scale:
        outer_scale *= statistics.largest_peak / (format.largest_magnitude * E4M3_MAX)
        into["outer_scale"].copy_(outer_scale.clamp_(min=torch.finfo(torch.float32).tiny))
    limit = min(torch.finfo(matrix.dtype).max, torch.finfo(torch.float32).max)
    for rows in row_blocks(matrix):
        block = matrix[rows].float().contiguous()
        stored = _quantize_block(block, format, statistics.importance, outer_scale)
        # At the very top of the dtype's range, rounding upwards can overflow it.
        bound = statistics.largest_peak
        while bound > limit / 4 and not (
            decode(stored, format, block.shape[1]).to(matrix.dtype).isfinite().all()
        ):
            bound *= 0.98
            clipped = block.clamp(-bound, bound)
            stored = _quantize_block(clipped, format, statistics.importance, outer_scale)
        for name in stored.keys() - {"outer_scale"}:
            into[name][rows] = stored[name]


@torch.no_grad()
def quantize_nearest(
    weight: Tensor, format: Format, is_rewrite: bool = False
) -> tuple[Components, Format]:
    """Quantizes `[experts,] out, in`, a few rows at a time, so that temporaries stay small.

    The returned format has bfloat16 scales if float16 ones cannot hold the weight. A rewrite in
    place cannot change the format, so there a few tiny groups make do with coarse scales.
    """
    if format.column_scale or format.permutation or format.scale_type == "int8":
        raise ValueError(f"{format!r} can be loaded, but weights cannot be rounded to it")
    matrices = weight.unbind() if weight.ndim == 3 else (weight,)
    measured = [measure(matrix, format) for matrix in matrices]
    if format.scale_type == "float16" and not all(
        _fits_float16(format, m, is_rewrite) for m in measured
    ):
        format = replace(format, scale_type="bfloat16")
    components = {
        name: torch.empty(spec.shape, dtype=spec.dtype, device=weight.device)
        for name, spec in component_specs(format, weight.shape).items()
    }
    for index, (matrix, statistics) in enumerate(zip(matrices, measured, strict=True)):
        into = {name: c[index] if weight.ndim == 3 else c for name, c in components.items()}
        _quantize_matrix(matrix, format, statistics, into)
    return components, format
