"""The CPU copies that `torch.distributed.checkpoint.async_save` saves from while training goes on.

torch's stagers compare a tensor's address with 0 to learn whether it is a wrapper subclass. If it
is, they ask it for a CPU tensor of its own shape, and copy into that. So a weight that has just
been compared with 0 answers that one request with a quantized tensor.
"""

from typing import Any

import torch
from torch import Tensor

from tsquant.tensor.dispatch import overrides
from tsquant.tensor.quantized import NULL_CHECKED, QuantizedTensor


def _is_being_staged(weight: Any, options: dict[str, Any]) -> bool:
    return options == {"device": "cpu"} and vars(weight).pop(NULL_CHECKED, False)


@overrides(Tensor.new_empty)
def _new_empty(weight: QuantizedTensor, *size: Any, **options: Any) -> Any:
    """Returns a weight with empty parts, which the default stager then replaces with copies."""
    if size != (weight.shape,) or not _is_being_staged(weight, options):
        return NotImplemented
    parts = {name: part.new_empty(0, device="cpu") for name, part in weight._parts.items()}
    return weight._wrap(parts, weight._spec, weight.shape, weight.stride())


@overrides(torch.zeros_like)
def _zeros_like(input: QuantizedTensor, **options: Any) -> Any:
    """Returns a weight of zeros, into which the blocking stager then copies the whole weight."""
    return input._zeros(torch.device("cpu")) if _is_being_staged(input, options) else NotImplemented
