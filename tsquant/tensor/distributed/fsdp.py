"""FSDP's all-gather hooks, which send a quantized weight's bytes and never its floats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Format, StoredWeight, component_specs, stored_nbytes
from tsquant.formats.slicing import DISAGREEMENT, Piece, join
from tsquant.kernels.cpu.descriptor import PANEL_ROWS
from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.quantized import QuantizedTensor, Spec

# All shards have one codebook (`levels`). The first shard's column energies represent the whole.
_UNCHECKED_PARTS = ("levels", "energies")


class _Plan(NamedTuple):
    """The metadata that the hook before the all-gather passes to the hook after it."""

    spec: Spec  # The spec as sent, since an offloaded shard is packed for another kernel.
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]

    @property
    def shard_length(self) -> int:
        return -(-self.shape[0] // self.count)

    @property
    def is_even(self) -> bool:
        return self.shape[0] % self.count == 0

    @property
    def joins_as_packed(self) -> bool:
        """Says whether concatenating the packed shards gives the packed whole."""
        # No kernel interleaves more rows than a CPU panel does.
        has_whole_panels = not self.spec.transposed and self.shard_length % PANEL_ROWS == 0
        # With one rank, FSDP passes on only the first of several inputs.
        return self.count > 1 and self.is_even and (self.spec.stacked or has_whole_panels)


class _Padded(NamedTuple):
    """The bytes of an uneven shard. They report the padded float shard's shape to FSDP."""

    data: Tensor
    shape: torch.Size

    def size(self) -> torch.Size:
        return self.shape

    def view(self, *shape: int) -> Tensor:
        return self.data.view(*shape)


@implements(Hook.FSDP_PRE_ALL_GATHER)
def _pre_all_gather(shard: QuantizedTensor, count: int, shape: Sequence[int]) -> tuple[Any, _Plan]:
    """Returns the packed parts to send or, if those cannot be joined, the stored bytes."""
    plan = _Plan(shard._spec, tuple(shape), count)
    if plan.joins_as_packed:
        return tuple(part.contiguous() for part in shard._parts.values()), plan
    stored, largest = shard._stored(), (plan.shard_length, *shape[1:])
    names = component_specs(stored.format, stored.oriented(largest))
    data = torch.cat([stored.components[name].flatten().view(torch.uint8) for name in names])
    length = stored_nbytes(stored.format, stored.oriented(largest))
    if plan.is_even:
        return (data,), plan
    length += -length % math.prod(shape[1:])
    return (_Padded(F.pad(data, (0, length - len(data))), torch.Size(largest)),), plan


def _shared_parts(format: Format) -> set[str]:
    """Returns the names of the parts that are replicated when a matrix is sharded by rows."""
    specs = component_specs(format, (1, 1))
    return {*_UNCHECKED_PARTS, *(name for name, spec in specs.items() if spec.axes[0] is None)}


def _joined_parts(outputs: Sequence[Tensor], plan: _Plan) -> dict[str, Tensor]:
    parts = dict(zip(plan.spec.part_names, outputs, strict=True))
    for name in () if plan.spec.stacked else parts.keys() & _shared_parts(plan.spec.format):
        copies = parts[name].unflatten(0, (plan.count, -1))
        if name not in _UNCHECKED_PARTS and (copies != copies[0]).any():
            raise ValueError(DISAGREEMENT.format(name))
        parts[name] = copies[0]
    return parts


def _joined_components(data: Tensor, plan: _Plan) -> StoredWeight:
    pieces = []
    for rank, rest in enumerate(data.view(plan.count, -1)):
        start = rank * plan.shard_length
        shape = (min(plan.shard_length, plan.shape[0] - start), *plan.shape[1:])
        shard = StoredWeight({}, plan.spec.format, shape, plan.spec.transposed)
        for name, spec in component_specs(shard.format, shard.oriented(shape)).items():
            size = math.prod(spec.shape) * spec.dtype.itemsize
            part, rest = rest[:size], rest[size:]
            aligned = part.clone() if spec.dtype.itemsize > 1 else part
            shard.components[name] = aligned.view(spec.dtype).view(spec.shape)
        pieces.append(Piece((start, *[0] * len(shape[1:])), shard))
    return join(pieces, plan.shape)


@implements(Hook.FSDP_POST_ALL_GATHER)
def _post_all_gather(
    shard: QuantizedTensor, outputs: Sequence[Tensor], plan: _Plan, dtype: torch.dtype, out: Any
) -> Any:
    """Returns the whole weight and the tensors that FSDP is to free. Later calls refill `out`."""
    if plan.joins_as_packed:
        # The parts are views of FSDP's own buffers, which it frees and refills in place.
        rows = plan.spec.rows if plan.spec.stacked else plan.shape[0]
        spec = plan.spec._replace(rows=rows, dtype=dtype, read_only=True, whole_group_size=None)
        return shard._wrap(_joined_parts(outputs, plan), spec, plan.shape), ()
    with torch.inference_mode(False):  # A later training step may refill this weight.
        whole = shard._from_stored(_joined_components(outputs[0], plan), dtype)
    if out is not None:
        getattr(out, "_local_tensor", out)._take_parts(whole)
    return whole._alias(read_only=True, name=plan.spec.name), tuple(whole._parts.values())
