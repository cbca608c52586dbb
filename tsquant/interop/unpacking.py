"""Converts other libraries' packed words, groups and zero points to the stored layout, exactly."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tsquant.formats import Components, Format, GroupSize, StoredWeight
from tsquant.formats.bits import pack_bits, row_bytes, unpack_bits
from tsquant.formats.format import ScaleType

WORD_BITS = 32
SCALE_TYPES: dict[torch.dtype, ScaleType] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
}
SCALE_DTYPES = tuple(SCALE_TYPES)
INDEX_DTYPES = (torch.int32, torch.int64)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def word_count(codes: int, bits: int, word_bits: int = WORD_BITS) -> int:
    return ceil_div(codes * bits, word_bits)


def as_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """Views rows of words, filled from the low bits up, as `count` codes in the stored layout."""
    octets = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    stream = octets[..., : row_bytes(count, bits)]
    if spare := -count * bits % 8:
        stream = stream.clone()
        stream[..., -1] &= 0xFF >> spare  # Clears the bits after the last code.
    return stream


def unpack_words(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """Returns the first `count` codes of each row of words, or all of them."""
    if count is None:
        count = words.shape[-1] * words.itemsize * 8 // bits
    return unpack_bits(as_stream(words, bits, count), bits, count)


def even_groups(columns: int, group_size: int) -> Tensor:
    """Returns the group index of each column, for consecutive groups of one size."""
    return torch.arange(columns, device="cpu") // min(group_size, columns)


def dividing_size(step: int) -> int:
    """Returns the largest valid group size that divides `step`."""
    for size in range(256, 0, -16):
        if step % size == 0:
            return size
    raise ValueError(f"its scale changes every {step} inputs, which must be a multiple of 16")


def _group_size(sorted_groups: Tensor) -> GroupSize:
    edges = sorted_groups.diff().nonzero().flatten() + 1
    if not len(edges):
        return "row"
    step = edges[0]  # The loop reduces this to the greatest common divisor of all edges.
    while (rest := edges % step).any():
        step = step.gcd(rest.amax())
    return dividing_size(int(step))


def grouped_weight(format: Format, components: Components, groups: Tensor) -> StoredWeight:
    """Builds a weight from per-group `components` and the group index of each column.

    Columns are sorted if their groups are scattered, as act-order leaves them. A group that is too
    wide for the stored layout becomes several with the same scale.
    """
    (*rows, count), columns = components["scale"].shape, len(groups)
    if groups.amin() < 0 or groups.amax() >= count:
        raise ValueError(f"its inputs name groups outside the {count} that have a scale")
    if (groups.diff() < 0).any():
        groups, order = groups.sort(stable=True)
        codes = unpack_bits(components["qdata"], format.bits, columns)[:, order]
        components["qdata"] = pack_bits(codes, format.bits)
        components["permutation"] = order[None].int()
    size = _group_size(groups)
    format = replace(format, group_size=size, permutation="permutation" in components)
    firsts = groups[:: format.group_width(columns)].long()  # The old index of each new group.
    for name in components.keys() & {"scale", "zero_point"}:
        components[name] = components[name][..., firsts]
    return StoredWeight(components, format, (*rows, columns))


def blockwise_weight(
    format: Format, stream: Tensor, columns: int, block: Sequence[int], **components: Tensor
) -> StoredWeight:
    """Builds a weight from `components` with one value for each `block`, which may span rows."""
    shape = (*stream.shape[:-1], columns)
    counts = [ceil_div(side, size) for side, size in zip(shape, block, strict=True)]
    for name, values in components.items():
        values = values.reshape(counts)
        for axis, size in enumerate(block[:-1]):
            values = values.index_select(axis, even_groups(shape[axis], size).to(values.device))
        components[name] = values
    return grouped_weight(format, components | {"qdata": stream}, even_groups(columns, block[-1]))


def integer_weight(
    stream: Tensor, bits: int, scale: Tensor, zero: Tensor | None, groups: Tensor
) -> StoredWeight:
    """Builds the weight `(code - zero) * scale`, without zero points if all are the midpoint."""
    format = Format(f"int{bits}", "int", bits, scale_type=SCALE_TYPES[scale.dtype])
    components = {"qdata": stream, "scale": scale}
    if zero is not None and (zero != format.midpoint).any():
        format, components["zero_point"] = replace(format, zero_point="int"), zero
    return grouped_weight(format, components, groups)
