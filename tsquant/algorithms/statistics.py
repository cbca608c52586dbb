"""Statistics of a weight matrix, which guide quantization when there is no calibration data."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.formats import Format
from tsquant.formats.codec import split_groups
from tsquant.kernels import find_kernel
from tsquant.kernels.cpu import CpuKernel

# On a CPU, temporaries of this size stay in the cache, and the allocator reuses them.
_CPU_BLOCK_ELEMENTS = 1 << 18
_DEVICE_BLOCK_ELEMENTS = 1 << 24
# The native steps make no float copy of a block, so theirs is large enough to hide Python's time.
NATIVE_BLOCK_ELEMENTS = 1 << 22
# Column statistics include this many average rows as a prior, which steadies a short matrix.
_PRIOR_ROWS = 64
_MAX_IMPORTANCE = 32.0
_MAX_SAMENESS = 256.0


def row_blocks(matrix: Tensor, elements: int | None = None) -> Iterator[slice]:
    elements = elements or (_CPU_BLOCK_ELEMENTS if matrix.is_cpu else _DEVICE_BLOCK_ELEMENTS)
    height = max(32, elements // matrix.shape[1] // 32 * 32)
    return (slice(first, first + height) for first in range(0, matrix.shape[0], height))


def native_kernel(matrix: Tensor, format: Format) -> CpuKernel | None:
    """Returns the CPU kernel, if there is one that can read this float matrix."""
    kernel = find_kernel(format, matrix.device, matrix.dtype)
    return kernel if isinstance(kernel, CpuKernel) else None


def require_finite(weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError("the weight is on the meta device, so it has no values")
    # Scales are float32 at most, so a float64 weight must be finite there too.
    if not (weight.amin().float().isfinite() and weight.amax().float().isfinite()):
        raise ValueError("the weight holds NaN or infinite values")


def matrices_of(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.unbind() if weight.ndim == 3 else (weight,)


class Statistics(NamedTuple):
    largest_peak: float  # A group's peak is its absmax.
    smallest_peak: float  # This leaves out groups that are all zero.
    energy: Tensor  # Each column's mean square, after normalizing the rows. The median is 1.
    importance: Tensor  # A guess at the cost of each column's error. A typical column has 1.
    common_share: float  # The share of the matrix's energy that lies in its mean row.
    shared_peak: float | None = None  # The absmax of the weights that share its tensor scale.


def _measure_in_torch(block: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns a block's `[1, 2]` peaks and `[1, 2, columns]` sums, as the native kernel does.

    Those are the largest and the smallest peak, and the sums of normalized rows and their squares.
    """
    block = block.float().contiguous()
    peak = split_groups(block.abs(), format).amax(-1)
    peaks = torch.stack([peak.amax(), torch.where(peak > 0, peak, torch.inf).amin()])
    block = block / peak.amax(-1, keepdim=True).clamp_(min=1e-38)
    block /= block.square().mean(-1, keepdim=True).sqrt_().clamp_(min=1e-19)
    return peaks[None], torch.stack([block.sum(0), block.square_().sum(0)])[None]


def measure(matrix: Tensor, format: Format) -> Statistics:
    """Computes the statistics in one pass over the matrix.

    A column counts as important if it is unusually small or alike in all rows, because such columns
    tend to get large activations, or if it is unusually large, because clipping hurts it.
    """
    kernel, peaks = native_kernel(matrix, format), []
    measure_block = kernel.measure if kernel else _measure_in_torch
    sums = torch.zeros(2, matrix.shape[1], dtype=torch.float32, device=matrix.device)
    for rows in row_blocks(matrix, NATIVE_BLOCK_ELEMENTS if kernel else None):
        block_peaks, block_sums = measure_block(matrix[rows], format)
        peaks.append(block_peaks)
        sums += block_sums.sum(0)
    (largest, smallest), (total, squares) = torch.cat(peaks).T, sums
    require_finite(largest)
    common = total.square() / len(matrix)
    squares += _PRIOR_ROWS
    energy = _over_median(squares)
    sameness = _over_median(squares / (squares - common).clamp(min=1))
    importance = torch.maximum(energy, 1 / energy).square().clamp(max=_MAX_IMPORTANCE)
    importance *= sameness.square().clamp(1, _MAX_SAMENESS)
    common_share = (common.sum() / squares.sum()).item()
    return Statistics(largest.max().item(), smallest.min().item(), energy, importance, common_share)


def _over_median(values: Tensor) -> Tensor:
    return values / values.sort().values[len(values) // 2]
