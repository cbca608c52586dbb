"""Round-to-nearest (RTN): each weight takes the nearest code, and no calibration data is needed.

Scales come from a search for the least weighted squared error, instead of each group's absmax.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.algorithms.awq import data_free_scales
from tsquant.algorithms.error_feedback import feedback_in_groups, round_columns
from tsquant.algorithms.nested_scales import encode_nested
from tsquant.algorithms.paired_scales import guess_pairs
from tsquant.algorithms.scale_search import Fit, search_scales, symmetric_kernel
from tsquant.algorithms.statistics import (
    NATIVE_BLOCK_ELEMENTS,
    Statistics,
    matrices_of,
    measure,
    row_blocks,
)
from tsquant.formats import Components, Format, StoredWeight, decode
from tsquant.formats.codec import (
    encode_codes,
    encode_group_parameters,
    group_parameters,
    to_stored_basis,
)
from tsquant.formats.format import E4M3_MAX
from tsquant.formats.scales import FLOAT16_STEP, encode_float16, round_up_below

_FLOAT16 = torch.finfo(torch.float16)
_FLOAT32 = torch.finfo(torch.float32)
_COARSE_INT8 = 8  # Below this, neighbouring int8 scales are far apart.

# Quantizes one matrix, given its expert's index, the matrix, the format and its statistics.
Method = Callable[[int, Tensor, Format, Statistics], Components]


def _has_float16_scales(format: Format) -> bool:
    return format.scale_type == "float16" or format.super_group is not None


def _fits_float16(format: Format, statistics: Statistics, is_rewrite: bool) -> bool:
    peak = statistics.largest_peak if is_rewrite else statistics.smallest_peak
    smallest_scale = (peak or math.inf) / format.largest_magnitude
    return statistics.largest_peak <= _FLOAT16.max / 2 and smallest_scale >= 8 * FLOAT16_STEP


def require_scale_type(weight: Tensor, format: Format) -> None:
    """Raises a ValueError if the format has float16 scales and the weight is out of range."""
    if not _has_float16_scales(format):
        return
    for matrix in matrices_of(weight):
        statistics = measure(matrix, format)
        if not _fits_float16(format, statistics, is_rewrite=True):
            raise ValueError(
                f"the target needs float16 scales, which do not suit values that peak at "
                f"{statistics.largest_peak:.3g}; use skip to leave this weight float"
            )


def _encode_fit(fit: Fit, format: Format, outer_scale: Tensor) -> Components:
    if format.scale_type == "int8":
        largest = fit.scale.abs()
        if fit.zero is not None and format.zero_point == "float":
            largest = largest.maximum(fit.zero.abs())
        outer_scale = (largest.amax(-1, keepdim=True) / 127).clamp_(min=_FLOAT32.tiny)
    scale = fit.scale / outer_scale
    if format.scale_type == "float16":
        scale = encode_float16(scale)
    elif format.scale_type == "int8":
        scale = round_up_below(scale, _COARSE_INT8, 1)
    stored = encode_group_parameters(scale, fit.zero, outer_scale, format)
    if format.outer_scale:
        stored["outer_scale"] = outer_scale
    return stored


def _quantize_block(
    block: Tensor, format: Format, importance: Tensor, outer_scale: Tensor
) -> Components:
    if format.has_paired_scales:
        stored = guess_pairs(block, format)
    elif format.super_group:
        fit = search_scales(block, format, importance, outer_scale)
        stored = encode_nested(fit, block, format, importance)
    else:
        fit = search_scales(block, format, importance, outer_scale)
        stored = _encode_fit(fit, format, outer_scale)
    # Codes are chosen against the scales as stored, so that they make up for the scales' rounding.
    if kernel := symmetric_kernel(block, format):
        scales = group_parameters(stored, format)[0][..., 0]
        return stored | {"qdata": kernel.encode(block, format, scales)}
    return stored | {"qdata": encode_codes(block, stored, format)}


def is_near_limit(peak: float, dtype: torch.dtype) -> bool:
    """Says whether `peak` is so large that rounding it upwards could overflow `dtype`.

    A rotation may enlarge values further, but it is computed in float32.
    """
    return peak > min(torch.finfo(dtype).max / 4, _FLOAT32.max / 64)


def round_matrix(
    matrix: Tensor, format: Format, peak: float, importance: Tensor, column_scale: Tensor
) -> Components:
    """Searches scales and rounds to nearest, a few rows at a time so that temporaries stay small.

    `peak` is the matrix's absmax, and `importance` weights each column's squared error.
    `column_scale` is ignored unless the format has column scales.
    """
    components = StoredWeight.zeros(format, matrix.shape, matrix.device).components
    columns = matrix.shape[1]
    outer_scale = torch.ones(1, 1, dtype=torch.float32, device=matrix.device)
    if format.outer_scale:
        outer_scale *= peak / (format.largest_magnitude * E4M3_MAX)
        outer_scale.clamp_(min=_FLOAT32.tiny)
    shared = {}
    if format.column_scale:
        shared["column_scale"] = components["column_scale"].copy_(column_scale)
        importance = importance * column_scale.square()
    if format.permutation:
        shared["permutation"] = components["permutation"]
        torch.arange(columns, out=shared["permutation"][0])
    if format.rotation:
        importance = torch.ones_like(importance)  # Each stored column mixes a run of inputs.
    # Where only the native kernel reads a block, it takes the block in the matrix's own dtype.
    is_plain = not (shared or format.rotation or format.super_group)
    is_direct = (
        is_plain and not is_near_limit(peak, matrix.dtype) and symmetric_kernel(matrix, format)
    )
    for rows in row_blocks(matrix, NATIVE_BLOCK_ELEMENTS if is_direct else None):
        block = (matrix[rows] if is_direct else matrix[rows].float()).contiguous()
        bound, clipped = peak, block
        while True:  # Clips the block until its rounded values fit the matrix's dtype.
            scaled = block if is_direct else to_stored_basis(clipped, shared, format)
            stored = _quantize_block(scaled, format, importance, outer_scale)
            if not is_near_limit(bound, matrix.dtype):
                break
            if decode(stored | shared, format, columns).to(matrix.dtype).isfinite().all():
                break
            bound *= 0.98
            clipped = block.clamp(-bound, bound)
        for name, values in stored.items():
            is_single = name == "outer_scale" and format.outer_scale == "tensor"
            components[name][slice(None) if is_single else rows] = values
    return components


def round_uncorrelated(
    matrix: Tensor, format: Format, peak: float, importance: Tensor, column_scale: Tensor
) -> Components:
    """Rounds as `round_matrix` does, and then searches among paired scales, if there are any."""
    components = round_matrix(matrix, format, peak, importance, column_scale)
    if not format.has_paired_scales or is_near_limit(peak, matrix.dtype):
        return components
    scaled = importance * column_scale.square() if format.column_scale else importance
    return round_columns(matrix, components, format, feedback_in_groups(scaled, format))


def rtn_matrix(matrix: Tensor, format: Format, statistics: Statistics) -> Components:
    scales, peak = data_free_scales(statistics), statistics.shared_peak or statistics.largest_peak
    return round_uncorrelated(matrix, format, peak, statistics.importance, scales)


@torch.no_grad()
def quantize_with(
    method: Method,
    weight: Tensor,
    format: Format,
    is_rewrite: bool = False,
    shared_peak: float | None = None,
) -> StoredWeight:
    """Applies `method` to each matrix of a weight of shape `[experts,] out, in`.

    The result has bfloat16 scales if the weight is out of range for float16 scales. An in-place
    update (`is_rewrite`) cannot change the format, so it gives a few tiny groups coarse scales.
    A `shared_peak` sets the tensor scale, in place of the weight's own absmax.
    """
    if format.scale_type == "int8" and not (format.outer_scale == "row" or format.super_group):
        raise ValueError(f"{format!r} can be loaded, but weights cannot be rounded to it")
    matrices = matrices_of(weight)
    measured = [measure(matrix, format)._replace(shared_peak=shared_peak) for matrix in matrices]
    fits_float16 = all(_fits_float16(format, each, is_rewrite) for each in measured)
    if _has_float16_scales(format) and not fits_float16:
        plain = format.with_plain_scales("bfloat16")
        format = replace(plain, outer_scale=format.outer_scale)
    if weight.ndim == 2:
        return StoredWeight(method(0, weight, format, measured[0]), format, tuple(weight.shape))
    stack = StoredWeight.zeros(format, weight.shape, weight.device)
    for index, (matrix, statistics) in enumerate(zip(matrices, measured, strict=True)):
        for name, values in method(index, matrix, format, statistics).items():
            stack.components[name][index] = values
    return stack


def quantize_rtn(
    weight: Tensor, format: Format, is_rewrite: bool = False, shared_peak: float | None = None
) -> StoredWeight:
    return quantize_with(
        lambda _, *rest: rtn_matrix(*rest), weight, format, is_rewrite, shared_peak
    )
