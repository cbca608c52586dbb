"""The pure-torch kernel: the oracle for all others, and the fallback on any device."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Activations, Components, Format, decode
from tsquant.formats.codec import map_columns
from tsquant.formats.format import E4M3_MAX
from tsquant.formats.scales import from_e4m3, to_e4m3
from tsquant.formats.stored import take_rows
from tsquant.kernels.base import Kernel, Linear, Packed, describe_weight, described_weight

# Bounds the float temporaries, which would otherwise be several times the size of a large layer.
_BLOCK_ELEMENTS = 1 << 22


def round_activations(input: Tensor, mode: Activations) -> Tensor:
    """Per-token dynamic quantization, scaled back to float32. Other modes change nothing."""
    if mode not in ("int8", "fp8"):
        return input
    values = input.float()
    # A tensor, because a GPU would multiply by the reciprocal of a number, and so round otherwise.
    limit = values.new_full((), 127 if mode == "int8" else E4M3_MAX)
    step = values.abs().amax(-1, keepdim=True) / limit
    scaled = values / torch.where(step == 0, 1, step)
    return step * (
        scaled.round().clamp(-127, 127) if mode == "int8" else from_e4m3(to_e4m3(scaled))
    )


def _decode_rows(weight: Packed, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    components = take_rows(weight.parts, weight.format, rows)
    return decode(components, weight.format, weight.columns).to(dtype).contiguous()


def _row_blocks(weight: Packed) -> Iterator[slice]:
    height = max(1, _BLOCK_ELEMENTS // weight.columns)
    return (slice(first, first + height) for first in range(0, weight.rows, height))


def effective_input(weight: Packed, input: Tensor) -> Tensor:
    """A token is rounded after the column scales have evened it out."""
    mode = weight.format.activations
    if mode not in ("int8", "fp8") or not weight.format.column_scale:
        return round_activations(input, mode)
    scales = map_columns(torch.ones_like(weight.parts["column_scale"]), weight.parts)[0]
    return round_activations(input * scales, mode) / torch.where(scales == 0, 1, scales)


def _linear(weight: Packed, input: Tensor, bias: Tensor | None) -> Tensor:
    rounded = effective_input(weight, input).to(input.dtype)
    outputs = [
        F.linear(
            rounded,
            _decode_rows(weight, rows, input.dtype),
            None if bias is None else bias[rows],
        )
        for rows in _row_blocks(weight)
    ]
    return torch.cat(outputs, -1)


# An op of its own, because a compiler cannot trace a loop that the values of `ends` steer.
_library = torch.library.Library("tsquant", "FRAGMENT")
_library.define(
    "reference_grouped_linear(Tensor input, Tensor[] parts, Tensor ends, str layout, int rows, "
    "int columns) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _grouped_linear(
    input: Tensor, parts: list[Tensor], ends: Tensor, layout: str, rows: int, columns: int
) -> Tensor:
    experts = described_weight(parts, layout, rows, columns)
    output = input.new_zeros(input.shape[0], rows)
    for index, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            output[start:end] = _linear(experts.expert(index), input[start:end], None)
    return output


_library.impl("reference_grouped_linear", _grouped_linear, "CompositeExplicitAutograd")


@torch.library.register_fake("tsquant::reference_grouped_linear", lib=_library)
def _grouped_linear_shape(
    input: Tensor, parts: list[Tensor], ends: Tensor, layout: str, rows: int, columns: int
) -> Tensor:
    return input.new_empty(input.shape[0], rows)


class ReferenceKernel(Kernel):
    """Its layout is the stored one."""

    name = "reference"

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        # A copy, because components may be views of a file or of another weight.
        parts = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in components.items()
        }
        return Packed(parts, format, rows, columns)

    def unpack(self, weight: Packed) -> Components:
        return dict(weight.parts)

    def linear(self, weight: Packed) -> Linear:
        return partial(_linear, weight)

    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        parts, *layout = describe_weight(experts)
        return torch.ops.tsquant.reference_grouped_linear(input, parts, ends, *layout)

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        # Plain indexing would let a negative index wrap around, where F.embedding raises.
        checked = torch.arange(weight.rows, device=indices.device).index_select(
            0, indices.flatten()
        )
        return _decode_rows(weight, checked, dtype).view(*indices.shape, weight.columns)

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return torch.cat([_decode_rows(weight, rows, dtype) for rows in _row_blocks(weight)])


REFERENCE = ReferenceKernel()
