"""What one pass over a weight tells the search."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tsquant.formats import Format
from tsquant.formats.codec import split_groups

# On a CPU, temporaries of this size stay in the cache, and the allocator reuses them.
_CPU_BLOCK_ELEMENTS = 1 << 18
_DEVICE_BLOCK_ELEMENTS = 1 << 24
# Columns start from this many average rows, so that a short matrix does not chase noise.
_PRIOR_ROWS = 64
_MAX_IMPORTANCE = 16.0


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    elements = _CPU_BLOCK_ELEMENTS if matrix.is_cpu else _DEVICE_BLOCK_ELEMENTS
    height = max(32, elements // matrix.shape[1] // 32 * 32)
    return (slice(first, first + height) for first in range(0, matrix.shape[0], height))


def require_finite(weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError("the weight is on the meta device, so it has no values")
    # Scales are float32 at most, so a float64 weight must be finite there too.
    if not (weight.amin().float().isfinite() and weight.amax().float().isfinite()):
        raise ValueError("the weight holds NaN or infinite values")


@dataclass(frozen=True)
class Statistics:
    largest_peak: float  # A group's peak is its largest magnitude.
    smallest_peak: float  # Among groups that are not all zero.
    importance: Tensor  # Of each column.


def measure(matrix: Tensor, format: Format) -> Statistics:
    """Unusually quiet columns tend to meet large inputs, and loud ones suffer when clipped."""
    peaks = []
    energy = torch.zeros(matrix.shape[1], dtype=torch.float32, device=matrix.device)
    for rows in row_blocks(matrix):
        magnitudes = matrix[rows].float().abs()
        peak = split_groups(magnitudes, format).amax(-1)
        peaks.append(torch.stack([peak.amax(), torch.where(peak > 0, peak, torch.inf).amin()]))
        squares = magnitudes.div_(peak.amax(-1, keepdim=True).clamp_(min=1e-38)).square_()
        energy += squares.div_(squares.mean(-1, keepdim=True).clamp_(min=1e-38)).sum(0)
    largest, smallest = torch.stack(peaks).unbind(1)
    require_finite(largest)
    variance = (energy + _PRIOR_ROWS) / (energy.mean() + _PRIOR_ROWS)
    importance = torch.maximum(variance, 1 / variance).square().clamp(max=_MAX_IMPORTANCE)
    return Statistics(largest.amax().item(), smallest.amin().item(), importance)
