"""Cuts stored weights into shards (FSDP or tensor-parallel slices), and joins them exactly."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.formats.bits import pack_bits, row_bytes, unpack_bits
from tsquant.formats.format import Format
from tsquant.formats.stored import StoredWeight, component_specs

_SMALLEST_GROUP = 16
_PER_GROUP = ("scale", "zero_point")
_PERMUTED = "its columns are stored in another order, so its inputs cannot be split"
DISAGREEMENT = (
    "the shards of a quantized weight disagree on their shared {!r}, because each was rounded by "
    "itself. Load or change the weights before sharding them."
)


class Piece(NamedTuple):
    """A shard of a weight, and the index at which it starts along each axis."""

    offsets: tuple[int, ...]
    weight: StoredWeight


def format_for_cuts(format: Format, columns: Iterable[int]) -> Format:
    """Returns `format` with groups small enough for a shard to start at each of `columns`."""
    cuts = sorted(set(columns))
    if format.permutation and any(cuts):
        raise ValueError(_PERMUTED)
    if format.group_size == "row":
        return format
    if bad := [column for column in cuts if column % _SMALLEST_GROUP]:
        raise ValueError(
            f"a shard would start at input {bad[0]}, inside a group of {format.group_size}, and "
            f"groups can be split only at multiples of {_SMALLEST_GROUP}"
        )
    return replace(format, group_size=math.gcd(format.group_size, *cuts))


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
    components = {}
    for name, spec in component_specs(old, shape).items():
        spans = zip(leading, spec.axes, strict=False)
        index = tuple(slice(span.start, span.stop) if axis else slice(None) for span, axis in spans)
        values = whole.components[name][index]
        if name == "qdata":
            values = _cut_codes(values, old.bits, kept, shape[-1])
        elif spec.axes[-1] and name in _PER_GROUP:
            width = format.group_width(0)
            firsts = torch.arange(kept.start, kept.stop, width, device=values.device)
            values = values.index_select(-1, firsts // old.group_width(0))
        elif spec.axes[-1]:
            values = values[..., kept.start : kept.stop]
        components[name] = values
    return StoredWeight(components, format, tuple(map(len, region)), whole.transposed)


def _split_groups(weight: StoredWeight, format: Format) -> StoredWeight:
    return weight if weight.format == format else cut(weight, [*map(range, weight.shape)], format)


def regroup(weight: StoredWeight, format: Format) -> StoredWeight | None:
    """Returns the weight in a format with another group size, or None if that is not exact."""
    old, new = weight.format.group_size, format.group_size
    if replace(weight.format, group_size=new, activations=format.activations) != format:
        return None
    if old == new:
        return weight._replace(format=format)
    if old == "row" or new == "row":
        return None
    step = math.gcd(old, new)  # Merging groups of this size is exact if splitting undoes it.
    fine = _split_groups(weight, replace(format, group_size=step))
    merged = {n: c[..., :: new // step] for n, c in fine.components.items() if n in _PER_GROUP}
    result = fine._replace(components=fine.components | merged, format=format)
    again = _split_groups(result, fine.format).components
    return result if all(again[name].equal(fine.components[name]) for name in merged) else None


def _common_format(pieces: Sequence[Piece]) -> Format:
    first = pieces[0].weight
    formats = {piece.weight.format for piece in pieces}
    sizes = [format.group_size for format in formats if format.group_size != "row"]
    common = replace(first.format, group_size=math.gcd(*sizes) or "row")
    kinds = {(replace(f, group_size=common.group_size), f.group_size == "row") for f in formats}
    if len(kinds) > 1:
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
        starts = dict.fromkeys(_PER_GROUP, column // format.group_width(stored_shape[-1]))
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
