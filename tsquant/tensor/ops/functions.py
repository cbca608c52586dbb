"""What `__torch_function__` adds. `__torch_dispatch__` gives the same values without it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from tsquant.tensor.dispatch import OVERRIDES

if TYPE_CHECKING:
    from tsquant.tensor.quantized import QuantizedTensor

# Takes the arguments of F.linear. Gives None where the general path has to run.
DirectLinear = Callable[..., Tensor | None]

_PRODUCTS = {F.linear, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul}
_VIEWS = {Tensor.t, Tensor.transpose, Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_PLAIN = (Tensor, torch.nn.Parameter)
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_are_transforms_active = torch._C._are_functorch_transforms_active


def bind_linear(weight: "QuantizedTensor") -> DirectLinear:
    """Skips the dispatcher's detour through `t` and `mm`, unless autograd has to see it."""
    spec, device = weight._spec, weight.device
    if spec.transposed or weight.ndim != 2:
        return lambda *arguments: None
    linear = weight._kernel.linear(weight._packed)
    dtype, columns, bias_shape = spec.dtype, spec.columns, (spec.rows,)

    def direct(input: Any, weight: Tensor, bias: Any = None) -> Tensor | None:
        if type(input) is not Tensor or input.dtype is not dtype or _is_autocast_enabled():
            return None
        if not input.ndim or input.shape[-1] != columns or input.device != device:
            return None
        if bias is not None and (type(bias) not in _PLAIN or bias.shape != bias_shape):
            return None
        # Under torch.func and forward-mode AD, requires_grad does not tell.
        if _are_transforms_active() or forward_ad._current_level >= 0:
            return None
        if torch.is_grad_enabled() and (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return None
        return linear(input, bias)

    weight._linear = direct
    return direct


def call(cls: type["QuantizedTensor"], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return func(*args, **kwargs)
    if func in OVERRIDES and (result := OVERRIDES[func](*args, **kwargs)) is not NotImplemented:
        return result
    if func in _PRODUCTS and _is_autocast_enabled():
        args = [_for_autocast(a) if type(a) is cls and not a.requires_grad else a for a in args]
    elif torch.is_grad_enabled() and (func in _PRODUCTS or func in _VIEWS):
        # An autograd graph gets an alias, because `Module.to` swaps or changes the weight itself.
        args = [a.detach() if type(a) is cls and not a.requires_grad else a for a in args]
    return func(*args, **kwargs)


def _for_autocast(weight: "QuantizedTensor") -> Tensor:
    """Autocast would copy the whole weight on every call, only to change its outer dtype."""
    device = weight.device.type
    if weight.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return weight
    return weight._alias(dtype=torch.get_autocast_dtype(device))
