"""The pure-torch kernel: the oracle for all others, and the fallback on any device."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Activations, Components, Format, decode
from tsquant.formats.codec import map_columns, rotate
from tsquant.formats.format import E4M3_MAX
from tsquant.formats.scales import from_e4m3, to_e4m3
from tsquant.formats.stored import take_rows
from tsquant.kernels.base import Kernel, Linear, Packed, define_op, describe_weight

# Bounds the float temporaries, which would otherwise be several times the size of a large layer.
_BLOCK_ELEMENTS = 1 << 22


def round_activations(input: Tensor, mode: Activations) -> Tensor:
    """Fake-quantizes each token to float32 if `mode` is "int8" or "fp8", with a dynamic scale."""
    if mode not in ("int8", "fp8"):
        return input
    values = input.float()
    # Divide by a tensor: for a Python number a GPU uses the reciprocal, which rounds differently.
    limit = values.new_full((), 127 if mode == "int8" else E4M3_MAX)
    step = values.abs().amax(-1, keepdim=True) / limit
    scaled = values / torch.where(step == 0, 1, step)
    if mode == "int8":
        return step * scaled.round().clamp(-127, 127)
    return step * from_e4m3(to_e4m3(scaled))


def _decode_rows(weight: Packed, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    components = take_rows(weight.parts, weight.format, rows)
    return decode(components, weight.format, weight.columns).to(dtype).contiguous()


def _row_blocks(weight: Packed) -> Iterator[slice]:
    height = max(1, _BLOCK_ELEMENTS // weight.columns)
    return (slice(first, first + height) for first in range(0, weight.rows, height))


def _effective_input(weight: Packed, input: Tensor) -> Tensor:
    """Returns the input as the product sees it: rounded after its column scales and rotation."""
    format, mode = weight.format, weight.format.activations
    if mode not in ("int8", "fp8"):
        return input
    scales = map_columns(input.new_ones(1, weight.columns, dtype=torch.float32), weight.parts)[0]
    turn = rotate if format.rotation else Tensor.float
    return turn(round_activations(turn(input * scales), mode)) / torch.where(scales == 0, 1, scales)


def _linear(weight: Packed, input: Tensor, bias: Tensor | None) -> Tensor:
    rounded = _effective_input(weight, input).to(input.dtype)
    outputs = []
    for rows in _row_blocks(weight):
        block = _decode_rows(weight, rows, input.dtype)
        outputs.append(F.linear(rounded, block, None if bias is None else bias[rows]))
    return torch.cat(outputs, -1)


def _grouped_linear(experts: Packed, input: Tensor, ends: Tensor) -> Tensor:
    output = input.new_zeros(input.shape[0], experts.rows)
    for index, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            output[start:end] = _linear(experts.expert(index), input[start:end], None)
    return output


def fake_linear(weight: Packed, input: Tensor, *_: Tensor | None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.rows)


# This is an op because a compiler cannot trace a loop that depends on the values of `ends`.
_grouped_linear_op = define_op(
    "reference_grouped_linear", "Tensor input, Tensor ends", _grouped_linear, fake_linear
)


class ReferenceKernel(Kernel):
    """Keeps weights in the stored layout, and dequantizes blocks of rows for each call."""

    name = "reference"
    revision = "3"

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        # Copy, because components may be views of a file or of another weight.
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
        return _grouped_linear_op(*describe_weight(experts), input, ends)

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        # index_select raises for a negative index, as F.embedding does. Plain indexing would wrap.
        all_rows = torch.arange(weight.rows, device=indices.device)
        checked = all_rows.index_select(0, indices.flatten())
        return _decode_rows(weight, checked, dtype).view(*indices.shape, weight.columns)

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return torch.cat([_decode_rows(weight, rows, dtype) for rows in _row_blocks(weight)])


REFERENCE = ReferenceKernel()
