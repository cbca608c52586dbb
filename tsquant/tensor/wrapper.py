"""Helpers for wrapper subclasses: tensors with a shape and a dtype but no storage."""

import copy
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

Wrapper = TypeVar("Wrapper", bound=Tensor)

# A mark is an attribute that one handler leaves on a weight for a later call to find. Its name
# starts with this prefix, so that copies and pickles can leave it out.
MARK = "_tsquant_mark_"
NULL_CHECKED = f"{MARK}null_checked"


def is_exporting_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")  # Importing it would be slow.
    return onnx is not None and onnx.is_in_onnx_export()


def refuse_torchscript_export() -> None:
    if torch.jit.is_tracing() and is_exporting_to_onnx():
        raise RuntimeError(
            "the TorchScript exporter cannot write a quantized weight. Call "
            "torch.onnx.export(model, args, path, dynamo=True)."
        )


def make_wrapper(
    cls: type[Wrapper],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Wrapper:
    if torch.is_inference_mode_enabled():
        # A view of a normal tensor needs a version counter, so it must not be an inference tensor.
        with torch.inference_mode(False):
            return make_wrapper(cls, shape, strides, dtype, device)
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def map_instances(kind: type[Wrapper], function: Callable[[Wrapper], Any], value: Any) -> Any:
    """Applies `function` to each tensor of this kind among an op's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)([map_instances(kind, function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_instances(kind, function, item) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


class WeightWrapper(Tensor):
    """The base of both weight classes. It replaces the methods that would read the null storage.

    A subclass has `dequantize`, `__tensor_flatten__` and `_foreign_attributes`.
    """

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    def _inner_tensors(self: Any) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a quantized weight has no floats to share; pass weight.dequantize()")

    def share_memory_(self) -> Self:
        for part in self._inner_tensors():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._inner_tensors())

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        result = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(result).update(copy.deepcopy(self._foreign_attributes(), memo))
        return result


class Address(int):
    """The address of a weight's packed bytes, which also compares equal to 0.

    accelerate tells weights apart by their addresses, while torch recognizes a wrapper subclass by
    a null address. A comparison with 0 marks the weight; `distributed/dcp.py` says why.
    """

    weight: weakref.ref[Tensor]

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other == 0 and (weight := self.weight()) is not None:
            vars(weight)[NULL_CHECKED] = True
            return True
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    __hash__ = int.__hash__
