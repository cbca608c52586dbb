"""Proposes other scales and zero points for each group, near the ones that it has."""

from torch import Tensor

from tsquant.algorithms.nested_scales import nearest_integers
from tsquant.algorithms.paired_scales import neighbouring_pairs
from tsquant.formats import Components, Format
from tsquant.formats.codec import encode_group_parameters, group_parameters

_MAX_SPREAD = 0.3
# Changes of a scale, as shares of its spread. The first keeps the scale as it is.
_CHANGES = (0, 0.5, -0.5, 1, 0.25, -0.25, 0.75, -0.9)
# Moves of a group's grid, in codes.
_SHIFTS = {"int": (0, 1, -1), "float": (0, 0.25, -0.25, 0.5)}


def _ratios(format: Format) -> list[float]:
    """Returns the factors by which a scale is tried."""
    if format.element == "e4m3" or format.group_size == "row":
        return [1]  # Such groups have about the same error under any nearby scale.
    if format.scale_type == "e8m0":
        return [1, 0.5, 2]
    spread = min(_MAX_SPREAD, 1.5 / format.midpoint)
    ratios = [1 + spread * change for change in _CHANGES]
    if format.zero_point or format.scale_type == "e4m3":
        return ratios
    # A negative factor moves the group's peak to the shorter side of the range.
    levels = format.levels or (-format.midpoint, format.midpoint - 1)
    shorter, longer = sorted((abs(min(levels)), abs(max(levels))))
    return ratios + [-ratio * longer / shorter for ratio in ratios if shorter]


def _encode(scale: Tensor, zero: Tensor | None, stored: Components, format: Format) -> Components:
    if format.super_group:
        return nearest_integers(scale, zero, stored, format)
    outer_scale = stored.get("outer_scale", 1)
    return encode_group_parameters(scale / outer_scale, zero, outer_scale, format)


def candidate_scales(stored: Components, format: Format) -> Components:
    """Returns a matrix's "scale" and "zero_point" as stored, with a first axis of candidates."""
    if format.has_paired_scales and format.group_size != "row":
        return {"scale": neighbouring_pairs(stored["scale"])}
    if len(ratios := _ratios(format)) == 1:
        return {name: stored[name][None] for name in stored.keys() & {"scale", "zero_point"}}
    scale, zero = group_parameters(stored, format)
    scales = scale[..., 0] * scale.new_tensor(ratios)[:, None, None]
    if zero is None or format.zero_point is None:
        return _encode(scales, None, stored, format)
    shifts = scale.new_tensor(_SHIFTS[format.zero_point])[:, None, None, None]
    if format.zero_point == "float":  # The middle of the grid stays, apart from the shift.
        zeros = zero[..., 0] + (scale[..., 0] - scales) * (format.midpoint - 0.5) + shifts * scales
    else:
        zeros = (zero[..., 0] + shifts).expand(-1, *scales.shape)
    return _encode(scales.repeat(len(shifts), 1, 1), zeros.flatten(0, 1), stored, format)
