"""Lets the scales of a trainable weight grow and shrink with the values that they cover.

A scale is its starting value, times the factor by which the norm of those values has changed. So a
step that is too small to change a code still changes the weight, and an optimizer tunes the scales
without a parameter for them. If that scale would clip the largest value by more than one code, it
is raised. Only scales that are stored as floats of 16 bits or more can change in these ways.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.stored import SUPER_COMPONENTS

NORM = "norm"  # The starting scales have the norms of the starting values under this name.


def _followers(format: Format, columns: int) -> tuple[tuple[str, ...], int]:
    """Returns the components that may follow, and how many columns one of their entries covers."""
    if format.super_group:
        return SUPER_COMPONENTS, format.super_group
    if format.outer_scale == "row":
        return ("outer_scale",), columns
    return ("scale", "zero_point"), format.group_width(columns)


def measure_norms(values: Tensor, format: Format) -> Tensor:
    """Returns the L2 norms and the absmaxes that scales follow, of values in the stored basis."""
    columns = values.shape[-1]
    _, width = _followers(format, columns)
    padded = F.pad(values, (0, -columns % width)) if columns % width else values
    covered = padded.unflatten(-1, (-1, width))
    # In float64 the order of the sum, which a compiler may change, does not reach the result.
    norms = torch.linalg.vector_norm(covered, dim=-1, dtype=torch.float64)
    peaks = torch.maximum(covered.amax(-1), -covered.amin(-1))
    return torch.stack([norms.clamp(max=torch.finfo(torch.float32).max).float(), peaks], -1)


def current_scales(values: Tensor, start: Components, format: Format) -> Components:
    """Returns the stored scales for `values`, given the starting scales and their `NORM`."""
    scales = dict(start)
    norms = scales.pop(NORM)
    by_norm, by_peak = torch.where(norms > 0, measure_norms(values, format) / norms, 1).unbind(-1)
    factors = torch.maximum(by_norm, by_peak * (1 - 1 / format.midpoint))
    for name in _followers(format, values.shape[-1])[0]:
        if name in scales and scales[name].is_floating_point():
            dtype = scales[name].dtype
            largest = torch.finfo(dtype).max
            scales[name] = (scales[name] * factors).clamp(-largest, largest).to(dtype)
    return scales
