"""Ops that copy, move, overwrite or compare a whole weight."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tsquant.kernels import choose_kernel
from tsquant.tensor.dispatch import implements
from tsquant.tensor.history import copy_history
from tsquant.tensor.ops.fallback import floats_of, overwrite
from tsquant.tensor.packing import pack
from tsquant.tensor.quantized import FLOAT_DTYPES, QuantizedTensor


@implements("aten::clone", "aten::_to_copy")
def _copy(
    weight: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    non_blocking: bool = False,
    **other_options: Any,
) -> Any:
    dtype, device = dtype or weight.dtype, device or weight.device
    if dtype not in FLOAT_DTYPES:
        return NotImplemented
    kernel = choose_kernel(weight.format, device, dtype)
    if kernel is weight._kernel:
        parts = {
            name: kernel.new_part(part, part.shape, device).copy_(part)
            for name, part in weight._packed.parts.items()
        }
    else:
        parts = pack(kernel, weight._stored().to(device)).parts
    spec = weight._spec._replace(kernel=kernel.name, dtype=dtype, read_only=False)
    outline = torch.empty_strided(weight.shape, weight.stride(), device="meta")
    outline = torch.empty_like(outline, memory_format=memory_format or torch.preserve_format)
    result = weight._wrap(parts, spec, weight.shape, outline.stride())
    copy_history(weight, result)
    return result


@implements("aten::copy_")
def _copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(destination, QuantizedTensor):
        overwrite(destination, source, "copy_")
        return destination
    return destination.copy_(floats_of(source), non_blocking)


@implements("aten::equal")
def _equal(left: Tensor, right: Tensor) -> bool:
    return left is right or floats_of(left).equal(floats_of(right))


@implements("aten::is_pinned")
def _is_pinned(weight: QuantizedTensor, *device: Any) -> bool:
    return weight._first_part.is_pinned()


@implements("aten::_pin_memory")
def _pin_memory(weight: QuantizedTensor, *device: Any) -> Tensor:
    parts = {name: part.pin_memory() for name, part in weight._parts.items()}
    return weight._wrap(parts, weight._spec, weight.shape, weight.stride())


@implements("aten::record_stream")
def _record_stream(weight: QuantizedTensor, stream: Any) -> None:
    for part in weight._parts.values():
        part.record_stream(stream)


def float_factory(name: str, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs an op such as `zeros_like`, which reads only the shape, dtype and device."""
    outline = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
    return getattr(torch.ops.aten, name).default(outline, *args, **kwargs)


implements("aten::dequantize.self")(floats_of)
for _name in (
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "full", "empty", "empty_strided")),
):
    implements(f"aten::{_name}")(partial(float_factory, _name))
