"""Repeats an eager product without the op, whose dispatch and checks cost more than the launch."""

from typing import Any

import torch
from torch import Tensor

from tsquant.kernels.base import Linear, Packed
from tsquant.kernels.triton.paths import latest
from tsquant.private import find_private

_MOST_SHAPES = 16  # A weight remembers its plans for this many shapes of input.


def with_shortcut(weight: Packed, op: Linear) -> Linear:
    """Returns a form of `op` that launches directly for inputs like those that `op` has had."""
    count_modes = find_private("torch._C._len_torch_dispatch_stack", "GPU products launch slowly")
    codes = weight.parts["codes"]
    if count_modes is None or type(codes) is not Tensor:
        return op
    known: dict[object, tuple[Any, ...] | None] = {}
    device = codes.device
    has_other_gpus = codes.is_cuda and torch.cuda.device_count() > 1

    def learn(key: object, input: Tensor, bias: Tensor | None) -> Tensor:
        from tsquant.kernels.triton.dispatch import repeatable  # This imports Triton.

        output = op(input, bias)
        if len(known) >= _MOST_SHAPES:
            known.clear()
        known[key] = repeatable(weight, input, bias)
        return output

    def linear(input: Tensor, bias: Tensor | None) -> Tensor:
        # A dispatch mode, such as a FLOP counter or a tracer, must see the op.
        if count_modes() or not input.is_contiguous() or input.data_ptr() & 15:
            return op(input, bias)
        if has_other_gpus and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return linear(input, bias)
        if bias is not None and not (
            bias.dtype is input.dtype and bias.device == device and bias.is_contiguous()
        ):
            return op(input, bias)
        key = input.shape, bias is None
        if (found := known.get(key)) is None:
            return learn(key, input, bias)
        latest.path, product, operands, count, shape = found
        return product(operands, input, bias, None, count, shape)

    return linear
