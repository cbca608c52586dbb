"""Makes `Module.to`, `Module.to_empty` and `parameter.data = weight` safe for quantized weights.

`Module.to` converts each parameter, and asks `torch._has_compatible_shallow_copy_type` whether it
may assign the result to `.data`. For a subclass that the compiler can trace, it then ignores that
check and swaps the two objects. A swap fails if anything holds a weak reference to the weight, as
a compiled model does, or a view of it. So the result pretends to be untraceable during that check.
"""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from tsquant.private import find_private
from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.history import rewritten
from tsquant.tensor.ops.copies import float_factory
from tsquant.tensor.ops.fallback import ReadOnlyCopy
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.trainable import TrainableWeight

_CAN_ASSIGN = "_has_compatible_shallow_copy_type"
# `_empty_like` marks its floats `_IS_EMPTY`, and `_can_assign` changes that to `_STANDS_FOR`.
_IS_EMPTY = "_tsquant_is_empty"
_STANDS_FOR = "_tsquant_stands_for"


class _Untraceable(QuantizedTensor):
    """Hides `__tensor_flatten__` from one lookup, and then becomes a `QuantizedTensor` again."""

    @property
    def __tensor_flatten__(self) -> NoReturn:
        self.__class__ = QuantizedTensor  # type: ignore[assignment]
        raise AttributeError("__tensor_flatten__")


class _UntraceableTrainable(TrainableWeight):
    """Is to a `TrainableWeight` what `_Untraceable` is to a `QuantizedTensor`."""

    @property
    def __tensor_flatten__(self) -> NoReturn:
        self.__class__ = TrainableWeight  # type: ignore[assignment]
        raise AttributeError("__tensor_flatten__")


def _modules_assign_data() -> bool:
    """Returns False if `torch.__future__` tells `Module.to` to swap or replace every parameter."""
    return not (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
    )


@implements(Hook.SET_DATA)
def _set_data(weight: QuantizedTensor, value: Tensor) -> None:
    """Replaces the inner tensors too, where torch would replace only the outer shape."""
    if _IS_EMPTY in vars(value) and not value.is_inference() and value._version == 0:
        raise RuntimeError(
            f"{weight._label} is quantized, and cannot be emptied and refilled with floats. "
            "Offloading to disk does this; offload to the CPU to keep it quantized."
        )
    value = getattr(value, _STANDS_FOR, value)
    if not isinstance(value, QuantizedTensor):
        value = rewritten(weight, value, "assigning to .data", is_in_place=False)
    # These are read first, because `value` may be `weight` itself.
    parts, spec = value._parts, value._spec._replace(name=weight._spec.name)
    with torch._C.DisableTorchFunctionSubclass():
        Tensor.data.__set__(weight, value)  # type: ignore[attr-defined]
    for name in weight._spec.part_names:
        delattr(weight, f"_{name}")
    vars(weight).update({f"_{name}": part for name, part in parts.items()})
    weight._spec, weight._linear, weight._floats = spec, None, None


@implements("aten::empty_like")
def _empty_like(weight: QuantizedTensor, **options: Any) -> Tensor:
    """Returns floats, like the other factories, unless the call can only be moving the weight.

    `Module.to_empty` calls this with a device, and so does a model that wants a buffer. If both are
    possible, the floats carry a mark by which `_can_assign` recognizes them.
    """
    device = options.get("device")
    if not device or options.get("dtype") or weight._is_repeated:
        return float_factory("empty_like", weight, **options)
    if weight.is_meta or device.type == "meta" or weight._is_shard or not _modules_assign_data():
        return weight._zeros(device)
    floats = float_factory("empty_like", weight, **options)
    vars(floats)[_IS_EMPTY] = True
    return floats


def _can_swap(parameter: Any) -> bool:
    return not weakref.getweakrefs(parameter) and parameter._use_count() == 1


def _can_assign(parameter: Tensor, converted: Tensor) -> bool:
    """Tells `Module.to` whether to assign `converted` to `parameter.data`, or to replace it."""
    if not isinstance(parameter, QuantizedTensor):
        return False
    if vars(converted).pop(_IS_EMPTY, False):
        vars(converted)[_STANDS_FOR] = parameter._zeros(converted.device)
        return True
    if not isinstance(converted, QuantizedTensor):
        return False
    # torch cannot assign to or from the meta device. There a swap is best: weights stay tied.
    is_assignable = parameter.is_meta == converted.is_meta
    if _modules_assign_data() and (is_assignable or not _can_swap(parameter)):
        converted.__class__ = _Untraceable
    return is_assignable


def can_assign_trainable(parameter: Tensor, converted: Tensor) -> bool:
    """Does for a trainable weight what `_can_assign` does for a frozen one."""
    if not isinstance(parameter, TrainableWeight):
        return False
    if not isinstance(converted, TrainableWeight):
        raise RuntimeError(
            "this conversion would make a trainable quantized weight float. Give the model its "
            "values first, and call quantize_ afterwards."
        )
    is_assignable = parameter.is_meta == converted.is_meta
    if is_assignable and _modules_assign_data():
        converted.__class__ = _UntraceableTrainable
    return is_assignable


def _refuse_assignment_to_floats(keys: Any, target: Tensor, value: Tensor) -> bool:
    """Refuses `target.data = value` if it would leave a float tensor with no storage.

    torch asks neither tensor's class about this assignment, and the next read would crash the
    process. Only tensor subclasses reach this check, and all others get torch's own result.
    """
    is_wrapper = isinstance(value, QuantizedTensor | TrainableWeight | ReadOnlyCopy)
    if is_wrapper and not isinstance(target, type(value)):
        raise TypeError(
            "the .data of a float tensor cannot be a quantized weight or a view of one, because "
            "torch keeps the tensor's class. Replace the parameter, as in "
            "layer.weight = nn.Parameter(quantized, requires_grad=False), or assign "
            "quantized.dequantize()."
        )
    return _torchs_answer.call_boxed(keys, target, value)


# These hooks must be in place before they are needed, so a missing name is reported on import.
if _function := find_private(f"torch.{_CAN_ASSIGN}", "Module.to may fail on a model in use"):
    implements(_function)(_can_assign)
if find_private(f"torch.ops.aten.{_CAN_ASSIGN}", "float_tensor.data = quantized may crash"):
    _torchs_answer = torch.library.get_kernel(f"aten::{_CAN_ASSIGN}", "PythonTLSSnapshot")
    _library = torch.library.Library("aten", "IMPL")
    _library.impl(_CAN_ASSIGN, _refuse_assignment_to_floats, "PythonTLSSnapshot", with_keyset=True)
