"""Rounds each group's scale and zero point to a small integer times its super-group's factor."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.algorithms.scale_search import Fit, Fits, best_fit
from tsquant.formats import Components, Format
from tsquant.formats.codec import decode_groups, encode_groups, factors_by_group, split_groups
from tsquant.formats.scales import encode_float16


def _factors(values: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns each super-group's float16 factor, and the same in float32 for each of its groups."""
    count, groups = format.groups_per_super_group, values.shape[1]
    shared = F.pad(values, (0, -groups % count)).unflatten(1, (-1, count))
    low, high = shared.amin(-1), shared.amax(-1)
    # The largest value takes the longer side of the integers' range, so a factor may be negative.
    factors = encode_float16(torch.where(high > -low, high, low) / max(format.scale_range, key=abs))
    return factors, factors_by_group(factors, groups, format)[..., None]


def _neighbours(values: Tensor, factors: Tensor, format: Format) -> list[Tensor]:
    """Returns the multiples of `factors` that lie just below and just above `values`."""
    exact = (values[..., None] / factors).nan_to_num_(0, 0, 0)
    return [each.clamp_(*format.scale_range) * factors for each in (exact.floor(), exact.ceil())]


def nearest_integers(
    scale: Tensor, zero: Tensor | None, factors: Components, format: Format
) -> Components:
    """Returns the stored form of `[..., rows, groups]` scales and zero points, given factors."""

    def integers(values: Tensor, name: str) -> Tensor:
        exact = values / factors_by_group(factors[name], values.shape[-1], format)
        return exact.nan_to_num_(0, 0, 0).round_().clamp_(*format.scale_range).to(torch.int8)

    stored = {"scale": integers(scale, "super_scale")}
    if zero is not None and format.shares_scale_byte:
        stored["scale"] |= integers(zero, "super_zero") << 4
    elif zero is not None:
        stored["zero_point"] = integers(zero, "super_zero")
    return stored


def encode_nested(fit: Fit, block: Tensor, format: Format, importance: Tensor) -> Components:
    """Returns the stored scales for a `[rows, columns]` block, given its best unrounded ones.

    The integers are coarse, so each is rounded up or down by the error that it gives the group.
    """
    groups, scale, zero = split_groups(block, format), fit.scale, fit.zero
    stored: Components = {}
    zeros: list[Tensor] | list[None] = [None]
    if zero is not None:
        # The zero points of a super-group share a sign, so a group above zero must start at zero.
        scale = torch.where(zero > 0, groups.amax(-1) / (2**format.bits - 1), scale).clamp_(min=0)
        zero = zero.clamp(max=0)
        stored["super_zero"], zero_factors = _factors(zero, format)
        zeros = _neighbours(zero, zero_factors, format)
    stored["super_scale"], scale_factors = _factors(scale, format)

    def candidates() -> Fits:
        for pair in product(_neighbours(scale, scale_factors, format), zeros):
            yield Fit(*pair), decode_groups(encode_groups(groups, format, *pair), format, *pair)

    best = best_fit(candidates(), groups, split_groups(importance, format))
    zero = None if best.zero is None else best.zero[..., 0]
    return stored | nearest_integers(best.scale[..., 0], zero, stored, format)
