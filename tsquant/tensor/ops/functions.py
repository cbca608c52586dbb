"""Speeds up products in `__torch_function__`. The values are the same without this module."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.jit import is_tracing

from tsquant.private import find_private
from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.wrapper import refuse_torchscript_export

_PRODUCTS = {
    *(F.linear, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul),
    *(F.conv1d, F.conv2d, F.conv3d),
}
_VIEWS = {Tensor.t, Tensor.transpose, Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_PLAIN = (Tensor, torch.nn.Parameter)
_NO_SHORTCUT = "F.linear takes a slower path to the same kernels"


@implements(Hook.BIND_LINEAR)
def _bind_linear(weight: QuantizedTensor) -> Callable[..., Tensor | None]:
    """Caches on `weight` a form of F.linear that calls the kernel and skips torch's dispatcher.

    That form returns None if the dispatcher must see the call, as under autograd or autocast.
    """
    spec, device = weight._spec, weight.device
    is_autocast_enabled = find_private("torch._C._is_any_autocast_enabled", _NO_SHORTCUT)
    are_transforms_active = find_private("torch._C._are_functorch_transforms_active", _NO_SHORTCUT)
    level = find_private("torch.autograd.forward_ad._current_level", _NO_SHORTCUT)
    is_possible = None not in (is_autocast_enabled, are_transforms_active, level)
    if not is_possible or spec.transposed or weight.ndim != 2:
        weight._linear = lambda *arguments: None
        return weight._linear
    linear = weight._kernel.eager_linear(weight._packed)
    dtype, columns, bias_shape = spec.dtype, spec.columns, (spec.rows,)

    def direct(input: Any, weight: Tensor, bias: Any = None) -> Tensor | None:
        if type(input) is not Tensor or input.dtype is not dtype or is_autocast_enabled():
            return None
        if is_tracing():
            refuse_torchscript_export()
            return None
        if not input.ndim or input.shape[-1] != columns or input.device != device:
            return None
        if bias is not None and (type(bias) not in _PLAIN or bias.shape != bias_shape):
            return None
        # Under torch.func and forward-mode AD, derivatives are taken without requires_grad.
        if are_transforms_active() or forward_ad._current_level >= 0:
            return None
        if torch.is_grad_enabled():
            # Reading the flag through `__torch_function__` would take a fifth of a small call.
            with torch._C.DisableTorchFunctionSubclass():
                is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
            if is_trained or input.requires_grad:
                return None
        return linear(input, bias)

    weight._linear = direct
    return direct


def autocast_dtype(func: Any, weight: Tensor) -> torch.dtype | None:
    """Returns the dtype to which autocast would convert `weight`, if `func` is a product."""
    device = weight.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    is_cast = autocasts and func in _PRODUCTS and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else None


def _frozen_operand(func: Any, weight: QuantizedTensor) -> Tensor:
    if dtype := autocast_dtype(func, weight):
        # Relabel the weight's dtype here, because autocast would copy it on every call.
        return weight._alias(dtype=dtype)
    # An autograd graph gets an alias, because `Module.to` swaps or changes the weight itself.
    return weight.detach() if torch.is_grad_enabled() else weight


@implements(Hook.FUNCTION_FALLBACK)
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    refuse_torchscript_export()
    if func in _PRODUCTS or func in _VIEWS:
        args = [
            _frozen_operand(func, a) if type(a) is QuantizedTensor and not a.requires_grad else a
            for a in args
        ]
    return func(*args, **kwargs)
