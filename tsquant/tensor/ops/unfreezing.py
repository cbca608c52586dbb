"""Turns a quantized parameter into a float one when PEFT unfreezes its own copy of it.

An optimizer's steps are mostly smaller than a format's, so a quantized weight would barely move.
A weight that anyone else unfreezes stays quantized, since programs also set the flag only to take
gradients, or clear it again.
"""

import traceback
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.private import find_private
from tsquant.tensor.dispatch import implements
from tsquant.tensor.quantized import QuantizedTensor


def make_float(weight: QuantizedTensor) -> None:
    """Makes `weight` an ordinary parameter. It is still the same object, so it stays tied.

    `torch.utils.swap_tensors` would refuse a weight that has a view or a weak reference, as one in
    a compiled model has.
    """
    swap = find_private("torch._C._swap_tensor_impl", "an unfrozen weight stays quantized")
    if swap is None:
        return
    with torch.inference_mode(False), torch.no_grad():
        floats = nn.Parameter(weight._dequantize(), weight.requires_grad)
    attributes = {k: v for k, v in weight._foreign_attributes().items() if k != "_is_param"}
    # A view keeps the old tensor alive, so the object that takes it over must be able to serve it.
    old: Any = floats
    weight.__class__, old.__class__ = nn.Parameter, QuantizedTensor  # type: ignore[assignment]
    weight.__dict__, old.__dict__ = attributes, weight.__dict__
    swap(weight, old)


@implements(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(weight: QuantizedTensor, requires_grad: bool = True) -> Any:
    """Replaces the weight if necessary, and leaves setting the flag to torch."""
    is_parameter = type(weight) is QuantizedTensor and isinstance(weight, nn.Parameter)
    if requires_grad is not True or not is_parameter or weight.is_meta:
        return NotImplemented
    callers = [frame for frame, _ in traceback.walk_stack(None)]
    # With `assign=True`, this gives the weight the flag of the parameter that it replaces.
    if any(frame.f_code.co_name == "_load_from_state_dict" for frame in callers):
        return NotImplemented
    if any(frame.f_globals.get("__name__", "").startswith("peft.") for frame in callers):
        make_float(weight)
    return NotImplemented
