"""Cuts stored weights into shards (FSDP or tensor-parallel slices), and joins them exactly."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.formats.bits import pack_bits, row_bytes, unpack_bits
from tsquant.formats.format import ROTATION_WIDTH, SUPER_GROUP, Format, GroupSize
from tsquant.formats.stored import SUPER_COMPONENTS, StoredWeight, component_specs

_SMALLEST_GROUP = 16
_PERMUTED = "its columns are stored in another order, so its inputs cannot be split"
_ROTATED = f"a cut would fall at input {{}}, inside a run of {ROTATION_WIDTH} rotated columns"
DISAGREEMENT = (
    "the shards of a quantized weight disagree on their shared {!r}, because each was rounded by "
    "itself. Load or change the weights before sharding them."
)


class Piece(NamedTuple):
    """A shard of a weight, and the index at which it starts along each axis."""

    offsets: tuple[int, ...]
    weight: StoredWeight


def _spans(format: Format, columns: int = 0) -> dict[str, int]:
    """Returns how many columns share one entry, for each component that groups the columns."""
    spans = dict.fromkeys(("scale", "zero_point"), format.group_width(columns))
    if format.super_group:
        spans |= dict.fromkeys(SUPER_COMPONENTS, format.super_group)
    return spans


def _with_groups_of(format: Format, other: Format) -> Format | None:
    """Returns `format` with the groups of `other`, or None if they are of different kinds."""
    if (format.group_size == "row") != (other.group_size == "row"):
        return None
    if (format.super_group is None) != (other.super_group is None):
        return None
    return replace(format, group_size=other.group_size, super_group=other.super_group)


def _common_groups(format: Format, other: Format) -> Format:
    """Returns `format` with the largest groups into which those of both formats can be split."""
    if format.group_size == "row" or _with_groups_of(format, other) is None:
        return format
    return replace(
        format,
        group_size=math.gcd(format.group_size, other.group_width(0)),
        super_group=format.super_group and math.gcd(format.super_group, other.super_group or 0),
    )


def format_for_cuts(format: Format, columns: Iterable[int]) -> Format:
    """Returns `format` with groups small enough for a shard to start at each of `columns`."""
    cuts = sorted(set(columns))
    if format.permutation and any(cuts):
        raise ValueError(_PERMUTED)
    if format.rotation and (bad := [column for column in cuts if column % ROTATION_WIDTH]):
        raise ValueError(_ROTATED.format(bad[0]))
    if format.group_size == "row":
        return format
    if bad := [column for column in cuts if column % _SMALLEST_GROUP]:
        raise ValueError(
            f"a shard would start at input {bad[0]}, inside a group of {format.group_size}, and "
            f"groups can be split only at multiples of {_SMALLEST_GROUP}"
        )
    super_group = format.super_group and math.gcd(format.super_group, *cuts)
    return replace(format, group_size=math.gcd(format.group_size, *cuts), super_group=super_group)


def _cut_codes(qdata: Tensor, bits: int, kept: range, columns: int) -> Tensor:
    skipped = kept.start % 8  # Eight codes fill whole bytes.
    stream = qdata[..., row_bytes(kept.start - skipped, bits) : row_bytes(kept.stop, bits)]
    if not skipped and (kept.stop % 8 == 0 or kept.stop == columns):
        return stream
    return pack_bits(unpack_bits(stream, bits, skipped + len(kept))[..., skipped:], bits)


def cut(whole: StoredWeight, region: Sequence[range], format: Format) -> StoredWeight:
    """Returns a region of `whole`. The result may share memory with `whole`.

    `format` comes from `format_for_cuts`. Each slice of a split group keeps the group's scale.
    """
    *leading, kept = whole.oriented(region)
    shape, old = whole.oriented(whole.shape), whole.format
    if old.permutation and len(kept) < shape[-1]:
        raise ValueError(_PERMUTED)
    if old.rotation and kept.stop % ROTATION_WIDTH and kept.stop < shape[-1]:
        raise ValueError(_ROTATED.format(kept.stop))
    components = {}
    for name, spec in component_specs(old, shape).items():
        spans = zip(leading, spec.axes, strict=False)
        index = tuple(slice(span.start, span.stop) if axis else slice(None) for span, axis in spans)
        values = whole.components[name][index]
        if name == "qdata":
            values = _cut_codes(values, old.bits, kept, shape[-1])
        elif spec.axes[-1] and name in _spans(old):
            firsts = torch.arange(kept.start, kept.stop, _spans(format)[name], device=values.device)
            values = values.index_select(-1, firsts // _spans(old)[name])
        elif spec.axes[-1]:
            values = values[..., kept.start : kept.stop]
        components[name] = values
    return StoredWeight(components, format, tuple(map(len, region)), whole.transposed)


def _split_groups(weight: StoredWeight, format: Format) -> StoredWeight:
    return weight if weight.format == format else cut(weight, [*map(range, weight.shape)], format)


def regroup(weight: StoredWeight, format: Format) -> StoredWeight | None:
    """Returns the weight in a format with another group size, or None if that is not exact."""
    old = replace(weight.format, activations=format.activations)
    if _with_groups_of(old, format) != format:
        return None
    if old == format:
        return weight._replace(format=format)
    # Merging these finer groups is exact if splitting undoes it.
    fine = _split_groups(weight, _common_groups(format, old))
    steps = {name: span // _spans(fine.format)[name] for name, span in _spans(format).items()}
    merged = {n: c[..., :: steps[n]] for n, c in fine.components.items() if n in steps}
    result = fine._replace(components=fine.components | merged, format=format)
    again = _split_groups(result, fine.format).components
    return result if all(again[name].equal(fine.components[name]) for name in merged) else None


def restore_groups(weight: StoredWeight, group_size: GroupSize) -> StoredWeight:
    """Merges the groups that sharding has split, as far as that is exact."""
    super_group = weight.format.super_group and SUPER_GROUP
    whole = replace(weight.format, group_size=group_size, super_group=super_group)
    return regroup(weight, whole) or weight


def _common_format(pieces: Sequence[Piece]) -> Format:
    first = pieces[0].weight
    formats = {piece.weight.format for piece in pieces}
    common = reduce(_common_groups, formats)
    if any(_with_groups_of(format, common) != common for format in formats):
        raise ValueError(DISAGREEMENT.format("format"))
    return format_for_cuts(common, (piece.offsets[first.input_axis] for piece in pieces))


def join(pieces: Sequence[Piece], shape: Sequence[int]) -> StoredWeight:
    """Joins shards into one weight. Whatever no shard covers is padding, with no meaning."""
    first, format = pieces[0].weight, _common_format(pieces)
    if len(pieces) == 1 and first.shape == tuple(shape):
        return first
    whole = StoredWeight.zeros(format, shape, first.device, first.transposed)
    joined, stored_shape = whole.components, whole.oriented(shape)
    # If two shards would share a byte, the codes are joined unpacked and then packed again.
    bits = 8 if any(piece.offsets[first.input_axis] % 8 for piece in pieces) else format.bits
    if bits != format.bits:
        joined["qdata"] = joined["qdata"].new_zeros(stored_shape)
    shared = []
    for offsets, weight in pieces:
        *leading, column = whole.oriented(offsets)
        components = dict(_split_groups(weight, format).components)
        if bits != format.bits:
            columns = weight.shape[weight.input_axis]
            components["qdata"] = unpack_bits(components["qdata"], format.bits, columns)
        starts = {name: column // span for name, span in _spans(format, stored_shape[-1]).items()}
        starts["qdata"] = row_bytes(column, bits)
        for name, spec in component_specs(format, stored_shape).items():
            component, place = components[name], joined[name]
            for dim, start in enumerate((*leading, starts.get(name, column))):
                place = place.narrow(dim, start if spec.axes[dim] else 0, component.shape[dim])
            place.copy_(component)
            if None in spec.axes:
                shared.append((name, place, component))
    for name, place, component in shared:
        if not place.is_meta and not place.equal(component):
            raise ValueError(DISAGREEMENT.format(name))
    if bits != format.bits:
        joined["qdata"] = pack_bits(joined["qdata"], format.bits)
    return whole
