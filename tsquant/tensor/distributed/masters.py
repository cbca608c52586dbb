"""FSDP's all-gather hooks for a trainable weight, which gather its master and then round it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.trainable import TrainableWeight


@implements(Hook.TRAINING_PRE_ALL_GATHER)
def _pre_all_gather(shard: TrainableWeight, count: int, shape: Sequence[int]) -> Any:
    """Sends the master in its own dtype, since a narrower one would round to other codes."""
    if shard.shape[1:] != tuple(shape[1:]):
        raise ValueError("a trainable quantized weight can be sharded only along axis 0")
    master = shard._viewed(shard._master)
    if missing := -(-shape[0] // count) - len(master):
        master = F.pad(master, (0, 0) * (master.ndim - 1) + (0, missing))
    return (master,), shape[0]


@implements(Hook.TRAINING_POST_ALL_GATHER)
def _post_all_gather(
    shard: TrainableWeight, outputs: Sequence[Tensor], length: int, dtype: torch.dtype, out: Any
) -> Any:
    """Returns the whole weight and the tensors that FSDP is to free. Later calls refill `out`."""
    if out is not None:
        # FSDP has refilled the master in place, and has hidden that from its version counter.
        for name, part in out._scales.items():
            part.copy_(shard._scales[name])
        out._cache.weight._take_parts(out._round(out._master))
        return None
    master = outputs[0][:length]
    scales = {name: part.to(master.device) for name, part in shard._scales.items()}
    spec = shard._spec._replace(dtype=dtype, is_shard=False, views=())
    whole = shard._wrap(master, scales, spec)
    return whole, tuple(whole._rounded()._parts.values())
