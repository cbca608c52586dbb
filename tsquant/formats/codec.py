"""Converts between float values and codes, given the scale and zero point of each group."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats.bits import pack_bits, unpack_bits
from tsquant.formats.format import ROTATION_WIDTH, Format
from tsquant.formats.scales import decode_scales, encode_scales, from_e4m3, to_e4m3
from tsquant.formats.stored import Components, StoredWeight, component_specs

LEAST_PAIRED_SCALE = 4  # A paired scale is from 4 to 19 times its row's outer scale.


def split_groups(matrix: Tensor, format: Format) -> Tensor:
    """Reshapes `[..., columns]` to `[..., groups, width]`, filling the last group with zeros."""
    columns = matrix.shape[-1]
    width = format.group_width(columns)
    padded = F.pad(matrix, (0, -columns % width)) if columns % width else matrix
    return padded.unflatten(-1, (format.group_count(columns), width))


def encode_groups(groups: Tensor, format: Format, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Returns the nearest codes. `scale` and `zero` are float32 and broadcast over `groups`."""
    if zero is not None and format.zero_point == "float":
        groups = groups - zero
    scaled = groups / torch.where(scale == 0, torch.inf, scale)
    if format.element == "e4m3":
        return to_e4m3(scaled)
    if format.levels:
        return _nearest_level(scaled, format.levels)
    scaled.round_()
    if format.zero_point != "float":
        scaled += format.midpoint if zero is None else zero
    # Casting through int16 is vectorised, and casting straight to uint8 is not.
    return scaled.clamp_(0, 2**format.bits - 1).to(torch.int16).to(torch.uint8)


def _nearest_level(scaled: Tensor, levels: tuple[float, ...]) -> Tensor:
    order = sorted(range(len(levels)), key=levels.__getitem__)
    # Start at the lowest codebook entry, and step to the next entry's code at each midpoint that a
    # value exceeds. This is several times faster than torch.bucketize and a lookup.
    codes = torch.full_like(scaled, order[0])
    is_above = torch.empty_like(scaled)
    for lower, upper in pairwise(order):
        torch.gt(scaled, (levels[lower] + levels[upper]) / 2, out=is_above)
        codes.add_(is_above, alpha=upper - lower)
    return codes.to(torch.uint8)


def level_table(format: Format, device: torch.device) -> Tensor:
    """Returns the format's codebook in float32, which is empty if it has none."""
    # Build the table with ops, because torch.export loses a constant made during dispatch.
    empty = torch.empty(0, dtype=torch.float32, device=device)
    return torch.cat([empty, *(empty.new_full((1,), level) for level in format.levels or ())])


def decode_groups(codes: Tensor, format: Format, scale: Tensor, zero: Tensor | None) -> Tensor:
    if format.element == "e4m3":
        return from_e4m3(codes) * scale
    if format.levels:
        return level_table(format, codes.device)[codes.int()] * scale
    if zero is not None and format.zero_point == "float":
        return codes.float() * scale + zero
    return (codes.float() - (format.midpoint if zero is None else zero)) * scale


def paired_zero_step(format: Format) -> float:
    """Returns the distance, in codes, between two neighbouring zero points of paired scales.

    The 16 of them span 30% of the range of codes. The factor 5 makes them fall between the codes.
    """
    return 5 * 2**format.bits / 256


def decode_pairs(pairs: Tensor, outer_scale: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns the scales and zero points that bytes stand for. Every step is exact in float32."""
    scale = ((pairs & 15) + LEAST_PAIRED_SCALE) * outer_scale.float()
    shift = (((pairs >> 4) & 15).float() - 7.5) * paired_zero_step(format)
    return scale, scale * (shift - (format.midpoint - 0.5))


def nested_integers(components: Components, format: Format) -> tuple[Tensor, Tensor | None]:
    """Returns each group's integer scale and zero point, in a format with nested scales."""
    scale = components["scale"]
    if format.shares_scale_byte:
        return scale & 15, (scale >> 4) & 15
    return scale, components.get("zero_point")


def factors_by_group(factors: Tensor, groups: int, format: Format) -> Tensor:
    """Repeats each super-group's factor, in float32, for those of its groups that exist."""
    return factors.float().repeat_interleave(format.groups_per_super_group, -1)[..., :groups]


def _nested_parameters(components: Components, format: Format) -> tuple[Tensor, Tensor | None]:
    scale, zero = nested_integers(components, format)

    def scaled(integers: Tensor, name: str) -> Tensor:
        factors = factors_by_group(components[name], integers.shape[-1], format)
        return (integers * factors)[..., None]

    return scaled(scale, "super_scale"), None if zero is None else scaled(zero, "super_zero")


def encode_group_parameters(
    scale: Tensor, zero: Tensor | None, outer_scale: Tensor | float, format: Format
) -> Components:
    """Converts scales and zero points to their stored types.

    The caller has already divided `scale` by the outer scale, but not `zero`.
    """
    stored = {"scale": encode_scales(scale, format.scale_type)}
    if zero is not None and format.zero_point == "int":
        stored["zero_point"] = zero.clamp(0, 2**format.bits - 1).to(torch.uint8)
    elif zero is not None:
        stored["zero_point"] = encode_scales(zero / outer_scale, format.scale_type)
    return stored


def group_parameters(components: Components, format: Format) -> tuple[Tensor, Tensor | None]:
    """Returns the scale and zero point of each group in float32, shaped `[..., groups, 1]`."""
    if format.super_group:
        return _nested_parameters(components, format)
    if format.has_paired_scales:
        scale, zero = decode_pairs(components["scale"], components["outer_scale"], format)
        return scale[..., None], zero[..., None]

    def scaled(name: str) -> Tensor:
        values = decode_scales(components[name], format.scale_type)
        return (values * components["outer_scale"] if format.outer_scale else values)[..., None]

    if format.zero_point == "int":
        return scaled("scale"), components["zero_point"].float()[..., None]
    return scaled("scale"), scaled("zero_point") if format.zero_point else None


def flatten_scales(weight: StoredWeight) -> StoredWeight:
    """Returns the same values with float32 scales, into which any second level is multiplied."""
    format = weight.format.with_plain_scales("float32")
    scale, zero = group_parameters(weight.components, weight.format)
    components = weight.components | {"scale": scale[..., 0]}
    if zero is not None and format.zero_point == "float":
        components["zero_point"] = zero[..., 0]
    kept = {name: components[name] for name in component_specs(format, (1, 1))}
    return weight._replace(components=kept, format=format)


def rotate(values: Tensor) -> Tensor:
    """Multiplies each whole run of 16 columns by the Hadamard matrix / 4, which is its own inverse.

    These are the butterflies of the fast transform. Every kernel adds in the same order.
    """
    whole = values.shape[-1] - values.shape[-1] % ROTATION_WIDTH
    runs = values[..., :whole].reshape(-1, ROTATION_WIDTH).T.contiguous() * 0.25
    for _ in range(4):
        runs = torch.cat([runs[::2] + runs[1::2], runs[::2] - runs[1::2]])
    return torch.cat([runs.T.reshape(*values.shape[:-1], whole), values[..., whole:]], -1)


def map_columns(weight: Tensor, components: Components) -> Tensor:
    """Applies the column scales and the permutation, where there are any."""
    if "column_scale" in components:
        weight = weight * components["column_scale"]
    if "permutation" in components:
        destinations = components["permutation"].long().expand_as(weight)
        weight = torch.empty_like(weight).scatter(-1, destinations, weight)
    return weight


def from_stored_basis(values: Tensor, components: Components, format: Format) -> Tensor:
    """Turns the float32 values of codes into those of the weight that the model sees."""
    return map_columns(rotate(values) if format.rotation else values, components)


def to_stored_basis(weight: Tensor, components: Components, format: Format) -> Tensor:
    """Returns the float32 values that codes should have. It undoes `from_stored_basis`."""
    values = weight.float()
    if format.permutation:
        values = values.gather(-1, components["permutation"].long().expand_as(values))
    if format.column_scale:
        scales = components["column_scale"]
        values = values / torch.where(scales == 0, 1, scales)
    return rotate(values) if format.rotation else values


def encode_codes(values: Tensor, components: Components, format: Format) -> Tensor:
    """Returns the packed codes nearest to `values` of the stored basis, under the given scales."""
    parameters = group_parameters(components, format)
    codes = encode_groups(split_groups(values, format), format, *parameters)
    return pack_bits(codes.flatten(-2)[..., : values.shape[-1]], format.bits)


def decode_codes(components: Components, format: Format, columns: int) -> Tensor:
    """Returns the float32 values of the codes, in the stored basis."""
    codes = split_groups(unpack_bits(components["qdata"], format.bits, columns), format)
    groups = decode_groups(codes, format, *group_parameters(components, format))
    return groups.flatten(-2)[..., :columns]


def decode(components: Components, format: Format, columns: int) -> Tensor:
    """Dequantizes the components to float32. Every kernel must agree with this definition."""
    return from_stored_basis(decode_codes(components, format, columns), components, format)
