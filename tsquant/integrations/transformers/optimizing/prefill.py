"""Feeds a long prompt to a language model in chunks, so that working memory stays small.

In one call, the activations grow with the prompt's length, and a mask with its square.
Transformers' `prefill_chunk_size` takes no embeddings, and in older versions no earlier cache.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

CHUNK_TOKENS = 1024
_PROMPTS = ("input_ids", "inputs_embeds")
_CACHES = ("cache", "past_key_values")
_OTHERS = ("position_ids", "attention_mask", "logits_to_keep", "use_cache", "return_dict")


def _is_empty(value: Any) -> bool:
    """Returns whether a value is an empty dict, as the images of a prompt of only text are."""
    return type(value) is dict and not value


def _sees_later_tokens(module: nn.Module) -> bool:
    """Returns whether a module's result for a token may depend on what follows that token."""
    # These rotary embeddings change their frequencies with the length of the whole input.
    rope = str(getattr(module, "rope_type", ""))
    configured = getattr(getattr(module, "config", None), "is_causal", True)
    is_causal = getattr(module, "is_causal", True) and configured
    return "dynamic" in rope or "longrope" in rope or not is_causal


def _only_appends(layer: Any) -> bool:
    """Returns whether a cache's layer holds only keys and values, or shares those of another."""
    is_plain = isinstance(layer, DynamicLayer) and not hasattr(layer, "conv_states")
    return is_plain or type(layer).__name__ == "DummyLayer"


def _can_split(model: Any, inputs: dict[str, Any], cache: Any, length: int) -> bool:
    mask = inputs.get("attention_mask")
    return (
        inputs.keys() <= {*_PROMPTS, *_CACHES, *_OTHERS}
        and inputs.get("use_cache") is True
        and "position_ids" in inputs  # Without them, a model may take each call for the whole text.
        and type(kept := inputs.get("logits_to_keep")) is int
        and 0 < kept <= CHUNK_TOKENS // 2
        and type(cache) is DynamicCache
        and all(map(_only_appends, cache.layers))
        and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
        and (mask is None or mask.shape[1] == cache.get_seq_length() + length)
        and not any(map(_sees_later_tokens, model.get_decoder().modules()))
    )


def call_in_chunks(call: Callable[..., Any], model: Any, kwargs: dict[str, Any]) -> Any:
    """Returns `call(**kwargs)`. A long prompt takes several calls, if they give the same result."""
    inputs = {
        name: value for name, value in kwargs.items() if value is not None and not _is_empty(value)
    }
    name = next((name for name in _PROMPTS if name in inputs), None)
    cache = next((inputs[name] for name in _CACHES if name in inputs), None)
    length = inputs[name].shape[1] if name else 0
    if length <= CHUNK_TOKENS or not name or not _can_split(model, inputs, cache, length):
        return call(**kwargs)
    count = math.ceil(length / CHUNK_TOKENS)
    for start, end in pairwise(length * index // count for index in range(count + 1)):
        chunk = {name: inputs[name][:, start:end]}
        chunk["position_ids"] = inputs["position_ids"][..., start:end]
        if (mask := inputs.get("attention_mask")) is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - length + end]
        outputs = call(**kwargs | chunk)
    return outputs
