"""What happens to an op with no fused handler: it runs on floats, and a write is never lost."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tsquant.tensor.dispatch import FALLBACK, implements
from tsquant.tensor.quantized import QuantizedTensor, warn_of_rounding
from tsquant.tensor.wrapper import make_wrapper

_CANNOT_WRITE = (
    "{} cannot write to a part or a view of a quantized weight, because the change would not reach "
    "the weight. Write to the whole weight, or call tsquant.dequantize_(model) first."
)


def _written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    parameters = op._schema.arguments
    given = {
        parameter.name: value for parameter, value in zip(parameters, args, strict=False)
    } | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return tree_leaves(written)


class ReadOnlyCopy(Tensor):
    """Float values where torch promises a view. It refuses writes, which would be lost."""

    _floats: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "ReadOnlyCopy":
        self = make_wrapper(
            ReadOnlyCopy, values.shape, values.stride(), values.dtype, values.device
        )
        self._floats = values
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_floats"], None

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: None, shape: Sequence[int], strides: Sequence[int]
    ) -> "ReadOnlyCopy":
        return cls.of(inner["_floats"])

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
        """Where a tensor has no storage, safetensors calls this, then writes from `data_ptr`."""
        return self._floats.untyped_storage()

    def data_ptr(self) -> int:
        return self._floats.data_ptr()

    def tolist(self) -> Any:
        return self._floats.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._floats.numpy(force=force)
        array.flags.writeable = False
        return array

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(isinstance(tensor, cls) for tensor in _written_tensors(func, args, kwargs or {})):
            raise RuntimeError(_CANNOT_WRITE.format(func))
        if (result := _decompose(func, args, kwargs or {})) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, lambda copy: copy._floats, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls.of, result) if func.is_view else result


def dequantized(tensor: Tensor, cause: str) -> Tensor:
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    tensor._warn_once(
        cause,
        f"{cause} has no fused kernel, so it dequantizes all of {tensor._label} on every call. "
        "If that is slow, leave the weight float with `skip`.",
    )
    return tensor._dequantize()


def overwrite(weight: QuantizedTensor, source: Tensor, cause: str) -> None:
    """Writes into the inner tensors, which every alias of `weight` shares."""
    spec = weight._spec
    if spec.read_only or weight.ndim != 2 + spec.stacked:
        raise RuntimeError(_CANNOT_WRITE.format(cause))
    if weight.is_meta:
        return
    is_same_kind = (
        isinstance(source, QuantizedTensor)
        and (source.format, source.shape) == (weight.format, weight.shape)
        and (source._spec.transposed, source._spec.stacked) == (spec.transposed, spec.stacked)
    )
    if not is_same_kind:
        if isinstance(source, QuantizedTensor):
            source = source._dequantize()
        warn_of_rounding(weight, cause)
        values = source.to(weight.device, weight.dtype).expand(weight.shape)
        source = weight._from_float(values, weight.format, spec.transposed, is_rewrite=True)
    assert isinstance(source, QuantizedTensor)
    if source.format != weight.format:
        raise RuntimeError(
            f"{cause} gave values out of range for the {spec.format.scale_type} scales of "
            "this quantized weight. Assign them to its .data, which may change the scale type."
        )
    weight._take_parts(source)


def _decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In inference mode, ops such as `matmul` and `to` arrive whole. Their parts have handlers."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return op._op_dk(key, *args, **kwargs)
    return NotImplemented


@implements(FALLBACK)
def _run_on_floats(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (result := _decompose(op, args, kwargs)) is not NotImplemented:
        return result
    written = [t for t in _written_tensors(op, args, kwargs) if isinstance(t, QuantizedTensor)]
    if written and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(
            f"{op} cannot change the shape or storage of a quantized weight in place"
        )
    floats = {id(weight): weight._dequantize() for weight in written}

    def as_float(weight: QuantizedTensor) -> Tensor:
        return floats[id(weight)] if id(weight) in floats else dequantized(weight, str(op))

    float_args, float_kwargs = tree_map_only(QuantizedTensor, as_float, (args, kwargs))
    result = op(*float_args, **float_kwargs)
    for weight in written:
        overwrite(weight, floats[id(weight)], str(op))
    if op.is_view:
        return tree_map_only(Tensor, ReadOnlyCopy.of, result)
    owners = {id(floats[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)
