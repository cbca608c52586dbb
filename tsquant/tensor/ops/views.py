"""Ops that rearrange a weight and keep it quantized."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from tsquant.formats import StoredWeight, component_specs
from tsquant.formats.slicing import cut, format_for_cuts
from tsquant.tensor.dispatch import implements
from tsquant.tensor.ops.fallback import ReadOnlyCopy
from tsquant.tensor.quantized import QuantizedTensor

implements("aten::detach", "aten::alias")(QuantizedTensor._alias)


def swap_last_axes(weight: QuantizedTensor) -> QuantizedTensor:
    def swapped(values: Sequence[int]) -> tuple[int, ...]:
        return (*values[:-2], values[-1], values[-2])

    spec = weight._spec._replace(transposed=not weight._spec.transposed)
    return weight._wrap(weight._parts, spec, swapped(weight.shape), swapped(weight.stride()))


@implements("aten::permute")
def _permute(weight: QuantizedTensor, dims: Sequence[int]) -> Any:
    order, axes = [dim % weight.ndim for dim in dims], list(range(weight.ndim))
    if order == axes:
        return weight._alias()
    if weight._spec.is_convolution or order != [*axes[:-2], axes[-1], axes[-2]]:
        return NotImplemented
    return swap_last_axes(weight)


@implements("aten::transpose.int")
def _transpose(weight: QuantizedTensor, first: int, second: int) -> Any:
    order = list(range(weight.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(weight, order)


@implements("aten::t")
def _t(weight: QuantizedTensor) -> Any:
    return swap_last_axes(weight) if weight.ndim == 2 else NotImplemented


def _with_leading_axes(weight: QuantizedTensor, shape: Sequence[int]) -> Any:
    """Repeats a matrix over batch axes without a copy, as torch.matmul does before `bmm`."""
    if tuple(shape) == weight.shape:
        return weight._alias()
    spec = weight._spec
    if spec.stacked or spec.is_convolution or tuple(shape[-2:]) != weight.shape[-2:]:
        return NotImplemented
    strides = (*[0] * (len(shape) - 2), *weight.stride()[-2:])
    return weight._wrap(weight._parts, spec, shape, strides)


@implements("aten::expand")
def _expand(weight: QuantizedTensor, size: Sequence[int], *, implicit: bool = False) -> Any:
    outline = torch.empty(weight.shape, device="meta").expand(*size)
    return _with_leading_axes(weight, outline.shape)


@implements("aten::view", "aten::_unsafe_view", "aten::_reshape_alias")
def _view(weight: QuantizedTensor, size: Sequence[int], strides: Any = None) -> Any:
    outline = torch.empty(weight.shape, device="meta").view(*size)
    return _with_leading_axes(weight, outline.shape)


@implements("aten::as_strided")
def _as_strided(
    weight: QuantizedTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Any:
    is_same = (tuple(size), tuple(stride)) == (weight.shape, weight.stride()) and not offset
    return weight._alias() if is_same else NotImplemented


@implements("aten::unsqueeze")
def _unsqueeze(weight: QuantizedTensor, dim: int) -> Any:
    return _with_leading_axes(weight, torch.empty(weight.shape, device="meta").unsqueeze(dim).shape)


def _is_row_axis(weight: QuantizedTensor, dim: int) -> bool:
    return weight.ndim == 2 and dim % 2 == weight._spec.transposed


@implements("aten::select.int")
def _select(weight: QuantizedTensor, dim: int, index: int) -> Any:
    if not -weight.shape[dim] <= index < weight.shape[dim]:
        raise IndexError(f"index {index} is out of range for an axis of size {weight.shape[dim]}")
    if _is_row_axis(weight, dim):
        row = torch.full((), index % weight.shape[dim], device=weight.device)
        return ReadOnlyCopy.of(weight._kernel.lookup(row, weight._packed, weight.dtype))
    if not weight._spec.stacked or dim % 3 != 0:
        return NotImplemented
    spec = weight._spec._replace(stacked=False)
    parts = weight._packed.expert(index).parts
    return weight._wrap(parts, spec, weight.shape[1:], weight.stride()[1:])


@implements("aten::unbind.int")
def _unbind(weight: QuantizedTensor, dim: int = 0) -> Any:
    if not weight._spec.stacked or dim % 3 != 0:
        return NotImplemented
    return [_select(weight, 0, index) for index in range(weight.shape[0])]


def _repacked_slice(weight: QuantizedTensor, dim: int, kept: range) -> Any:
    """Slices the input axis, or either axis of every expert, by unpacking and packing again."""
    spec = weight._spec
    is_input_axis = dim == weight.ndim - 1 - spec.transposed
    if weight.ndim != 2 + spec.stacked or (is_input_axis and spec.format.permutation):
        return NotImplemented
    region = [kept if axis == dim else range(size) for axis, size in enumerate(weight.shape)]
    try:
        format = format_for_cuts(spec.format, [kept.start] if is_input_axis else [])
        piece = weight._pack_like(cut(weight._stored(), region, format))
    except ValueError:
        return NotImplemented
    spec = piece._spec._replace(read_only=True)
    return weight._wrap(piece._parts, spec, piece.shape, weight.stride())


@implements("aten::slice.Tensor")
def _slice(
    weight: QuantizedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    kept = range(weight.shape[dim])[start:end:step]
    if len(kept) == weight.shape[dim]:
        return weight._alias()
    if step != 1 or not kept:
        return NotImplemented
    shape = list(weight.shape)
    shape[dim] = len(kept)
    if weight._spec.stacked and dim % 3 == 0:
        parts = {name: part[kept.start : kept.stop] for name, part in weight._packed.parts.items()}
        return weight._wrap(parts, weight._spec, shape, weight.stride())
    if not _is_row_axis(weight, dim):
        return _repacked_slice(weight, dim % weight.ndim, kept)
    rows = weight._kernel.slice_rows(weight._packed, kept.start, kept.stop)
    spec = weight._spec._replace(rows=rows.rows, read_only=True)
    return weight._wrap(rows.parts, spec, shape, weight.stride())


@implements("aten::split_with_sizes")
def _split_with_sizes(weight: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != weight.shape[dim]:
        return NotImplemented
    bounds = pairwise(accumulate(sizes, initial=0))
    pieces = [_slice(weight, dim, start, end) for start, end in bounds]
    return NotImplemented if any(piece is NotImplemented for piece in pieces) else pieces


@implements("aten::split.Tensor")
def _split(weight: QuantizedTensor, size: int, dim: int = 0) -> Any:
    total = weight.shape[dim]
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return _split_with_sizes(weight, sizes, dim)


@implements("aten::cat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """Concatenates weights of one format along their output axis, without rounding."""

    def kind(weight: Any) -> object:
        if not isinstance(weight, QuantizedTensor) or not _is_row_axis(weight, dim):
            return None
        return weight.format, weight.dtype, weight.device, weight._spec.columns

    first = tensors[0]
    if kind(first) is None or any(kind(weight) != kind(first) for weight in tensors):
        return NotImplemented
    format, spec = first.format, first._spec
    pieces = [weight._components() for weight in tensors]
    if format.outer_scale == "tensor":
        # Keep each weight's second-level scale (`outer_scale`) by storing it per row.
        format = replace(format, outer_scale="row")
        for piece in pieces:
            piece["outer_scale"] = piece["outer_scale"].expand(piece["qdata"].shape[0], 1)
    shape = (sum(weight._spec.rows for weight in tensors), spec.columns)
    joined = {}
    for name, component in component_specs(format, shape).items():
        if component.axes[0] == "out":
            joined[name] = torch.cat([piece[name] for piece in pieces])
        elif all(piece[name].equal(pieces[0][name]) for piece in pieces):
            joined[name] = pieces[0][name]
        else:
            return NotImplemented
    return first._pack_like(StoredWeight(joined, format, shape).with_transposed(spec.transposed))
