"""Makes a language model use a quantized KV cache, in `generate` and in a direct call.

Its decoder gets the attention kernel, and a hook that quantizes the cache which a call brings.
"""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from transformers import Cache, DynamicCache, PreTrainedModel

from tsquant.integrations.transformers import attention
from tsquant.integrations.transformers.quantized_cache import QuantizedLayer, quantize_cache_


class CacheHook:
    """Runs before the decoder's `forward`, and remembers the attention that the decoder had."""

    def __init__(self, decoder: Any, format: str) -> None:
        self.format, self.former_attention = format, decoder.config._attn_implementation
        # Transformers has renamed this argument.
        parameters = inspect.signature(decoder.forward).parameters
        self.argument = "cache" if "cache" in parameters else "past_key_values"

    def __call__(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if decoder.training and torch.is_grad_enabled():
            return None
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
        if cache is None:
            use_cache = kwargs.get("use_cache")
            if not (
                getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache
            ):
                return None
            cache = DynamicCache(config=decoder.config)
            kwargs = {name: value for name, value in kwargs.items() if name != "past_key_values"}
            kwargs[self.argument] = cache
        quantize_cache_(cache, self.format)
        return args, kwargs


def forget_quantized_cache(root: nn.Module) -> list[tuple[Any, str]]:
    """Gives all decoders a float cache and their attention back. Returns the formats they had."""
    formats = []
    for module in root.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, CacheHook):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
                if module.config._attn_implementation == attention.NAME:
                    module.config._attn_implementation_internal = hook.former_attention
                formats.append((module, hook.format))
    return formats


def _install(decoder: Any, format: str) -> None:
    decoder.register_forward_pre_hook(CacheHook(decoder, format), with_kwargs=True)
    decoder.config._attn_implementation_internal = attention.NAME


def _decoder_of(model: PreTrainedModel) -> Any:
    if model.config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    if not model.can_generate():
        raise ValueError("it is not a causal language model")
    if places := {p.device.type for p in model.parameters()} - {"cpu"}:
        raise ValueError(f"it is on {min(places)}, and only a CPU has a kernel for such a cache")
    if not isinstance(decoder := model.get_decoder(), PreTrainedModel):
        raise ValueError("its decoder is not a Transformers model")
    return decoder


@torch.no_grad()
def _try_two_steps(model: PreTrainedModel) -> None:
    """Raises unless the model fills a quantized cache, and gives that straight to attention."""
    ids = torch.ones(1, 2, dtype=torch.long, device="cpu")
    with ExitStack() as stack:
        stack.enter_context(BaseTorchFunctionMode())  # Under any mode, a call is not recorded.
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        outputs = model(input_ids=ids, use_cache=True, return_dict=True)
        caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        layers = [layer for cache in caches.values() for layer in getattr(cache, "layers", ())]
        if not any(isinstance(x, QuantizedLayer) and x.get_seq_length() for x in layers):
            raise ValueError("it keeps no keys and values in a DynamicCache")
        model(input_ids=ids[:, :1], use_cache=True, **caches)


def use_quantized_cache(root: nn.Module, models: list[PreTrainedModel], format: str) -> None:
    """Sets up the language models within `root`. If one is refused, nothing changes."""
    before, subject = forget_quantized_cache(root), root
    try:
        if not models:
            raise ValueError("it is not a Transformers model")
        for subject in [model for model in models if model.can_generate()] or models:
            _install(_decoder_of(subject), format)
            _try_two_steps(subject)
    except BaseException as error:
        forget_quantized_cache(root)
        for decoder, former in before:
            _install(decoder, former)
        if not isinstance(error, Exception):
            raise
        # The model's own code may raise anything when it meets a cache that is not float.
        raise ValueError(
            f"{type(subject).__name__} cannot take kv_cache={format!r}: {error}"
        ) from error
