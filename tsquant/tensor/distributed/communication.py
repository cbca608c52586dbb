"""Sends quantized weights to other processes as their packed bytes, without rounding."""

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tsquant.formats.slicing import Piece, join
from tsquant.tensor.dispatch import implements
from tsquant.tensor.distributed.splitting import PADS, RECEIVED
from tsquant.tensor.ops.fallback import ReadOnlyCopy, overwrite
from tsquant.tensor.quantized import QuantizedTensor, Spec


def _finish(result: tuple[Any, Any]) -> Any:
    if (work := dist.Work.unbox(result[1])) is not None:
        work.wait()
    return result[1]


def _padded(shard: Tensor) -> QuantizedTensor:
    """Returns a shard quantized, with the padding that `F.pad` has added to it."""
    if isinstance(shard, QuantizedTensor):
        return shard
    unpadded = vars(shard)[PADS]
    whole = join([Piece((0,) * shard.ndim, unpadded._stored())], shard.shape)
    return unpadded._from_stored(whole, shard.dtype)


@implements("c10d::scatter_")
def _scatter(outputs: list[Tensor], inputs: list[list[Tensor]], *args: Any) -> Any:
    """Sends each rank the parts of its shard. All ranks must have packed for the same layout."""
    receiver = outputs[0]
    if not isinstance(receiver, QuantizedTensor) or not receiver._is_shard:
        return NotImplemented
    shards = [[_padded(shard) for shard in each] for each in inputs]
    for name, part in receiver._parts.items():
        parts = [[shard._parts[name].contiguous() for shard in each] for each in shards]
        handle = _finish(torch.ops.c10d.scatter_.default([part], parts, *args))
    vars(receiver)[RECEIVED] = True
    return outputs, handle


@implements("c10d::broadcast_")
def _broadcast(tensors: list[Tensor], boxed_group: Any, root: int, *args: Any) -> Any:
    """Broadcasts the floats, and then the packed parts if the other ranks are quantized too.

    A rank may receive into a plain tensor, which runs none of this code and needs floats. So the
    quantized ranks register in the group's store, where the root records whether parts follow.
    """
    weight = tensors[0]
    if len(tensors) > 1 or not isinstance(weight, QuantizedTensor):
        return NotImplemented

    def send(tensor: Tensor) -> Any:
        return _finish(torch.ops.c10d.broadcast_.default([tensor], boxed_group, root, *args))

    group: Any = dist.ProcessGroup.unbox(boxed_group)
    call = f"tsquant/{group._get_sequence_number_for_group()}"
    store, ranks = dist.PrefixStore(call, group.get_group_store()), [*map(str, range(group.size()))]
    shapes = [part.shape for part in weight._parts.values()]
    store.set(ranks[group.rank()], repr((weight.format, weight._spec.transposed, shapes)))
    handle = send(floats := weight._dequantize())
    if group.rank() == root:
        # The receivers have registered by now. Send the parts only if all ranks share one layout.
        others_registered = any(store.check([rank]) for rank in ranks if rank != ranks[root])
        are_alike = others_registered and len({store.get(rank) for rank in ranks}) == 1
        store.set("parts follow", "yes" if are_alike else "no")
    if store.check([ranks[root]]) and store.get("parts follow") == b"yes":
        for part in weight._parts.values():
            handle = send(part)
    elif group.rank() != root:
        overwrite(weight, floats, "a broadcast of floats")
    return tensors, handle


def _reduce(weight: QuantizedTensor) -> tuple[Any, ...]:
    """Pickles a weight for multiprocessing, which moves its parts to shared memory.

    An ordinary pickle contains an unpacked copy. That copy would not be shared, and would be freed,
    closing its file descriptor, before the other process could open it.
    """
    layout = (weight._parts, weight._spec, weight.shape, weight.stride())
    return _rebuild, (*layout, weight.requires_grad, weight._foreign_attributes())


def _rebuild(
    parts: dict[str, Tensor],
    spec: Spec,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    weight = QuantizedTensor._wrap(parts, spec, shape, strides).requires_grad_(requires_grad)
    vars(weight).update(attributes)
    return weight


ForkingPickler.register(QuantizedTensor, _reduce)
ForkingPickler.register(ReadOnlyCopy, lambda copy: (ReadOnlyCopy.of, (copy._floats,)))
