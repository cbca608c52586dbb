"""Declares the ops. A compiler sees only their shapes, so it never branches on the batch size."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tsquant.kernels.base import described_weight

_WEIGHT = "Tensor[] parts, str layout, int rows, int columns"
SCHEMAS = (
    f"triton_linear({_WEIGHT}, Tensor input, Tensor? bias, Tensor? ends) -> Tensor",
    f"triton_input_gradient({_WEIGHT}, Tensor gradient) -> Tensor",
    f"triton_decode({_WEIGHT}, Tensor? indices, ScalarType dtype) -> Tensor",
)
_library = torch.library.Library("tsquant", "FRAGMENT")


@cache
def _implementation(name: str) -> Callable[..., Tensor]:
    return getattr(import_module("tsquant.kernels.triton.dispatch"), name.removeprefix("triton_"))


def _run(
    name: str, parts: list[Tensor], layout: str, rows: int, columns: int, *rest: Any
) -> Tensor:
    # Triton launches on the current device, in its current stream.
    with torch.cuda.device_of(parts[0]):
        return _implementation(name)(described_weight(parts, layout, rows, columns), *rest)


def _define(schema: str, shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, partial(_run, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tsquant::{name}", shape, lib=_library)
    return getattr(torch.ops.tsquant, name).default


def _linear_shape(parts: Any, layout: str, rows: int, _: int, input: Tensor, *rest: Any) -> Tensor:
    return input.new_empty(*input.shape[:-1], rows)


def _gradient_shape(parts: Any, layout: str, rows: int, columns: int, gradient: Tensor) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], columns)


def _decoded_shape(
    parts: Any, layout: str, rows: int, columns: int, indices: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return parts[0].new_empty((rows if indices is None else indices.shape[0], columns), dtype=dtype)


linear = _define(SCHEMAS[0], _linear_shape)
input_gradient = _define(SCHEMAS[1], _gradient_shape)
decode = _define(SCHEMAS[2], _decoded_shape)
