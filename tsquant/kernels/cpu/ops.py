"""Declares the torch ops that native/*_ops.cpp implement.

The function bodies here are only the fake implementations, which give tracers the output shapes.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.kernels.cpu.descriptor import group_count, packed_shape, padded_columns, stored_widths

# Ops name a dtype by its position here.
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
SCHEMAS: list[str] = []

_library = torch.library.Library("tsquant", "FRAGMENT")
_LAYOUT = "Tensor? levels, int descriptor, int rows, int columns"
_WEIGHT = f"Tensor? column_scale, Tensor? permutation, {_LAYOUT}, Tensor? energies=None"


def _op(schema: str, *tags: torch.Tag) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that defines an op, with the function as its fake implementation."""

    def define(fake: Callable[..., Any]) -> Any:
        SCHEMAS.append(schema)
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        torch.library.register_fake(f"tsquant::{name}", fake, lib=_library)
        return getattr(torch.ops.tsquant, name).default

    return define


@_op(
    "cpu_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, "
    "bool is_causal, int backend, Tensor? sinks=None, float softcap=0., int key_bits=0, "
    "int value_bits=0, int value_width=0) -> Tensor",
    torch.Tag.flexible_layout,  # Stops Inductor from copying the KV cache to its traced strides.
)
def attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    batch, heads, tokens, _ = query.shape
    width = attention_options(arguments[4:])[-1] or value.shape[-1]
    return query.new_empty(batch, tokens, heads, width)


def attention_options(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments from `sinks` on. The dispatcher drops defaults from their end."""
    return *given, *(None, 0.0, 0, 0, 0)[len(given) :]


@_op("cpu_quantize_heads(Tensor heads, int bits, int backend) -> Tensor")
def quantize_heads(heads: Tensor, bits: int, backend: int) -> Tensor:
    words = -(-int(heads.shape[-1]) // 32) * bits + 1
    return heads.new_empty((*heads.shape[:-1], words), dtype=torch.int32)


@_op(f"cpu_pack(Tensor codes, Tensor scales, Tensor zeros, Tensor outer, {_LAYOUT}) -> Tensor")
def pack(codes: Tensor, *arguments: Any) -> Tensor:
    return codes.new_empty(packed_shape(*arguments[-3:]))


@_op(f"cpu_unpack(Tensor packed, {_LAYOUT}) -> (Tensor, Tensor, Tensor, Tensor)")
def unpack(packed: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, descriptor, rows, columns = arguments
    return tuple(packed.new_empty(rows, width) for width in stored_widths(descriptor, columns))


@_op(f"cpu_energies(Tensor packed, {_LAYOUT}) -> Tensor")
def energies(packed: Tensor, *arguments: Any) -> Tensor:
    return packed.new_empty(1, padded_columns(arguments[-1]))


def _linear_fake(input: Tensor, *arguments: Any) -> Tensor:
    rows = arguments[6]
    return input.new_empty(*input.shape[:-1], rows)


_LINEAR = f"cpu_linear(Tensor input, Tensor packed, Tensor? bias, {_WEIGHT}) -> Tensor"
_GROUPED = f"cpu_grouped_linear(Tensor input, Tensor packed, Tensor ends, {_WEIGHT}) -> Tensor"
linear = _op(_LINEAR)(_linear_fake)
grouped_linear = _op(_GROUPED)(_linear_fake)


# native/backend.h lists these in the same order.
Activation = IntEnum("Activation", "NONE CLAMP LEAKY_RELU HARDSWISH SILU GELU GELU_TANH", start=0)


class Epilogue(NamedTuple):
    """The last arguments of `convolution`: a batch normalization, a sum and an activation."""

    mean: Any = None
    variance: Any = None
    gain: Any = None
    shift: Any = None
    epsilon: float = 0.0
    addend: Any = None
    activation: int = Activation.NONE.value
    low: float = 0.0  # These are the bounds of a clamp. A leaky ReLU has its slope in `low`.
    high: float = 0.0


_AXES = ", ".join(
    f"int {setting}_{axis}"
    for axis in ("d", "h", "w")
    for setting in ("taps", "stride", "padding", "dilation")
)
# The position among the arguments of `convolution`. Those of an `Epilogue` follow it.
CHANNELS_LAST_ARGUMENT = 23


@_op(
    f"cpu_convolution(Tensor input, Tensor packed, Tensor? bias, {_WEIGHT.removesuffix('=None')}, "
    f"{_AXES}, int groups, bool is_channels_last, Tensor? mean, Tensor? variance, Tensor? gain, "
    "Tensor? shift, float epsilon, Tensor? addend, int activation, float low, float high) -> Tensor"
)
def convolution(*arguments: Any) -> Tensor:
    input, rows, pixels = arguments[0], arguments[7], []
    for size, first in zip(input.shape[2:], (10, 14, 18)[2 - input.ndim :], strict=True):
        taps, stride, padding, dilation = arguments[first : first + 4]
        pixels.append((size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1)
    if arguments[CHANNELS_LAST_ARGUMENT]:
        return input.new_empty(input.shape[0], *pixels, rows).movedim(-1, 1)
    return input.new_empty(input.shape[0], rows, *pixels)


@_op(f"cpu_dequantize(Tensor packed, int float_type, {_LAYOUT}) -> Tensor")
def dequantize(packed: Tensor, float_type: int, *arguments: Any) -> Tensor:
    return packed.new_empty(arguments[-2:], dtype=FLOAT_TYPES[float_type])


@_op(f"cpu_lookup(Tensor indices, Tensor packed, int float_type, {_LAYOUT}) -> Tensor")
def lookup(indices: Tensor, packed: Tensor, float_type: int, *arguments: Any) -> Tensor:
    return packed.new_empty((*indices.shape, arguments[-1]), dtype=FLOAT_TYPES[float_type])


@_op(f"cpu_measure(Tensor weight, {_LAYOUT}) -> (Tensor, Tensor)")
def measure(weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    panels, _ = packed_shape(*arguments[-3:])
    widths = 2, 2 * arguments[-1]
    return tuple(weight.new_empty(panels, width, dtype=torch.float32) for width in widths)


@_op(f"cpu_search(Tensor weight, Tensor importance, Tensor targets, {_LAYOUT}) -> Tensor")
def search(weight: Tensor, importance: Tensor, *arguments: Any) -> Tensor:
    *_, descriptor, rows, columns = arguments
    return importance.new_empty(rows, group_count(descriptor, columns))


@_op(f"cpu_encode(Tensor weight, Tensor scales, Tensor? labels, {_LAYOUT}) -> Tensor")
def encode(weight: Tensor, *arguments: Any) -> Tensor:
    *_, descriptor, rows, columns = arguments
    return weight.new_empty(rows, stored_widths(descriptor, columns)[0], dtype=torch.uint8)


@_op(
    "cpu_round(Tensor targets, Tensor feedback, Tensor costs, Tensor scales, Tensor zeros, "
    f"{_LAYOUT}) -> (Tensor, Tensor)"
)
def round_with_feedback(targets: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, descriptor, rows, columns = arguments
    choices = targets.new_empty(group_count(descriptor, columns), rows, dtype=torch.int64)
    return torch.empty_like(targets), choices
