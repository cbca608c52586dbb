"""Makes one weight from the rows of several, such as a stack of experts from their layers."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.formats import Format, StoredWeight
from tsquant.formats.codec import flatten_scales

_SHARED_BY_ROWS = ("column_scale", "permutation")


def _widen(weight: StoredWeight, formats: Collection[Format]) -> StoredWeight:
    """Returns the same values in a layout that has every optional component of `formats`."""
    if len({(f.scale_type, bool(f.outer_scale), f.super_group, f.scale_bits) for f in formats}) > 1:
        weight = flatten_scales(weight)
    components, format, (rows, columns) = dict(weight.components), weight.format, weight.shape
    if format.outer_scale:
        components["outer_scale"] = components["outer_scale"].expand(rows, 1)
        format = replace(format, outer_scale="row")
    is_symmetric = format.element == "int" and not format.zero_point
    if is_symmetric and any(each.zero_point == "int" for each in formats):
        shape = components["scale"].shape
        components["zero_point"] = torch.full(shape, format.midpoint, dtype=torch.uint8)
        format = replace(format, zero_point="int")
    if not format.permutation and any(each.permutation for each in formats):
        components["permutation"] = torch.arange(columns, dtype=torch.int32)[None]
        format = replace(format, permutation=True)
    return StoredWeight(components, format, weight.shape)


def _one_for_each_matrix(values: Tensor, owners: Tensor) -> Tensor | None:
    """Picks the row of `values` that the sources of each matrix share, or None if they differ."""
    for matrix in owners.view(-1, owners.shape[-1]):
        if (values[matrix.unique()] != values[matrix[0]]).any():
            return None
    return values[owners[..., :1]]


def gather_rows(
    name: str, sources: Sequence[StoredWeight], rows: Tensor, beside: Collection[Format] = ()
) -> StoredWeight:
    """Builds the weight `name` from rows of `sources`.

    `rows` has the shape `[experts,] out`, and indexes the concatenated rows of all the sources.
    `beside` lists the formats of other experts, with which the result must share a stack.
    """
    formats = {*beside, *(source.format for source in sources)}
    sources = [_widen(source, formats) for source in sources]
    if len(layouts := {(source.format, source.shape[1]) for source in sources}) > 1:
        listed = " and ".join(sorted(f"{format} over {n} inputs" for format, n in layouts))
        raise ValueError(f"{name} is one tensor in the model, but its parts are {listed}")
    ((format, columns),) = layouts
    # For each row of the result, this is the index of its source.
    owners = torch.repeat_interleave(torch.tensor([source.shape[0] for source in sources]))[rows]
    components = {}
    for key in sources[0].components:
        joined = torch.cat([source.components[key] for source in sources])
        if key not in _SHARED_BY_ROWS:
            components[key] = joined[rows]
        elif (shared := _one_for_each_matrix(joined, owners)) is not None:
            components[key] = shared
        else:
            raise ValueError(f"{name} is one tensor in the model, but its parts differ in {key}")
    may_share = format.outer_scale and all(each.outer_scale != "row" for each in beside)
    may_share = may_share and not format.has_paired_scales
    if may_share and (components["outer_scale"].diff(dim=-2) == 0).all():
        components["outer_scale"] = components["outer_scale"][..., :1, :]
        format = replace(format, outer_scale="tensor")
    return StoredWeight(components, format, (*rows.shape, columns))
