"""The layers of a quantized KV cache, which take the place of a `DynamicCache`'s own.

A layer's `keys` and `values` are int32 tensors of `[batch, heads, tokens, words]`, with one
quantized row for each token and head. So the inherited methods crop, reorder and copy them.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from tsquant.integrations.transformers.attention import QuantizedHeads, quantize_heads


class QuantizedLayer(DynamicLayer):
    """Quantizes new keys and values, and returns all that it holds without expanding them."""

    key_bits: int
    value_bits: int
    # This is subtracted from every key. It shifts a query's scores alike, which softmax ignores.
    key_offset: Tensor | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = super().update(*self.quantize(key_states, value_states), *args, **kwargs)
        return (
            QuantizedHeads(keys, self.key_bits, key_states, self.key_offset is not None),
            QuantizedHeads(values, self.value_bits, value_states),
        )

    def quantize(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys = keys if self.key_offset is None else keys - self.key_offset
        return quantize_heads(keys, self.key_bits), quantize_heads(values, self.value_bits)


class Int8Layer(QuantizedLayer):
    key_bits = value_bits = 8


class Int4Layer(QuantizedLayer):
    # An error in a key passes through the softmax's exponential, so keys get one more bit.
    key_bits, value_bits = 5, 4


class Int8SlidingWindowLayer(Int8Layer, DynamicSlidingWindowLayer):
    pass


class Int4SlidingWindowLayer(Int4Layer, DynamicSlidingWindowLayer):
    pass


# For each format, the class that replaces each of Transformers'.
LAYERS: dict[str, dict[type, type[QuantizedLayer]]] = {
    "int8": {DynamicLayer: Int8Layer, DynamicSlidingWindowLayer: Int8SlidingWindowLayer},
    "int4": {DynamicLayer: Int4Layer, DynamicSlidingWindowLayer: Int4SlidingWindowLayer},
}


def key_offset(layer: Any) -> Tensor | None:
    """Returns the constant part of a float layer's keys, if it outweighs the rest in some head.

    A large bias gives such a part. It would set each key's scale, and leave few codes for the rest.
    """
    keys = getattr(layer, "keys", None)
    if type(layer) not in LAYERS["int8"] or keys is None or keys.ndim != 4 or keys.shape[2] < 16:
        return None
    keys = keys.float()
    mean, variance = keys.mean((0, 2), keepdim=True), keys.var((0, 2), keepdim=True)
    offset = mean * (mean.square() > 4 * variance)
    rest = (keys - offset).square().mean((0, 2), keepdim=True).sum(3)
    return offset if (offset.square().sum(3) > 3 * rest).any() else None


def _quantized(layer: Any, format: str, offset: Tensor | None) -> Any:
    if isinstance(layer, QuantizedLayer) or not isinstance(layer, CacheLayerMixin):
        return layer  # The second kind, such as a convolution's state, holds no keys.
    if type(layer) not in LAYERS[format]:
        raise ValueError(
            f"kv_cache={format!r} cannot quantize a {type(layer).__name__}, but only the layers of "
            "an ordinary DynamicCache"
        )
    new = object.__new__(LAYERS[format][type(layer)])
    vars(new).update(vars(layer), key_offset=offset)
    if layer.keys is not None and layer.values is not None and layer.keys.ndim == 4:
        if not layer.keys.is_floating_point():
            raise ValueError(
                "a quantized KV cache cannot be rebuilt from its tensors; use deepcopy"
            )
        new.keys, new.values = new.quantize(layer.keys, layer.values)
    else:
        new.is_initialized = False
    return new


def quantize_cache_(cache: Cache, format: str, key_offsets: Sequence[Tensor | None]) -> None:
    """Quantizes a cache's float layers in place, with any tokens that they hold."""
    layers = list(cache.layers)
    if cache.layer_class_to_replicate is DynamicLayer:  # Such a cache adds its layers on first use.
        layers += (DynamicLayer() for _ in key_offsets[len(layers) :])
    if not all(isinstance(layer, QuantizedLayer) for layer in layers):
        pairs = zip_longest(layers, key_offsets[: len(layers)])
        cache.layers[:] = [_quantized(layer, format, offset) for layer, offset in pairs]
