"""What `__torch_function__` adds. `__torch_dispatch__` gives the same values without it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tsquant.tensor.quantized import QuantizedTensor

_LINEAR = torch.nn.functional.linear
_PRODUCTS = {_LINEAR, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul}
_VIEWS = {Tensor.t, Tensor.transpose, Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]


def call(cls: type["QuantizedTensor"], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return func(*args, **kwargs)
    is_autocast = torch._C._is_any_autocast_enabled()
    if func is _LINEAR and not (kwargs or is_autocast):
        output = _direct_linear(cls, *args)
        if output is not None:
            return output
    if is_autocast and func in _PRODUCTS:
        args = [_for_autocast(a) if type(a) is cls and not a.requires_grad else a for a in args]
    elif torch.is_grad_enabled() and (func in _PRODUCTS or func in _VIEWS):
        # `Module.to` cannot convert a subclass parameter while an autograd graph holds it.
        args = [a.detach() if type(a) is cls and not a.requires_grad else a for a in args]
    return func(*args, **kwargs)


def _direct_linear(
    cls: type["QuantizedTensor"], input: Any, weight: Any, bias: Any = None
) -> Tensor | None:
    """Skips the dispatcher's detour through `t` and `mm`, unless autograd has to see it."""
    if type(weight) is not cls or type(input) is not Tensor:
        return None
    spec = weight._spec
    if spec.transposed or weight.ndim != 2 or input.dtype != spec.dtype:
        return None
    if not input.ndim or input.shape[-1] != spec.columns or input.device != weight.device:
        return None
    if bias is not None and (
        type(bias) not in (Tensor, torch.nn.Parameter) or bias.shape != (spec.rows,)
    ):
        return None
    if torch.is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return None
    return (weight._linear or weight._bound_linear())(input, bias)


def _for_autocast(weight: "QuantizedTensor") -> Tensor:
    """Autocast would copy the whole weight on every call, only to change its outer dtype."""
    device = weight.device.type
    if weight.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return weight
    return weight._alias(dtype=torch.get_autocast_dtype(device))
