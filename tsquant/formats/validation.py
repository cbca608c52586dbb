"""Validates weights that come from files or other libraries, before any kernel reads them."""

import math
from collections.abc import Mapping, Sequence

import torch

from tsquant.formats.codec import nested_integers
from tsquant.formats.format import Format
from tsquant.formats.scales import decode_scales
from tsquant.formats.stored import StoredWeight, component_specs

# A tensor's shape and dtype, which a file's header gives without reading it.
Signature = tuple[tuple[int, ...], torch.dtype | None]


def check_shape(shape: object) -> tuple[int, ...]:
    if not (
        isinstance(shape, Sequence)
        and len(shape) in (2, 3)
        and all(type(side) is int and 0 < side <= 2**28 for side in shape)
        and math.prod(shape) <= 2**40
    ):
        raise ValueError(
            "a quantized weight has 2 or 3 axes of 1 to 2^28 entries each, and at most 2^40 in "
            f"all, but its shape is {repr(shape)[:80]}"
        )
    return tuple(shape)


def check_window(window: object, shape: Sequence[int]) -> tuple[int, ...]:
    """Checks the window of a convolution that is stored as a matrix of this shape."""
    if not (
        isinstance(window, Sequence)
        and 1 <= len(window) <= 3
        and all(type(taps) is int and taps > 0 for taps in window)
        and len(shape) == 2
        and shape[1] % math.prod(window) == 0
    ):
        raise ValueError(f"its window, {repr(window)[:80]}, does not fit a matrix of shape {shape}")
    return tuple(window)


def filter_shape(shape: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape that the model sees of a convolution that is stored as a matrix."""
    return shape[0], shape[1] // math.prod(window), *window


def check_signatures(found: Mapping[str, Signature], format: Format, shape: Sequence[int]) -> None:
    specs = component_specs(format, shape)
    if unexpected := sorted(found.keys() - specs.keys()):
        raise ValueError(f"it has a component {unexpected[0]!r} that {format} does not use")
    for name, spec in specs.items():
        if name not in found:
            raise ValueError(f"its component {name!r} is missing")
        if found[name] != (spec.shape, spec.dtype):
            raise ValueError(
                f"its component {name!r} has shape {found[name][0]} and dtype {found[name][1]}, "
                f"but {format} of shape {tuple(shape)} needs {spec.shape} and {spec.dtype}"
            )


def check_weight(weight: StoredWeight) -> None:
    """Raises a ValueError unless the components have the right shapes and valid values."""
    components, format, shape = weight.components, weight.format, check_shape(weight.matrix_shape)
    check_signatures({n: (tuple(c.shape), c.dtype) for n, c in components.items()}, format, shape)
    if components["qdata"].is_meta:
        return
    for name, tensor in components.items():
        is_scale = name == "scale" or (name == "zero_point" and format.zero_point == "float")
        if is_scale and not tensor.is_floating_point():
            tensor = decode_scales(tensor, format.scale_type)
        if tensor.is_floating_point() and not (tensor.amin().isfinite() & tensor.amax().isfinite()):
            raise ValueError(f"its component {name!r} holds NaN or infinite values")
    if format.super_group:
        least, greatest = format.scale_range
        for integers in nested_integers(components, format):
            if integers is not None and (integers.amin() < least or integers.amax() > greatest):
                raise ValueError(f"its nested scales do not fit in {format.scale_bits} bits")
    if format.element == "e4m3" and (components["qdata"] | 0x80).amax() == 0xFF:
        raise ValueError("its component 'qdata' holds the NaN code of e4m3")
    if format.permutation:
        ordered = components["permutation"].sort().values
        if (ordered != torch.arange(shape[-1], device=ordered.device)).any():
            raise ValueError("its component 'permutation' does not name each column once")
