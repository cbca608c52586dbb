"""The MSE search for each group's scale and zero point.

It rounds each group with a few candidates, and keeps the one of least weighted squared error.
An "element" is the value of a code before scaling, and a group's "peak" is its absmax.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.algorithms.statistics import native_kernel
from tsquant.formats import Format
from tsquant.formats.codec import decode_groups, encode_groups, split_groups
from tsquant.formats.scales import decode_scales, encode_scales
from tsquant.kernels.cpu import CpuKernel


class Fit(NamedTuple):
    """A float32 scale, and a zero point if the format has one, for each group."""

    scale: Tensor
    zero: Tensor | None = None


Fits = Iterator[tuple[Fit, Tensor]]  # Candidates, each with the values that it rounds groups to.


def _linspace(low: float, high: float, count: int) -> list[float]:
    return [low + (high - low) * step / (count - 1) for step in range(count)]


def _clip_ratios(format: Format, columns: int) -> list[float]:
    """Returns candidate ratios of the scaled peak to the largest element. Ratios above 1 clip."""
    reach = format.midpoint
    # Wide groups of few bits do best when they clip hard. The next two formulas give the best step
    # for Gaussian weights, and their expected peak, both in standard deviations.
    best_step = 3.1 * 0.57**format.bits
    expected_peak = math.sqrt(2 * math.log(max(format.group_width(columns), 2))) - 0.25
    lowest = 1 - min(max(reach / 8, 0.5), 4) / reach  # This leaves 0.5 to 4 codes unused.
    highest = max(reach + 1, 1.25 * expected_peak / best_step) / reach
    steps_above = 5 if highest <= 1.15 else 9
    return _linspace(1, lowest, 5) + _linspace(1, highest, steps_above)[1:]


def _targets(format: Format, columns: int) -> list[float]:
    """Returns the unrounded elements to which a symmetric group's signed peak may be mapped."""
    # A scale may be negative, so the peak can always take the longer side of the range.
    ends = (min(format.levels), max(format.levels)) if format.levels else (-format.midpoint,)
    return [end * ratio for end in ends for ratio in _clip_ratios(format, columns)]


def _fit_scale(elements: Tensor, groups: Tensor, importance: Tensor) -> Tensor:
    """Returns the scale that maps `elements` to `groups` by weighted least squares."""
    weighted = elements * importance
    overlap = (weighted * groups).sum(-1, keepdim=True)
    return (overlap / (weighted * elements).sum(-1, keepdim=True)).nan_to_num_(0, 0, 0)


def _elements(groups: Tensor, format: Format, fit: Fit) -> Tensor:
    codes = encode_groups(groups, format, *fit)
    if format.zero_point == "float":
        return codes.float()
    return decode_groups(codes, format, torch.ones_like(fit.scale), fit.zero)


def _symmetric_fits(groups: Tensor, format: Format, importance: Tensor, columns: int) -> Fits:
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    for target in _targets(format, columns):
        elements = _elements(groups, format, Fit(peak / target))
        scale = _fit_scale(elements, groups, importance)
        yield Fit(scale), elements.mul_(scale)


def _zero_point_fits(groups: Tensor, format: Format, importance: Tensor, columns: int) -> Fits:
    top = 2**format.bits - 1
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if format.zero_point == "int":
        low, high = low.clamp(max=0), high.clamp(min=0)

    def mean(values: Tensor) -> Tensor:
        return (values * importance).sum(-1, keepdim=True) / importance.sum(-1, keepdim=True)

    centre = mean(groups)
    for ratio in _clip_ratios(format, columns):
        step = (high - low) / (top * ratio)
        # Clipping moves both ends towards the bulk of the group, which may lie off its middle.
        start = centre + (low - centre) / ratio if ratio > 1 else low
        if format.zero_point == "int":
            zero = (-start / step).nan_to_num_(0).round_().clamp_(0, top)
            elements = _elements(groups, format, Fit(step, zero))
            scale = _fit_scale(elements, groups, importance)
            yield Fit(scale, zero), elements.mul_(scale)
        else:
            codes = _elements(groups, format, Fit(step, start))
            mean_code = mean(codes)
            scale = _fit_scale(codes.sub_(mean_code), groups - centre, importance)
            yield Fit(scale, centre - scale * mean_code), codes.mul_(scale).add_(centre)


def best_fit(candidates: Fits, groups: Tensor, importance: Tensor) -> Fit:
    """Returns, for each group, the candidate with the least weighted squared error."""
    scored = (
        (fit, rounded.sub_(groups).square_().mul_(importance).sum(-1, keepdim=True))
        for fit, rounded in candidates
    )
    (scale, zero), least_error = next(scored)
    for fit, error in scored:
        is_better = error < least_error
        least_error = torch.where(is_better, error, least_error)
        scale = torch.where(is_better, fit.scale, scale)
        if zero is not None and fit.zero is not None:
            zero = torch.where(is_better, fit.zero, zero)
    return Fit(scale, zero)


def _is_coarse(format: Format) -> bool:
    return format.scale_type in ("e4m3", "e8m0")


def _coarse_fits(groups: Tensor, format: Format, unit: Tensor, outer_scale: Tensor) -> Fits:
    """Yields stored scales near the absmax scale, as 8-bit floats are too coarse to refit."""
    ratios = (1, 2) if format.scale_type == "e8m0" else (1, 1.15, 1.07, 0.92, 0.83, 0.75, 0.67)
    for ratio in ratios:
        wanted = unit / outer_scale / format.largest_magnitude / ratio
        stored = encode_scales(wanted, format.scale_type)
        scale = decode_scales(stored, format.scale_type) * outer_scale / unit
        yield Fit(scale), _elements(groups, format, Fit(scale)).mul_(scale)


def symmetric_kernel(matrix: Tensor, format: Format) -> CpuKernel | None:
    """Returns the CPU kernel, if it can search this matrix's scales and choose its codes."""
    is_plain = format.element != "e4m3" and not format.zero_point
    return native_kernel(matrix, format) if is_plain and not _is_coarse(format) else None


def search_scales(block: Tensor, format: Format, importance: Tensor, outer_scale: Tensor) -> Fit:
    """Returns the best `[rows, groups]` scales and zero points for a `[rows, columns]` block."""
    columns, is_coarse = block.shape[1], _is_coarse(format)
    if kernel := symmetric_kernel(block, format):
        return Fit(kernel.search_scales(block, format, importance, _targets(format, columns)))

    # A short last group repeats its final value, which leaves its range as it is.
    filler = block[:, -1:].expand(-1, -columns % format.group_width(columns))
    groups = split_groups(torch.cat([block, filler], 1), format)
    importance = split_groups(importance, format)
    peak = groups.abs().amax(-1, keepdim=True)
    if format.element == "e4m3" and not is_coarse:
        # A float element has the same relative precision under any scale.
        return Fit(peak[..., 0] / format.largest_magnitude)

    # In units of the peak, squared errors neither overflow nor vanish.
    unit = torch.where(peak > 0, peak, 1)
    groups = groups / unit
    if is_coarse:
        candidates = _coarse_fits(groups, format, unit, outer_scale)
    else:
        fits = _zero_point_fits if format.zero_point else _symmetric_fits
        candidates = fits(groups, format, importance, columns)
    scale, zero = best_fit(candidates, groups, importance)
    if is_coarse:
        # Undoes the rounding of the division by `unit`, which must not tip a power of two upwards.
        scale = scale * (1 - 2**-20)
    if zero is not None and format.zero_point == "float":
        zero = zero * unit
    return Fit((scale * peak)[..., 0], None if zero is None else zero[..., 0])
