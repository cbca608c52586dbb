"""The stored layout: the device-neutral tensors, or components, that make up a quantized weight."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tsquant.formats.bits import row_bytes
from tsquant.formats.format import Format
from tsquant.formats.scales import STORAGE_DTYPES

Components = dict[str, Tensor]
Item = TypeVar("Item")
# The float16 factors of nested scales, and of nested zero points.
SUPER_COMPONENTS = ("super_scale", "super_zero")


class ComponentSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The axis of the weight that each axis follows; None where one value serves the whole axis.
    axes: tuple[str | None, ...]


def component_specs(format: Format, shape: Sequence[int]) -> dict[str, ComponentSpec]:
    """Returns the shape and dtype of each component of a weight of shape `[experts,] out, in`."""
    *experts, rows, columns = shape
    groups = format.group_count(columns)
    scale_dtype = STORAGE_DTYPES[format.scale_type]

    def spec(height: int | None, width: int | None, dtype: torch.dtype) -> ComponentSpec:
        axes = (*["experts"] * len(experts), "out" if height else None, "in" if width else None)
        return ComponentSpec((*experts, height or 1, width or 1), dtype, axes)

    group_axis = None if format.group_size == "row" else groups
    specs = {
        "qdata": spec(rows, row_bytes(columns, format.bits), torch.uint8),
        "scale": spec(rows, group_axis, scale_dtype),
    }
    if format.zero_point and not format.shares_scale_byte:
        dtype = torch.uint8 if format.zero_point == "int" else scale_dtype
        specs["zero_point"] = spec(rows, group_axis, dtype)
    if format.outer_scale:
        height = rows if format.outer_scale == "row" else None
        dtype = torch.bfloat16 if format.has_paired_scales else torch.float32
        specs["outer_scale"] = spec(height, None, dtype)
    if format.super_group:
        for name in SUPER_COMPONENTS if format.zero_point else SUPER_COMPONENTS[:1]:
            specs[name] = spec(rows, math.ceil(columns / format.super_group), torch.float16)
    if format.column_scale:
        specs["column_scale"] = spec(None, columns, torch.float32)
    if format.permutation:
        specs["permutation"] = spec(None, columns, torch.int32)
    return specs


def stored_nbytes(format: Format, shape: Sequence[int]) -> int:
    specs = component_specs(format, shape).values()
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def take_rows(components: Components, format: Format, rows: slice | Tensor) -> Components:
    """Returns the components of some rows of a matrix."""
    specs = component_specs(format, (1, 1))
    return {
        name: tensor[rows] if specs[name].axes[0] == "out" else tensor
        for name, tensor in components.items()
    }


def filters_as_rows(filters: Tensor) -> Tensor:
    """Turns a convolution's `[out, in, *window]` into a matrix, with the channels of each tap."""
    return filters.movedim(1, -1).flatten(1)


def rows_as_filters(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `filters_as_rows`, for a convolution's weight of the given shape."""
    return matrix.unflatten(1, (*shape[2:], shape[1])).movedim(-1, 1)


class StoredWeight(NamedTuple):
    """A quantized weight in the stored layout. Importers, exporters and algorithms use it.

    `shape` is the shape that the model sees. The components always run over `[experts,] out, in`,
    so `transposed` says whether the model has the last two axes the other way round. The
    components of a convolution are those of the matrix that `filters_as_rows` gives.
    """

    components: Components
    format: Format
    shape: tuple[int, ...]
    transposed: bool = False
    is_convolution: bool = False

    @classmethod
    def zeros(
        cls,
        format: Format,
        shape: Sequence[int],
        device: torch.device,
        transposed: bool = False,
        is_convolution: bool = False,
    ) -> "StoredWeight":
        weight = cls({}, format, tuple(shape), transposed, is_convolution)
        for name, spec in component_specs(format, weight.matrix_shape).items():
            weight.components[name] = torch.zeros(spec.shape, dtype=spec.dtype, device=device)
        return weight

    def oriented(self, values: Sequence[Item]) -> tuple[Item, ...]:
        """Reorders one value for each axis from the model's order to `[experts,] out, in`."""
        return (*values[:-2], values[-1], values[-2]) if self.transposed else tuple(values)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        if self.is_convolution:
            return self.shape[0], math.prod(self.shape[1:])
        return self.oriented(self.shape)

    def to_matrices(self, values: Tensor) -> Tensor:
        """Rearranges values of the model's shape to `[experts,] out, in`."""
        if self.is_convolution:
            return filters_as_rows(values)
        return values.mT if self.transposed else values

    def from_matrices(self, matrices: Tensor) -> Tensor:
        """Undoes `to_matrices`."""
        if self.is_convolution:
            return rows_as_filters(matrices, self.shape)
        return matrices.mT if self.transposed else matrices

    @property
    def input_axis(self) -> int:
        return len(self.shape) - (2 if self.transposed else 1)

    @property
    def device(self) -> torch.device:
        return self.components["qdata"].device

    def with_transposed(self, transposed: bool) -> "StoredWeight":
        """Returns the same components with `transposed` set, and the shape changed to match."""
        if transposed == self.transposed:
            return self
        result = self._replace(transposed=transposed)
        return result._replace(shape=result.oriented(self.matrix_shape))

    def to(self, device: torch.device | str) -> "StoredWeight":
        return self._replace(components={n: c.to(device) for n, c in self.components.items()})
