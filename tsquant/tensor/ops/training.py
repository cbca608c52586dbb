"""The ops of `TrainableWeight`: reads get the rounded weight, and writes change the master."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tsquant.errors import warn_once
from tsquant.private import disable_dynamo
from tsquant.tensor.dispatch import HANDLERS, Hook, implements
from tsquant.tensor.ops.assignment import can_assign_trainable
from tsquant.tensor.ops.fallback import decompose, written_tensors
from tsquant.tensor.ops.functions import autocast_dtype
from tsquant.tensor.quantized import FLOAT_DTYPES, QuantizedTensor
from tsquant.tensor.trainable import Cache, TrainableWeight, View, starting_scales
from tsquant.tensor.wrapper import map_instances


def _master(weight: TrainableWeight) -> Tensor:
    return weight._viewed(weight._master)


def _shows_master(weight: TrainableWeight) -> bool:
    """Says whether the tensor is on its way to another process or a flat buffer, as under DDP."""
    is_flat = weight.ndim == 1 and weight.numel() == weight._master.numel()
    return weight._spec.is_shard or is_flat


def _floats(weight: TrainableWeight) -> Tensor:
    if _shows_master(weight):
        return _master(weight).to(weight.dtype)
    return weight._viewed(weight._rounded()._dequantize())


def _quantized(weight: TrainableWeight) -> Tensor:
    return _floats(weight) if _shows_master(weight) else weight._viewed(weight._rounded())


def _view(op: Any, weight: TrainableWeight, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = _master(weight)
    result = op(source, *args, **kwargs)

    def geometry(tensor: Tensor) -> object:
        return tensor.shape, tensor.stride(), tensor.storage_offset()

    def wrap(outline: Tensor, piece: int | None = None) -> Tensor:
        if outline.dtype != source.dtype:
            raise RuntimeError("a trainable quantized weight cannot be viewed as another dtype")
        spec = weight._spec
        if geometry(outline) != geometry(source):
            spec = spec._replace(views=(*spec.views, View(op, args, kwargs, piece)))
        return weight._wrap(weight._master, weight._scales, spec, outline, weight._cache)

    if isinstance(result, Tensor):
        return wrap(result)
    return [wrap(outline, piece) for piece, outline in enumerate(result)]


def _copy(op: Any, weight: TrainableWeight, options: dict[str, Any]) -> Any:
    """Copies the master and the scales. A narrower dtype would change codes, so it is a label."""
    spec, dtype = weight._spec, options.get("dtype") or weight.dtype
    if dtype not in FLOAT_DTYPES or (spec.views and not spec.is_shard):
        return NotImplemented
    if "dtype" in options:
        options = options | {"dtype": torch.promote_types(dtype, weight._master.dtype)}
    master = op(_master(weight), **options)
    scales = {name: part.to(master.device, copy=True) for name, part in weight._scales.items()}
    return weight._wrap(master, scales, spec._replace(dtype=dtype, views=()))


def _new_shard(weight: TrainableWeight, size: list[int], **options: Any) -> Any:
    """Allocates FSDP's shard. It acts as plain floats, so it does no harm to any other caller."""
    if not (dist.is_available() and dist.is_initialized()) or len(size) != weight.ndim:
        return NotImplemented
    if options.get("dtype") not in (None, weight.dtype) or options.get("device"):
        return NotImplemented
    spec = weight._spec._replace(is_shard=True, views=())
    return weight._wrap(weight._master.new_zeros(size), weight._scales, spec)


def _take_scales(weight: Tensor, source: Any) -> None:
    """Copies the scales too, if one whole weight overwrites another of the same format."""
    if not isinstance(weight, TrainableWeight) or weight._spec.views:
        return
    is_trainable = isinstance(source, TrainableWeight) and not source._spec.views
    if not is_trainable and (not isinstance(source, QuantizedTensor) or weight._spec.is_shard):
        return
    if len({(each.format, each.shape, each._spec.transposed) for each in (weight, source)}) > 1:
        return
    if is_trainable:
        scales = source._scales
    else:
        scales = starting_scales(source._stored(), source._dequantize().to(weight._master.dtype))
    for name, part in weight._scales.items():
        part.copy_(scales[name])


def _update(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]) -> Any:
    """Runs an op on masters, and marks the rounded forms of those in `written` as stale."""
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} cannot change the shape or storage of a quantized weight")
    if op.name().startswith("aten::_fused_") and any(w.dtype != w._master.dtype for w in written):
        raise RuntimeError(
            "a fused optimizer needs masters of the gradients' dtype, but the model was cast to a "
            "narrower one after quantize_. Cast it before, use autocast, or pass fused=False."
        )
    if op.name() == "aten::copy_":
        _take_scales(*args[:2])
    masters = {id(weight): _master(weight) for weight in written}
    args, kwargs = map_instances(
        TrainableWeight,
        lambda w: masters[id(w)] if id(w) in masters else _master(w),
        (args, kwargs),
    )
    result = op(*args, **kwargs)
    torch.autograd.graph.increment_version([weight._master for weight in written])
    owners = {id(masters[id(weight)]): weight for weight in written}
    return map_instances(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)


def _is_optimizers(name: str, kwargs: dict[str, Any]) -> bool:
    """Recognizes the ops by which optimizers read a parameter, as for weight decay."""
    is_scaled_sum = name in ("aten::add.Tensor", "aten::add_.Tensor") and "alpha" in kwargs
    return is_scaled_sum or name.startswith("aten::_foreach_")


@implements(Hook.TRAINING_OP)
def _run_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = op.name()
    if (result := decompose(op, args, kwargs)) is not NotImplemented:
        return result
    if name == "c10d::scatter_":
        raise ValueError("trainable quantized weights can be sharded only by FSDP's fully_shard")
    written = written_tensors(op, args, kwargs)
    if op.namespace == "c10d":  # The schemas of collectives do not say what they write to.
        map_instances(TrainableWeight, written.append, args)
    if written := [tensor for tensor in written if isinstance(tensor, TrainableWeight)]:
        return _update(op, args, kwargs, written)
    if args and isinstance(args[0], TrainableWeight):
        if op.is_view or name == "aten::_unsafe_view":
            return _view(op, args[0], args[1:], kwargs)
        if name in ("aten::clone", "aten::_to_copy", "aten::_pin_memory"):
            result = _copy(op, args[0], kwargs)
        elif name == "aten::new_zeros":
            result = _new_shard(*args, **kwargs)
        elif name.endswith("_like") or name.startswith("aten::new_"):
            outline = _master(args[0]).to(args[0].dtype)
            result = op(outline, *args[1:], **kwargs)
        elif name == "aten::is_pinned":
            result = args[0]._master.is_pinned()
        elif name == "aten::dequantize.self":
            result = _floats(args[0])
        if result is not NotImplemented:
            return result
    # Products and lookups run on the kernels that the saved model will use, so outputs are equal.
    read = _master if _is_optimizers(name, kwargs) else _quantized if name in HANDLERS else _floats
    args, kwargs = map_instances(TrainableWeight, read, (args, kwargs))
    return op(*args, **kwargs)


class _Relabel(torch.autograd.Function):
    """Gives a weight another dtype, without the copy and the rounding that autocast would cause."""

    @staticmethod
    def forward(weight: TrainableWeight, dtype: torch.dtype) -> Tensor:
        cache = Cache(weight._rounded()._alias(dtype=dtype), (weight._master._version, 0))
        spec = weight._spec._replace(dtype=dtype)
        return weight._wrap(weight._master, weight._scales, spec, weight, cache)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return *gradients, None


def _autocast(func: Any, weight: Any) -> Any:
    if type(weight) is not TrainableWeight or _shows_master(weight):
        return weight
    dtype = autocast_dtype(func, weight)
    return weight if dtype in (None, weight.dtype) else _Relabel.apply(weight, dtype)


@implements(Hook.TRAINING_FUNCTION)
@disable_dynamo
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(func, "__name__", None) == "_has_compatible_shallow_copy_type":
        return can_assign_trainable(*args)
    return func(*[_autocast(func, argument) for argument in args], **kwargs)


@implements(Hook.TRAINING_SET_DATA)
def _set_data(weight: TrainableWeight, value: Tensor) -> None:
    """Takes over another trainable weight's inner tensors, or writes floats to the master."""
    if not isinstance(value, TrainableWeight):
        if value.shape != weight.shape:
            raise RuntimeError(
                f"a trainable quantized weight of shape {tuple(weight.shape)} cannot take "
                f"{tuple(value.shape)} values. Resize the model before quantizing it."
            )
        if weight.grad is not None:
            warn_once(
                "master replaced",
                "assigning to .data replaces a trainable quantized weight's master, and values "
                "computed from the weight are rounded. Update it in place, as with add_.",
            )
        weight.detach().copy_(value.detach())
        return
    inner = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    inner |= {"_spec": value._spec._replace(name=weight._spec.name), "_cache": value._cache}
    with torch._C.DisableTorchFunctionSubclass():
        Tensor.data.__set__(weight, value)  # type: ignore[attr-defined]
    for name in weight.__tensor_flatten__()[0]:
        delattr(weight, name)
    vars(weight).update(inner)
