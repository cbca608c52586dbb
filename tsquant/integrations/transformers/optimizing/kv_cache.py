"""Makes a language model use a quantized KV cache, in `generate` and in a direct call.

Its decoder gets the attention kernel, and a hook that quantizes the cache which a call brings.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from transformers import Cache, DynamicCache, PreTrainedModel

from tsquant.integrations.transformers import attention
from tsquant.integrations.transformers.quantized_cache import (
    QuantizedLayer,
    key_offset,
    quantize_cache_,
)
from tsquant.integrations.transformers.traits import longest_input

# The offsets of keys are measured on this many tokens, at positions spread up to the second number.
_PROBE_TOKENS, _PROBE_CONTEXT = 32, 1 << 13


class CacheHook:
    """Runs before the decoder's `forward`, and remembers the attention that the decoder had."""

    def __init__(self, decoder: Any, format: str, key_offsets: list[Tensor | None]) -> None:
        """`key_offsets` has an entry for each layer of the cache."""
        self.format, self.key_offsets = format, key_offsets
        self.former_attention = decoder.config._attn_implementation
        self.parameters = list(inspect.signature(decoder.forward).parameters)
        # Transformers has renamed this argument.
        self.argument = "cache" if "cache" in self.parameters else "past_key_values"

    def install(self, decoder: Any) -> None:
        decoder.register_forward_pre_hook(self, with_kwargs=True)
        decoder.config._attn_implementation_internal = attention.NAME

    def __call__(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if decoder.training and torch.is_grad_enabled():
            return None
        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        if (cache := next((x for x in named.values() if isinstance(x, Cache)), None)) is not None:
            return quantize_cache_(cache, self.format, self.key_offsets)
        use_cache = named.get("use_cache")
        if not (getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache):
            return None
        quantize_cache_(cache := DynamicCache(config=decoder.config), self.format, self.key_offsets)
        named.pop("past_key_values", None)
        return (), named | {self.argument: cache}


def forget_quantized_cache(root: nn.Module) -> list[tuple[Any, CacheHook]]:
    """Gives all decoders a float cache and their attention back. Returns their hooks."""
    hooks = []
    module: Any
    for module in root.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, CacheHook):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
                if module.config._attn_implementation == attention.NAME:
                    module.config._attn_implementation_internal = hook.former_attention
                hooks.append((module, hook))
    return hooks


def _restore(root: nn.Module, hooks: list[tuple[Any, CacheHook]]) -> None:
    """Puts back the hooks that `forget_quantized_cache` returned, in place of any newer ones."""
    forget_quantized_cache(root)
    for decoder, hook in hooks:
        hook.install(decoder)


def _decoder_of(model: Any) -> Any:
    if model.config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    if not model.can_generate():
        raise ValueError("it is not a causal language model")
    if places := {p.device.type for p in model.parameters()} - {"cpu"}:
        raise ValueError(f"it is on {min(places)}, and only a CPU has a kernel for such a cache")
    # Transformers itself reads "hybrid" as a dynamic cache.
    if (kind := model.generation_config.cache_implementation) not in (None, "dynamic", "hybrid"):
        raise ValueError(f"its generation_config.cache_implementation is {kind!r}; set it to None")
    if not isinstance(decoder := model.get_decoder(), PreTrainedModel):
        raise ValueError("its decoder is not a Transformers model")
    return decoder


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Runs the model in eval mode, without gradients, and without recording it."""
    with ExitStack() as stack, torch.no_grad(), BaseTorchFunctionMode():  # Any mode stops a replay.
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def _caches_after(model: Any, ids: Tensor, **inputs: Any) -> dict[str, Any]:
    outputs = model(input_ids=ids, use_cache=True, return_dict=True, **inputs)
    return {name: value for name, value in outputs.items() if isinstance(value, Cache)}


def _layers(caches: dict[str, Any]) -> list[Any]:
    return [layer for cache in caches.values() for layer in getattr(cache, "layers", ())]


def _measure_key_offsets(model: Any) -> list[Tensor | None]:
    """Runs the model on arbitrary tokens, with a float cache."""
    count, context = longest_input(model, _PROBE_TOKENS), longest_input(model, _PROBE_CONTEXT)
    steps = torch.arange(count, device="cpu")[None]
    # Special tokens, such as those that stand for an image, are mostly at the vocabulary's end.
    ids = steps * (model.config.get_text_config().vocab_size // 2) // count
    inputs = {"attention_mask": torch.ones_like(ids)}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = steps * (context // count)
    return list(map(key_offset, _layers(_caches_after(model, ids, **inputs))))


def _try_two_steps(model: Any) -> None:
    """Raises unless the model fills a quantized cache, and gives that straight to attention."""
    caches = _caches_after(model, ids := torch.ones(1, 2, dtype=torch.long, device="cpu"))
    if not any(isinstance(x, QuantizedLayer) and x.get_seq_length() for x in _layers(caches)):
        raise ValueError("it keeps no keys and values in a DynamicCache")
    _caches_after(model, ids[:, :1], **caches)


def _set_up(model: PreTrainedModel, format: str) -> None:
    decoder = _decoder_of(model)
    with _probing(model):
        (hook := CacheHook(decoder, format, _measure_key_offsets(model))).install(decoder)
        try:
            _try_two_steps(model)
        except attention.ShiftedKeysError:
            hook.key_offsets = [None] * len(hook.key_offsets)
            _try_two_steps(model)


def use_quantized_cache(root: nn.Module, models: list[PreTrainedModel], format: str) -> None:
    """Sets up the language models within `root`. If one is refused, nothing changes."""
    before, subject = forget_quantized_cache(root), root
    try:
        if not models:
            raise ValueError("it is not a Transformers model")
        for subject in [model for model in models if model.can_generate()] or models:
            _set_up(subject, format)
    except BaseException as error:
        _restore(root, before)
        if not isinstance(error, Exception):
            raise
        # The model's own code may raise anything when it meets a cache that is not float.
        raise ValueError(
            f"{type(subject).__name__} cannot take kv_cache={format!r}: {error}"
        ) from error


@contextmanager
def preferring_int8_cache(model: PreTrainedModel) -> Iterator[None]:
    """Gives a model an int8 cache for a while. One that cannot take it keeps a float cache."""
    before = forget_quantized_cache(model)
    try:
        with suppress(ValueError):
            use_quantized_cache(model, [model], "int8")
        yield
    finally:
        _restore(model, before)
