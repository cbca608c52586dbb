"""The Triton kernel and its ops. An op picks its path inside, so a compiler sees no branches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.kernels.base import Kernel, Linear, Packed, define_op, describe_weight
from tsquant.kernels.reference import fake_linear
from tsquant.kernels.triton import layout
from tsquant.kernels.triton.layout import VERSION
from tsquant.kernels.triton.shortcut import with_shortcut
from tsquant.kernels.triton.support import why_unsupported

# The arguments of each op, after those that describe the weight.
_ARGUMENTS = {
    "linear": "Tensor input, Tensor? bias, Tensor? ends",
    "input_gradient": "Tensor gradient",
    "decode": "Tensor? indices, ScalarType dtype",
}


def _define(name: str, fake: Callable[..., Tensor]) -> Any:
    count = _ARGUMENTS[name].count(",") + 1

    def compute(weight: Packed, *arguments: Any) -> Tensor:
        if arguments[count:] != (VERSION,):
            raise RuntimeError(
                "this program has weights in the GPU layout of another tsquant; export it again"
            )
        import tsquant.kernels.triton.dispatch as dispatch  # This imports Triton, which is slow.

        # Triton launches on the current device, in its current stream.
        with torch.cuda.device_of(weight.parts["codes"]):
            return getattr(dispatch, name)(weight, *arguments[:count])

    return define_op(f"triton_{name}", f"{_ARGUMENTS[name]}, int version=1", compute, fake)


def _fake_input_gradient(weight: Packed, gradient: Tensor, *_: int) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], weight.columns)


def _fake_decode(weight: Packed, indices: Tensor | None, dtype: torch.dtype, *_: int) -> Tensor:
    rows = weight.rows if indices is None else indices.shape[0]
    return weight.parts["codes"].new_empty((rows, weight.columns), dtype=dtype)


linear_op = _define("linear", fake_linear)
input_gradient_op = _define("input_gradient", _fake_input_gradient)
decode_op = _define("decode", _fake_decode)


class TritonKernel(Kernel):
    name = "triton"
    derived_parts = ("levels",)
    revision = repr((_ARGUMENTS, VERSION))

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        return why_unsupported(device, dtype) is None

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        return Packed(layout.pack(components, format, columns), format, rows, columns)

    def unpack(self, weight: Packed) -> Components:
        return layout.unpack(weight)

    def linear(self, weight: Packed) -> Linear:
        described = describe_weight(weight)
        return lambda input, bias: linear_op(*described, input, bias, None, VERSION)

    def eager_linear(self, weight: Packed) -> Linear:
        return with_shortcut(weight, self.linear(weight))

    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        return linear_op(*describe_weight(experts), input, None, ends, VERSION)

    def input_gradient(self, gradient: Tensor, weight: Packed) -> Tensor:
        return input_gradient_op(*describe_weight(weight), gradient, VERSION)

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        rows = decode_op(*describe_weight(weight), indices.flatten(), dtype, VERSION)
        return rows.view(*indices.shape, weight.columns)

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return decode_op(*describe_weight(weight), None, dtype, VERSION)
