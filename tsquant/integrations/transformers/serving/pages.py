"""Lets a step of continuous batching be replayed as a whole.

Transformers passes the model its paged cache, which also holds the scheduler's state. That changes
in every step, so no recording would fit twice. Here the model gets only the tensors that it needs.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache_allocators

from tsquant.runtime.chain import Chain

_KINDS = (
    cache_allocators.FullAttentionCacheAllocator,
    cache_allocators.SlidingAttentionCacheAllocator,
)


def _without_scheduling(allocator: Any) -> Any:
    """Returns an allocator that has only what its `update` reads."""
    bare = object.__new__(type(allocator))
    names = ("_kv_token_views", "sentinel_index", "index")
    vars(bare).update(
        {name: getattr(allocator, name) for name in names if hasattr(allocator, name)}
    )
    return bare


class _Pages:
    """A paged cache, with the places that one step writes and reads."""

    def __init__(
        self, allocators: dict[int, Any], reads: list[Tensor], writes: list[Tensor]
    ) -> None:
        self._allocators, self._reads, self._writes = allocators, reads, writes

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        allocator = self._allocators[layer]
        places = self._reads[allocator.index], self._writes[allocator.index]
        by_token = (each[0].transpose(0, 1) for each in (keys, values))
        return [each.transpose(0, 1)[None] for each in allocator.update(*by_token, layer, *places)]


def _as_boolean(mask: Any) -> Any:
    """Turns additive masks into boolean ones, with which attention skips other requests' keys."""
    return {k: _as_boolean(v) for k, v in mask.items()} if isinstance(mask, dict) else mask == 0


def replay_steps(model: Any, processor: Any) -> None:
    """Changes how a batch processor calls the model, if its cache and attention allow that."""
    by_layer, runner = processor.cache.layer_to_allocator, processor.model_runner
    if model.config._attn_implementation != "sdpa" or any(
        type(x) not in _KINDS for x in by_layer.values()
    ):
        return
    bare = {id(each): _without_scheduling(each) for each in by_layer.values()}
    allocators = {layer: bare[id(each)] for layer, each in by_layer.items()}
    chain, run_step = Chain(model), runner._forward_process_and_sample

    def forward(**batch: Any) -> Any:
        names = [name for name in ("input_ids", "position_ids", "logits_to_keep") if name in batch]
        return chain.call_unlinked(
            **{name: batch[name].to(torch.int64) for name in names},
            attention_mask=_as_boolean(batch["attention_mask"]),
            cache=_Pages(allocators, batch["read_index"], batch["write_index"]),
            use_cache=False,
        )

    runner._forward_process_and_sample = lambda _, *others: run_step(forward, *others)
