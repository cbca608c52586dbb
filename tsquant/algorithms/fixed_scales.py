"""Rounds to nearest under scales that are given, which is cheap enough for every training step."""

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import encode_groups, group_parameters, split_groups


def round_to_scales(weight: Tensor, format: Format, scales: Components) -> Components:
    """Returns `scales` with the packed codes of a weight of shape `[experts,] out, in`.

    `scales` holds every component but the codes.
    """
    values = weight.float()
    if format.permutation:
        values = values.gather(-1, scales["permutation"].long().expand_as(values))
    if format.column_scale:
        values = values / torch.where(scales["column_scale"] == 0, 1, scales["column_scale"])
    codes = encode_groups(split_groups(values, format), format, *group_parameters(scales, format))
    return {"qdata": pack_bits(codes.flatten(-2)[..., : weight.shape[-1]], format.bits)} | scales
