"""The copies that `torch.distributed.checkpoint.async_save` makes, to save from while work goes on.

Both of its stagers take a tensor with an address for a plain one, and would copy floats.
"""

from typing import Any

import torch
from torch import Tensor

from tsquant.tensor.callers import answers
from tsquant.tensor.quantized import QuantizedTensor

_STAGER = "torch.distributed.checkpoint._state_dict_stager"
_BLOCKING_STAGER = "torch.distributed._state_dict_utils"


@answers(_STAGER, Tensor.data_ptr)
@answers(_BLOCKING_STAGER, Tensor.data_ptr)
def _no_address(weight: QuantizedTensor) -> int:
    return 0


@answers(_STAGER, Tensor.new_empty)
def _empty_shell(weight: QuantizedTensor, size: Any, device: str) -> Tensor:
    """The stager then replaces each part with its copy."""
    parts = {name: part.new_empty(0, device=device) for name, part in weight._parts.items()}
    return weight._wrap(parts, weight._spec, size, weight.stride())


@answers(_BLOCKING_STAGER, torch.zeros_like)
def _room_for_a_copy(weight: QuantizedTensor, device: str) -> Tensor:
    return torch.empty_like(weight, device=device)
