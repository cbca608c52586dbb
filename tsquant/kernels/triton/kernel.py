"""The Triton ops behind the `Kernel` interface."""

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.kernels.base import Kernel, Linear, Packed, describe_weight
from tsquant.kernels.triton import layout, ops
from tsquant.kernels.triton.support import why_unsupported


class TritonKernel(Kernel):
    name = "triton"
    revision = "\n".join(ops.SCHEMAS)

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        return why_unsupported(device, dtype) is None

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        return Packed(layout.pack(components, format, columns), format, rows, columns)

    def unpack(self, weight: Packed) -> Components:
        return layout.unpack(weight)

    def linear(self, weight: Packed) -> Linear:
        op, described = ops.linear, describe_weight(weight)
        return lambda input, bias: op(*described, input, bias, None)

    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        return ops.linear(*describe_weight(experts), input, None, ends)

    def input_gradient(self, gradient: Tensor, weight: Packed) -> Tensor:
        return ops.input_gradient(*describe_weight(weight), gradient)

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        rows = ops.decode(*describe_weight(weight), indices.flatten(), dtype)
        return rows.view(*indices.shape, weight.columns)

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return ops.decode(*describe_weight(weight), None, dtype)
