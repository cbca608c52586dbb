"""What `distribute_tensor` and `fully_shard` ask of a weight as they split it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.errors import naming
from tsquant.tensor.callers import DTENSOR, FSDP, answers, calling_modules
from tsquant.tensor.pieces import Piece, cut, join
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.sharding import format_of_shards
from tsquant.tensor.table import implements


@answers(DTENSOR, torch.chunk)
def _chunk(weight: QuantizedTensor, chunks: int, dim: int = 0) -> list[QuantizedTensor]:
    """Refuses a cut that `torch.chunk` would make in floats."""
    whole, dim = weight._stored(), dim % weight.ndim
    length = weight.shape[dim]
    starts = range(0, length, -(-length // chunks))
    with naming(f"cannot split a quantized weight of shape {whole.shape} in {chunks}"):
        columns = starts if dim == whole.input_axis else ()
        format = format_of_shards(weight.format, columns, len(starts) < chunks)
    region, shards = [*map(range, weight.shape)], []
    for start in starts:
        region[dim] = range(start, min(start + starts.step, length))
        shard = weight._from_stored(cut(whole, region, format), weight.dtype)
        shards.append(shard._alias(whole_group_size=_whole_group_size(weight)))
    return shards


def _whole_group_size(weight: QuantizedTensor) -> Any:
    return weight._spec.whole_group_size or weight.format.group_size


@answers(FSDP, torch.chunk)
def _chunk_for_fsdp(weight: QuantizedTensor, chunks: int, dim: int = 0) -> list[QuantizedTensor]:
    if dim != 0:
        raise ValueError(
            f"FSDP can shard a quantized weight only along axis 0, not {dim}, because it would "
            "rearrange the gathered bytes as floats. Return None for it from shard_placement_fn."
        )
    return _chunk(weight, chunks)


class _Destination:
    """Stands for FSDP's padded buffer, and holds the shard alone. Gathering adds the padding."""

    def __init__(self, like: QuantizedTensor, size: Sequence[int]) -> None:
        self._shard, self._is_filled, self.is_meta = like, False, like.is_meta

    def narrow(self, dim: int, start: int, length: int) -> Any:
        """First to be filled, and then to become the local tensor."""
        return self._shard if self._is_filled else self

    def copy_(self, shard: QuantizedTensor) -> None:
        self._shard, self._is_filled = shard, True

    def view(self, *shape: int) -> Self:
        return self

    def cpu(self) -> Self:
        self._shard = self._shard.cpu()  # type: ignore[assignment]
        return self

    def is_pinned(self) -> bool:
        return self._shard.is_pinned()

    def pin_memory(self) -> Self:
        self._shard = self._shard.pin_memory()  # type: ignore[assignment]
        return self


answers(FSDP, Tensor.new_zeros)(_Destination)


@answers(FSDP, Tensor.view)
def _flatten(shard: QuantizedTensor, *shape: Any) -> Any:
    """FSDP keeps a flat view, which it never reads where a tensor gathers itself."""
    return shard if shape == (-1,) else NotImplemented


@answers(DTENSOR, torch.empty_like)
def _receiver(shard: QuantizedTensor, **options: Any) -> Any:
    return NotImplemented if options else shard.clone()


@answers(DTENSOR, F.pad)
def _pad(shard: QuantizedTensor, pad: Sequence[int], **options: Any) -> QuantizedTensor:
    """DTensor evens out shards to send them, and cuts the padding off again."""
    shape = list(shard.shape)
    for back, amount in enumerate(pad[1::2], 1):
        shape[-back] += amount
    padded = shard._from_stored(
        join([Piece((0,) * shard.ndim, shard._stored())], shape), shard.dtype
    )
    return padded._alias(whole_group_size=shard._spec.whole_group_size)


@answers(DTENSOR, Tensor.narrow)
def _unpad(shard: QuantizedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """A copy, because a slice cannot be loaded into."""
    return shard.narrow(*args, **kwargs).clone()


def _send_parts(name: str, outputs: list[Tensor], *args: Any) -> Any:
    """Runs a collective on each packed part. All ranks must have packed for the same layout."""
    weight, works = outputs[0], []
    if len(outputs) > 1 or not isinstance(weight, QuantizedTensor):
        return NotImplemented
    if not any(module.startswith(DTENSOR) for module in calling_modules()):
        return NotImplemented  # The other ranks may be expecting floats.
    for part_name, part in weight._parts.items():
        given = list(args)
        if name == "scatter_":
            given[0] = [[each._parts[part_name] for each in shards] for shards in args[0]]
        works.append(getattr(torch.ops.c10d, name).default([part], *given)[1])
    for work in works[:-1]:
        work = torch.distributed.Work.unbox(work)
        if work is not None:
            work.wait()
    return outputs, works[-1]


for _name in ("scatter_", "broadcast_"):
    implements(f"c10d::{_name}")(partial(_send_parts, _name))
