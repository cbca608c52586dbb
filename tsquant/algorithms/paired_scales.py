"""Guesses each group's pair of a 4-bit scale and a 4-bit zero point, and lists those around it.

A group's grid is the set of values that its codes can stand for. Each pair gives another grid, and
rounding tries a few dozen of them and keeps the one that lies closest to the group's values.
"""

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.codec import LEAST_PAIRED_SCALE, paired_zero_step, split_groups

# With these numbers of bits, the best grid covers only this share of a bell-shaped group's range.
_COVERED_RANGE = {2: 0.76, 3: 0.9, 4: 0.97}
_TRIED_SCALES, _TRIED_ZEROS = 4, 8
_BFLOAT16 = torch.finfo(torch.bfloat16)


def _pairs(scales: Tensor, zeros: Tensor) -> Tensor:
    return (scales.to(torch.uint8) | zeros.to(torch.uint8) << 4).view(torch.int8)


def guess_pairs(block: Tensor, format: Format) -> Components:
    """Returns stored scales whose grids cover the groups of a `[rows, columns]` block."""
    groups, top, step = split_groups(block, format), 2**format.bits - 1, paired_zero_step(format)
    low, high = groups.amin(-1), groups.amax(-1)
    # A group that lies far to one side of zero needs a wider grid than its own range.
    scale = torch.maximum((high - low) / top, torch.maximum(high, -low) / (top / 2 + 7.5 * step))
    scale *= _COVERED_RANGE.get(format.bits, 1)
    # The margin exceeds the rounding error of bfloat16, so that the largest group is not clipped.
    outer_scale = scale.amax(-1, keepdim=True) * (1.02 / (LEAST_PAIRED_SCALE + 15))
    outer_scale = outer_scale.clamp_(max=_BFLOAT16.max).bfloat16()
    multiples = (scale / outer_scale).nan_to_num_(0, 0, 0).ceil_()
    multiples.clamp_(LEAST_PAIRED_SCALE, LEAST_PAIRED_SCALE + 15)
    shifts = ((high + low) / 2 / (multiples * outer_scale)).nan_to_num_(0, 0, 0)
    zeros = (shifts / step + 7.5).round_().clamp_(0, 15)
    return {"scale": _pairs(multiples - LEAST_PAIRED_SCALE, zeros), "outer_scale": outer_scale}


def _window(middle: Tensor, count: int) -> Tensor:
    first = (middle - count // 2).clamp_(0, 16 - count)
    return first + torch.arange(count, dtype=first.dtype, device=first.device)[:, None, None]


def neighbouring_pairs(pairs: Tensor) -> Tensor:
    """Returns the `[candidates, rows, groups]` pairs around those of a matrix."""
    scales, zeros = _window(pairs & 15, _TRIED_SCALES), _window((pairs >> 4) & 15, _TRIED_ZEROS)
    return _pairs(scales[:, None], zeros).flatten(0, 1)
