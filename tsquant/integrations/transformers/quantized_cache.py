"""The layers of a quantized KV cache, which take the place of a `DynamicCache`'s own.

A layer's `keys` and `values` are int32 tensors of `[batch, heads, tokens, words]`, with one
quantized row for each token and head. So the inherited methods crop, reorder and copy them.
"""

from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from tsquant.integrations.transformers.attention import QuantizedHeads, quantize_heads


class QuantizedLayer(DynamicLayer):
    """Quantizes new keys and values, and returns all that it holds without expanding them."""

    key_bits: int
    value_bits: int

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = super().update(*self.quantize(key_states, value_states), *args, **kwargs)
        return (
            QuantizedHeads(keys, self.key_bits, key_states),
            QuantizedHeads(values, self.value_bits, value_states),
        )

    def quantize(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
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


def _quantized(layer: Any, format: str) -> Any:
    if isinstance(layer, QuantizedLayer) or not isinstance(layer, CacheLayerMixin):
        return layer  # The second kind, such as a convolution's state, holds no keys.
    if type(layer) not in LAYERS[format]:
        raise ValueError(
            f"kv_cache={format!r} cannot quantize a {type(layer).__name__}, but only the layers of "
            "an ordinary DynamicCache"
        )
    new = object.__new__(LAYERS[format][type(layer)])
    vars(new).update(vars(layer))
    if layer.is_initialized and layer.keys.ndim == 4:
        new.keys, new.values = new.quantize(layer.keys, layer.values)
    else:
        new.is_initialized = False
    return new


def quantize_cache_(cache: Cache, format: str) -> None:
    """Quantizes a cache's float layers in place, with any tokens that they hold."""
    if not all(isinstance(layer, QuantizedLayer) for layer in cache.layers):
        cache.layers[:] = [_quantized(layer, format) for layer in cache.layers]
    if (kind := cache.layer_class_to_replicate) in LAYERS[format]:
        cache.layer_class_to_replicate = LAYERS[format][kind]
