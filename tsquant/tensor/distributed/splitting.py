"""Keeps a weight quantized while `distribute_tensor` and `fully_shard` split it.

Both cut a weight with `torch.chunk`, and allocate a shard with calls that models also use for
activations, which must be float. So `torch.chunk` marks its results as shards while a process
group exists, and the other calls stay quantized only for a shard or for the shape of one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tsquant.errors import naming
from tsquant.formats.slicing import cut
from tsquant.tensor.dispatch import implements
from tsquant.tensor.distributed.dtensor import format_of_shards
from tsquant.tensor.ops.fallback import ReadOnlyCopy, dequantized
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.wrapper import MARK, make_wrapper

# On a weight that has just been chunked, this mark stores the first shard's shape and the axis.
_CHUNKED = f"{MARK}chunked"
# This mark is on a shard that a scatter has just filled.
RECEIVED = f"{MARK}received"
# On the floats that `F.pad` returns for a shard, this mark stores the original shard.
PADS = "_tsquant_pads"
_NOT_A_TENSOR = (
    "while a process group exists, new_zeros with the size of a quantized weight's chunk makes "
    "FSDP's buffer for that shard. For floats, use torch.zeros."
)
_ONLY_AXIS_0 = (
    "FSDP can shard a quantized weight only along axis 0, because it would rearrange the gathered "
    "bytes as floats. Return None for it from shard_placement_fn."
)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


@implements(torch.chunk)
def _chunk(input: QuantizedTensor, chunks: int, dim: int = 0) -> Any:
    """Cuts a weight into shards of one format, and refuses a cut that would have to be float."""
    spec = input._spec
    if not 0 < chunks <= _world_size() or input._is_repeated or input.requires_grad:
        return NotImplemented
    if spec.is_convolution:
        raise ValueError(
            f"cannot split {input._label}, because it is a quantized convolution. Leave "
            "convolutions float, or give these weights to fully_shard as ignored_params."
        )
    length, dim = input.shape[dim], dim % input.ndim
    starts = range(0, length, -(-length // chunks))
    columns = starts if dim == input.ndim - 1 - spec.transposed else ()
    hint = " (FSDP shards only along axis 0, and weight.chunk cuts in floats)" if dim else ""
    with naming(f"cannot split {input._label} in {chunks}{hint}"):
        format = format_of_shards(input.format, columns, len(starts) < chunks)
    whole, region = input._stored() if columns else None, [*map(range, input.shape)]
    marks = {"whole_group_size": spec.whole_group_size or spec.format.group_size, "name": spec.name}
    shards = []
    for start in starts:
        region[dim] = range(start, min(start + starts.step, length))
        if whole:
            shard: Any = input._from_stored(cut(whole, region, format), input.dtype)
        else:
            shard = input.detach().narrow(dim, start, len(region[dim]))
        shards.append(shard._wrap(shard._parts, shard._spec._replace(**marks), shard.shape))
    vars(input)[_CHUNKED] = (shards[0].shape, dim)
    return tuple(shards)


class _PaddedShardBuffer:
    """Replaces FSDP's padded buffer, and stores only the shard. Gathering adds the padding."""

    def __init__(self, like: QuantizedTensor) -> None:
        self._shard, self._is_filled, self.is_meta = like, False, like.is_meta

    def narrow(self, dim: int, start: int, length: int) -> Any:
        """Returns this buffer until FSDP has filled it, and afterwards the local shard."""
        return self._shard if self._is_filled else self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def copy_(self, shard: QuantizedTensor) -> None:
        if not isinstance(shard, QuantizedTensor):
            raise TypeError(_NOT_A_TENSOR)
        self._shard, self._is_filled = shard.clone(), True  # type: ignore[assignment]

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


@implements(Tensor.new_zeros)
def _new_zeros(weight: QuantizedTensor, *size: Any, **options: Any) -> Any:
    """Returns FSDP's buffer if `size` is that of the weight's first chunk, or of a padded shard."""
    shape, dim = vars(weight).pop(_CHUNKED, (None, 0))
    if options or len(size) != 1 or type(wanted := size[0]) is not torch.Size:
        return NotImplemented
    if wanted == shape and dim != 0:
        raise ValueError(_ONLY_AXIS_0)
    is_like_shard = weight._is_shard and wanted[1:] == weight.shape[1:]
    if wanted == shape or (is_like_shard and 0 < wanted[0] - len(weight) < _world_size()):
        return _PaddedShardBuffer(weight)
    return NotImplemented


class _FlatShard(ReadOnlyCopy):
    """A flat view of a shard, which is dequantized only if something reads it."""

    _shard: QuantizedTensor

    @cached_property
    def _floats(self) -> Tensor:  # type: ignore[override]
        return dequantized(self._shard, "aten.view.default").view(-1)


@implements(Tensor.view)
def _view(shard: QuantizedTensor, *shape: Any, **options: Any) -> Any:
    """Flattens a shard without decoding it, because FSDP keeps a flat view that it never reads."""
    if not shard._is_shard or shape != (-1,) or shard.requires_grad:
        return NotImplemented
    flat = make_wrapper(_FlatShard, (shard.numel(),), None, shard.dtype, shard.device)
    flat._shard = shard
    return flat


@implements(torch.empty_like)
def _empty_like(input: QuantizedTensor, **options: Any) -> Any:
    """Returns a quantized tensor for a shard, which DTensor then scatters into."""
    return input.clone() if input._is_shard and not options else NotImplemented


@implements(F.pad)
def _pad(input: QuantizedTensor, pad: Sequence[int], *args: Any, **options: Any) -> Any:
    """Returns padded floats that refer to the shard, so a scatter can send its packed bytes."""
    if not input._is_shard or any(pad[::2]) or min(pad) < 0 or input.requires_grad:
        return NotImplemented
    padded = F.pad(input._dequantize(), pad, *args, **options)
    vars(padded)[PADS] = input
    return padded


@implements(Tensor.narrow)
def _narrow(shard: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    """Copies a scattered shard without its padding, because a slice would be read-only."""
    if not vars(shard).pop(RECEIVED, False):
        return NotImplemented
    return shard.narrow(*args, **kwargs).clone()
