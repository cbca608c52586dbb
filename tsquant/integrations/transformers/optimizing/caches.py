"""Lets a compiled block write to one layer of a Transformers KV cache in place.

The cache keeps its classes. A dynamic layer's keys become the front of a larger buffer, so that
a new token does not copy all earlier ones.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from transformers import cache_utils as stock

from tsquant.runtime.inputs import Input
from tsquant.runtime.recording import Recording
from tsquant.runtime.state import Uncompilable

_CACHES = (stock.Cache, stock.DynamicCache, stock.StaticCache)
_LEAST_SPARE_TOKENS, _MOST_SPARE_TOKENS = 128, 1024
# This maps a dynamic layer to the keys and values it was last given, and their spare capacity.
_ROOMS: WeakKeyDictionary[Any, tuple[ref[Tensor], ref[Tensor], int]] = WeakKeyDictionary()


class Use(NamedTuple):
    """The layer that a block updates, with empty keys and values that show shape and dtype."""

    layer: int
    keys: Tensor
    values: Tensor


class _Proxy:
    """A wrapper that passes `isinstance` checks for the class of the cache inside it."""

    _cache: Any

    def __init__(self, cache: Any, **fields: Any) -> None:
        vars(self).update(fields, _cache=cache)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)

    def __len__(self) -> int:
        return len(self._cache)


class Spy(_Proxy):
    """Wraps the cache during an eager call, and records how the block uses the cache."""

    def __init__(self, cache: Any, recording: Recording, hidden: Tensor) -> None:
        super().__init__(cache, _recording=recording, _sizes=hidden.shape[:2], _faults=[])
        vars(self).update(_use=None, slot=None, why_no_slot=None)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *rest: Any, **more: Any) -> Any:
        with self._recording.paused():
            if self._use or any(t.ndim != 4 or t.shape[::2] != self._sizes for t in (keys, values)):
                self._faults.append("it does not add one key and one value for each token")
            else:
                self._note(Use(layer_idx, *(each[:1, :, :0].clone() for each in (keys, values))))
            result = self._cache.update(keys, values, layer_idx, *rest, **more)
        if self.slot and result[0].shape != self.slot.tensors[0].shape:
            self._faults.append("its cache does not give the expected keys")
        self._recording.note("update", keys, values, result)
        return result

    def _note(self, use: Use) -> None:
        try:
            vars(self).update(_use=use, slot=reserve(self._cache, use, *self._sizes))
        except Uncompilable as cause:
            vars(self).update(_use=use, why_no_slot=str(cause))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._cache, name)
        self._faults.append(f"it uses `{name}` of the cache")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._faults.append(f"it sets `{name}` of the cache")
        setattr(self._cache, name, value)

    def found_use(self) -> Use | None:
        if self._faults:
            raise Uncompilable(self._faults[0])
        return self._use


class StandIn(_Proxy):
    """Replaces the cache during tracing, and writes into the tensors of a `Slot`."""

    tensors: list[Tensor]

    def update(
        self, keys: Tensor, values: Tensor, *rest: Any, **more: Any
    ) -> tuple[Tensor, Tensor]:
        all_keys, all_values, *filled = self.tensors
        start = filled[0] if filled else all_keys.shape[2] - keys.shape[2]
        places = torch.arange(keys.shape[2], device="cpu") + start
        all_keys[:, :, places], all_values[:, :, places] = keys, values
        return all_keys, all_values


def _require_match(held: Tensor, like: Tensor, batch: int) -> None:
    if (*held.shape[:2], held.shape[3], held.dtype) != (
        batch,
        like.shape[1],
        like.shape[3],
        like.dtype,
    ):
        raise Uncompilable("the cache was filled with another batch size, dtype or model")


def _with_room(held: Tensor | None, like: Tensor, batch: int, room: int) -> Tensor:
    """Returns a copy of `held` at the front of a buffer with `room` for more tokens."""
    kept = 0 if held is None or not held.numel() else held.shape[2]
    buffer = like.new_empty(batch, like.shape[1], kept + room, like.shape[3])
    if held is not None and kept:
        _require_match(held, like, batch)
        buffer[:, :, :kept] = held
    buffer[:, :, kept:] = 0  # Saving the cache would otherwise write uninitialized memory.
    return buffer[:, :, :kept]


def _extended(held: Tensor, tokens: int) -> Tensor:
    batch, heads, length, width = held.shape
    return held.as_strided((batch, heads, length + tokens, width), held.stride())


class GrowingSlot:
    """Space for new tokens in a dynamic cache layer. `tensors` are all its keys and values."""

    def __init__(self, layer: Any, use: Use, batch: int, tokens: int) -> None:
        keys, values, last = layer.keys, layer.values, _ROOMS.get(layer)
        # If the layer's tensors were replaced, as by a crop, the old buffer may still be in use.
        is_ours = (
            last is not None and keys is not None and last[0]() is keys and last[1]() is values
        )
        room = last[2] if last and is_ours and keys.shape[0] == batch else 0
        # Keep one token spare: a view of a whole buffer is contiguous, so it needs another graph.
        if room <= tokens:
            # Grow by a quarter, unless the tensors were replaced, as beam search does every step.
            spare = max(_LEAST_SPARE_TOKENS, layer.get_seq_length() // 4)
            room = tokens + (1 if last and not is_ours else min(spare, _MOST_SPARE_TOKENS))
            keys = _with_room(keys, use.keys, batch, room)
            values = _with_room(values, use.values, batch, room)
        self.tensors = self.strided = [_extended(keys, tokens), _extended(values, tokens)]
        self._layer, self._room, self._tokens = layer, room, tokens

    def inputs(self) -> list[Input]:
        return [Input(each, (0, 2), (0, 1)) for each in self.tensors]

    def commit(self) -> None:
        layer, (keys, values) = self._layer, self.tensors
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        if layer.is_sliding:
            layer.cumulative_length += self._tokens
            if keys.shape[2] >= layer.sliding_window:
                keys, values = (each[:, :, 1 - layer.sliding_window :] for each in self.tensors)
        layer.keys, layer.values = keys, values
        _ROOMS[layer] = (ref(keys), ref(values), self._room - self._tokens)


class StaticSlot:
    """Space for new tokens in a static cache layer."""

    strided = ()

    def __init__(self, layer: Any, use: Use, batch: int, tokens: int) -> None:
        if not layer.is_initialized:
            layer.lazy_initialization(*(each.expand(batch, -1, -1, -1) for each in use[1:]))
        if int(layer.cumulative_length) + tokens > layer.max_cache_len:
            raise Uncompilable("the static cache is full")
        _require_match(layer.keys, use.keys, batch)
        if not (layer.keys.is_contiguous() and layer.values.is_contiguous()):
            raise Uncompilable("the static cache is not contiguous")
        self.tensors, self._tokens = [layer.keys, layer.values, layer.cumulative_length], tokens

    def inputs(self) -> list[Input]:
        return [Input(each, (0, 2)) for each in self.tensors]

    def commit(self) -> None:
        self.tensors[2].add_(self._tokens)


Slot = GrowingSlot | StaticSlot
_SLOTS: dict[type, type[Slot]] = {
    stock.DynamicLayer: GrowingSlot,
    stock.DynamicSlidingWindowLayer: GrowingSlot,
    stock.StaticLayer: StaticSlot,
}


def require_usable(cache: Any) -> None:
    if type(cache) not in _CACHES or cache.offloading:
        raise Uncompilable(f"its cache is a {type(cache).__name__}, or is offloaded")


def reserve(cache: Any, use: Use, batch: int, tokens: int) -> Slot:
    """Makes space for new tokens. The cache's contents change only when the slot is committed."""
    while len(cache.layers) <= use.layer and cache.layer_class_to_replicate:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[use.layer]
    if (kind := _SLOTS.get(type(layer))) is None:
        raise Uncompilable(f"its cache has a {type(layer).__name__}")
    if getattr(layer, "record_past", False):
        raise Uncompilable("its cache records the past of a sliding window")
    return kind(layer, use, batch, tokens)
