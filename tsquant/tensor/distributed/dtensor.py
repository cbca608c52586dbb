"""Cuts a rank's shard from a whole weight, and gathers the whole from a DTensor's shards."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tsquant.errors import naming
from tsquant.formats import Format, StoredWeight
from tsquant.formats.slicing import Piece, cut, format_for_cuts, join, restore_groups
from tsquant.kernels import REFERENCE
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.trainable import TrainableWeight

# The ranges of indices that one rank owns along each axis. A strided shard has several per axis.
Spans = list[list[range]]


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    # This looks for the attribute, because some builds of torch cannot import DTensor.
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: Tensor) -> bool:
    return local_tensor(tensor) is not tensor


def is_quantized(tensor: Tensor) -> bool:
    return isinstance(local_tensor(tensor), QuantizedTensor | TrainableWeight)


def has_shards(model: nn.Module) -> bool:
    return any(map(is_sharded, model.parameters()))


def reshard(model: nn.Module) -> None:
    """Drops the unsharded weights that FSDP keeps after a forward, as changes to them are lost."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(module, "_get_fsdp_state"):
            cast(Any, module).reshard()


def refuse_shards(model: nn.Module, action: str) -> None:
    reshard(model)
    if isinstance(model, nn.Module) and has_shards(model):
        raise ValueError(
            f"{action} needs whole weights, and this model is sharded over several processes. "
            "Call it before sharding, or save the model and load it in one process."
        )


def _chunk(spans: list[range], count: int, index: int) -> list[range]:
    """Returns chunk `index` of the concatenated ranges, cut as `torch.chunk` would cut them."""
    size = -(-sum(map(len, spans)) // count)
    starts = accumulate(map(len, spans), initial=-index * size)
    kept = (span[max(-at, 0) : max(size - at, 0)] for span, at in zip(spans, starts, strict=False))
    return [span for span in kept if span]


def _spans_of_rank(sharded: Any, coordinate: Sequence[int]) -> Spans:
    spans = [[range(size)] for size in sharded.shape]
    counts = sharded.device_mesh.shape
    for placement, count, index in zip(sharded.placements, counts, coordinate, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            # A strided shard takes its share of each fused projection, such as gate and up.
            factor = getattr(placement, "split_factor", 1)
            blocks = [_chunk(spans[dim], factor, block) for block in range(factor)]
            spans[dim] = [span for block in blocks for span in _chunk(block, count, index)]
    return spans


def _rectangles(spans: Spans) -> list[tuple[tuple[range, ...], tuple[range, ...]]]:
    """Returns the position of each rectangle of a shard in the whole weight and in the shard."""
    bounds = [pairwise(accumulate(map(len, axis), initial=0)) for axis in spans]
    local = [[range(start, end) for start, end in axis] for axis in bounds]
    return list(zip(product(*spans), product(*local), strict=True))


def _starts(region: Sequence[range]) -> tuple[int, ...]:
    return tuple(span.start for span in region)


def format_of_shards(format: Format, columns: Sequence[int], has_empty_shard: bool) -> Format:
    """Returns a format that all shards can use, or raises if these cuts allow none.

    `columns` lists the first input column of every rank's shard, so all ranks raise or none does.
    """
    if has_empty_shard:
        raise ValueError("a process would get none of it. Use fewer, or leave it float with `skip`")
    try:
        return format_for_cuts(format, columns)
    except ValueError as error:
        remedy = "without a permutation" if format.permutation else "with group_size='row'"
        remedy = "to a named format, with group_size='row'" if format.rotation else remedy
        raise ValueError(
            f"{error}. Use another number of processes, do not shard this layer, or quantize it "
            f"{remedy}"
        ) from None


def float_shard(whole: Tensor, sharded: Any) -> Tensor:
    """Returns this rank's shard of `whole`, placed like the DTensor `sharded`."""
    for dim, axis in enumerate(_spans_of_rank(sharded, sharded.device_mesh.get_coordinate())):
        if axis != [range(whole.shape[dim])]:
            kept = [whole.narrow(dim, span.start, len(span)) for span in axis or [range(0)]]
            whole = torch.cat(kept, dim)
    return whole


def quantized_shard(
    whole: StoredWeight, sharded: Any, dtype: torch.dtype, device: torch.device
) -> QuantizedTensor:
    """Packs this rank's shard of `whole`. Only that shard is read, so `whole` may be an mmap."""
    mesh = sharded.device_mesh
    coordinates = product(*map(range, mesh.shape))
    everyone = [_spans_of_rank(sharded, coordinate) for coordinate in coordinates]
    columns = [span.start for spans in everyone for span in spans[whole.input_axis]]
    format = format_of_shards(whole.format, columns, not all(map(all, everyone)))
    spans = _spans_of_rank(sharded, mesh.get_coordinate())
    pieces = [Piece(_starts(here), cut(whole, there, format)) for there, here in _rectangles(spans)]
    shard = join(pieces, [sum(map(len, axis)) for axis in spans])
    packed = QuantizedTensor._from_stored(shard.to(device), dtype)
    return packed._alias(whole_group_size=whole.format.group_size)


def _gather(sharded: Any) -> Tensor | None:
    """Returns the whole tensor on the mesh's first rank, and None on the others."""
    mesh, local = sharded.device_mesh, sharded._local_tensor
    coordinate = mesh.get_coordinate()
    if isinstance(local, TrainableWeight):
        master = sharded.from_local(
            local._viewed(local._master).detach(),
            mesh,
            sharded.placements,
            shape=sharded.shape,
            stride=sharded.stride(),
        ).full_tensor()
        return None if any(coordinate) else local._frozen(master).cpu()
    if not is_quantized(sharded):
        floats = sharded.detach().full_tensor()
        return None if any(coordinate) else floats.cpu()
    split = [dim for dim, placement in enumerate(sharded.placements) if hasattr(placement, "dim")]
    if any(index for dim, index in enumerate(coordinate) if dim not in split):
        return None  # This rank only has a replica of another rank's shard.
    shard, pieces = local._stored().to("cpu"), []
    for there, here in _rectangles(_spans_of_rank(sharded, coordinate)):
        piece = cut(shard, here, shard.format)
        # Clone the parts, because pickling a view would send its whole underlying storage.
        compact = {name: part.clone() for name, part in piece.components.items()}
        pieces.append(Piece(_starts(there), piece._replace(components=compact)))
    for dim in split:
        received: Any = None if coordinate[dim] else [None] * mesh.size(dim)
        dist.gather_object(pieces, received, group=mesh.get_group(dim), group_dst=0)
        if received is None:
            return None
        pieces = [piece for each in received for piece in each]
    whole = join(pieces, sharded.shape)
    if size := local._spec.whole_group_size:
        whole = restore_groups(whole, size)
    return QuantizedTensor._from_stored(whole, sharded.dtype, REFERENCE)  # It never computes.


def gather_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gathers whole tensors on the first rank, and returns {} elsewhere. All ranks must call it.

    A trainable weight comes back in the form that is stored, without its master.
    """
    wholes: dict[int, Tensor | None] = {}
    errors = []
    for name, tensor in state.items():
        if id(tensor) in wholes or not (is_sharded(tensor) or isinstance(tensor, TrainableWeight)):
            continue
        try:
            with naming(name):
                whole = tensor._frozen() if isinstance(tensor, TrainableWeight) else _gather(tensor)
        except ValueError as error:
            errors.append(error)  # Raising now would leave the other ranks waiting.
            continue
        if whole is not None and isinstance(tensor, nn.Parameter):
            whole = nn.Parameter(whole, requires_grad=False)
        wholes[id(tensor)] = whole
    if errors:
        raise errors[0]
    found = {key: whole for key, whole in wholes.items() if whole is not None}
    if len(found) < len(wholes):
        return {}
    return {name: found.get(id(tensor), tensor) for name, tensor in state.items()}
