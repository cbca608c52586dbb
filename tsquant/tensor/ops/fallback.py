"""Runs an op that has no handler on dequantized floats, and never loses a write."""

from typing import Any, Self

import torch
from torch import Tensor

from tsquant.private import disable_dynamo, find_private
from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.history import copy_history, rewritten
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.trainable import TrainableWeight
from tsquant.tensor.wrapper import make_wrapper, map_instances

_CANNOT_WRITE = (
    "{} cannot write to a part or a view of a quantized weight, because the change would not reach "
    "the weight. Write to the whole weight, or call tsquant.dequantize_(model) first."
)


def written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    written: list[Any] = []
    for index, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            written += value if isinstance(value, list | tuple) else [value]
    return written


class ReadOnlyCopy(Tensor):
    """A float copy that is returned in place of a view. It refuses writes, which would be lost."""

    _floats: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Self:
        self = make_wrapper(cls, values.shape, values.stride(), values.dtype, values.device)
        self._floats = values
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_floats"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *layout: Any) -> "ReadOnlyCopy":
        return ReadOnlyCopy.of(inner["_floats"])

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._floats)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._floats.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._floats.clone()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._floats.clone().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Self:
        self._floats.share_memory_()
        return self

    def storage(self) -> Any:
        """Returns the floats' storage, which safetensors then reads through `data_ptr`."""
        return self._floats.untyped_storage()

    def data_ptr(self) -> int:
        return self._floats.data_ptr()

    def tolist(self) -> Any:
        return self._floats.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._floats.numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(isinstance(tensor, cls) for tensor in written_tensors(func, args, kwargs or {})):
            raise RuntimeError(_CANNOT_WRITE.format(func))
        if (result := decompose(func, args, kwargs or {})) is not NotImplemented:
            return result
        args, kwargs = map_instances(cls, lambda copy: copy._floats, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return map_instances(Tensor, ReadOnlyCopy.of, result) if func.is_view else result


def floats_of(tensor: Tensor) -> Tensor:
    return tensor._dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def dequantized(tensor: Tensor, cause: str) -> Tensor:
    """Dequantizes a quantized tensor, and warns once that `cause` is slow. Others pass through."""
    if isinstance(tensor, QuantizedTensor):
        tensor._warn_once(
            cause,
            f"{cause} has no fused kernel, so it dequantizes all of {tensor._label} on every call. "
            "If that is slow, leave the weight float with `skip`.",
        )
    return floats_of(tensor)


def _layout(weight: QuantizedTensor) -> object:
    spec = weight._spec
    return spec.format, weight.shape, spec.transposed, spec.stacked, spec.is_convolution


def overwrite(weight: QuantizedTensor, source: Tensor, cause: str) -> None:
    """Replaces the codes and scales of `weight` with those of `source`, quantizing it first if
    their layouts differ."""
    spec = weight._spec
    if spec.read_only or weight._is_repeated:
        raise RuntimeError(_CANNOT_WRITE.format(cause))
    if weight.is_meta:
        return
    if isinstance(source, TrainableWeight) and not source._spec.is_shard:
        source = source._viewed(source._rounded())
    if not isinstance(source, QuantizedTensor) or _layout(source) != _layout(weight):
        values = floats_of(source).to(weight.device, weight.dtype).expand(weight.shape)
        source = rewritten(weight, values, cause, is_in_place=True)
    if source.format != weight.format:
        kind = "nested" if spec.format.super_group else spec.format.scale_type
        raise RuntimeError(
            f"{cause} gave values out of range for the {kind} scales of "
            "this quantized weight. Assign them to its .data, which may change the scale type."
        )
    weight._take_parts(source)
    copy_history(source, weight)


def decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Splits up a composite op such as `matmul`, which arrives whole only in inference mode."""
    consequence = "ops that are made of other ops run on floats in inference mode"
    has_kernel = find_private("torch._C._dispatch_has_kernel_for_dispatch_key", consequence)
    key = find_private("torch._C.DispatchKey.CompositeImplicitAutograd", consequence)
    if has_kernel and key is not None and has_kernel(op.name(), key):
        return op._op_dk(key, *args, **kwargs)
    return NotImplemented


@implements(Hook.OP_FALLBACK)
def _run_on_floats(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (result := decompose(op, args, kwargs)) is not NotImplemented:
        return result
    written = [t for t in written_tensors(op, args, kwargs) if isinstance(t, QuantizedTensor)]
    if written and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(
            f"{op} cannot change the shape or storage of a quantized weight in place"
        )
    floats = {id(weight): weight._dequantize() for weight in written}

    def as_float(weight: QuantizedTensor) -> Tensor:
        return floats[id(weight)] if id(weight) in floats else dequantized(weight, str(op))

    float_args, float_kwargs = map_instances(QuantizedTensor, as_float, (args, kwargs))
    result = op(*float_args, **float_kwargs)
    for weight in written:
        overwrite(weight, floats[id(weight)], str(op))
    if op.is_view:
        return map_instances(Tensor, ReadOnlyCopy.of, result)
    owners = {id(floats[id(weight)]): weight for weight in written}
    return map_instances(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)
