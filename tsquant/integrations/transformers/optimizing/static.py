"""On a GPU, gives `generate` a static cache, with which it decodes in CUDA graphs."""

import copy
import weakref
from functools import partial
from typing import Any

import torch
from transformers import Cache
from transformers.generation import GenerationMode

from tsquant.errors import warn_once

_LEAST_TOKENS = 256


def is_on_gpu(model: Any) -> bool:
    return model.device.type == "cuda"


def _obstacle(model: Any, config: Any, inputs: dict[str, Any], mode: GenerationMode) -> str | None:
    if not is_on_gpu(model):
        return "the model has left the GPU; call optimize_ again"
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        return "the model is offloaded"
    if not model._can_compile_fullgraph:
        return f"Transformers cannot compile {type(model).__name__} as one graph"
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) or config.is_assistant:
        return "only greedy search and sampling are compiled on a GPU"
    given = [each for each in inputs.values() if isinstance(each, Cache)]
    if any(not each.is_compileable for each in given) or config.use_cache is False:
        return "it needs a static cache"
    if config.cache_implementation not in (None, "static"):
        return f"it needs a static cache, and not a {config.cache_implementation} one"
    if config.return_dict_in_generate and not given and not config.cache_implementation:
        return 'a returned cache may have to grow; pass cache_implementation="static" if not'
    return None


class _Replacement:
    """Replaces one model's method, and refers to the model weakly."""

    method: str

    def __init__(self, model: Any) -> None:
        self._model: Any = weakref.ref(model)

    def _original(self) -> Any:
        return partial(getattr(type(self._model()), self.method), self._model())

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy or a pickle of the model the original method."""
        return partial, (self._original().func, self._model())


class _StepCompiler(_Replacement):
    method = "get_compiled_call"

    def __init__(self, model: Any) -> None:
        # This needs private names of torch, whose absence `optimize_` turns into a warning.
        from tsquant.integrations.transformers.optimizing.cuda_graphs import GraphedStep

        super().__init__(model)
        self._new_step = partial(GraphedStep, refusals=set())

    def __call__(self, compile_config: Any) -> Any:
        compiled, model = self._original()(compile_config), self._model()
        if compile_config is not None or not is_on_gpu(model):
            return compiled
        return self._new_step(model, compiled)


class _CachePreparer(_Replacement):
    method = "_prepare_cache_for_generation"

    def __call__(
        self, config: Any, inputs: dict[str, Any], mode: GenerationMode, batch: int, length: int
    ) -> Any:
        model, prepare = self._model(), self._original()
        if config.disable_compile:
            pass
        elif cause := _obstacle(model, config, inputs, mode):
            warn_once(cause, f"this call of generate runs without compilation, because {cause}.")
        elif not any(isinstance(each, Cache) for each in inputs.values()):
            (config := copy.copy(config)).cache_implementation = "static"
            # Rounding up to a power of two leaves few graphs to compile and to record.
            length = max(_LEAST_TOKENS, 1 << (length - 1).bit_length())
            result = prepare(config, inputs, mode, batch, length)
            if not config.return_dict_in_generate:
                self._reuse_memory(inputs, batch * config.num_return_sequences)
            return result
        return prepare(config, inputs, mode, batch, length)

    def _reuse_memory(self, inputs: dict[str, Any], batch: int) -> None:
        """Reuses the last cache's tensors, as new addresses would need a new CUDA graph."""
        model = self._model()
        for cache in (each for each in inputs.values() if isinstance(each, Cache)):
            lengths = [getattr(layer, "max_cache_len", None) for layer in cache.layers]
            kind = (batch, lengths, model.dtype, model.device, torch.is_inference_mode_enabled())
            # Threads may share the model, so pop the entry, and use it only if its cache is gone.
            last_kind, user, layers = vars(self).pop("_last", (None, None, None))
            if last_kind == kind and user() is None:
                cache.layers = layers
                cache.reset()
            self._last = kind, weakref.ref(cache), cache.layers


def use_static_cache(model: Any) -> None:
    for kind in (_CachePreparer, _StepCompiler):
        setattr(model, kind.method, kind(model))


def forget_static_cache(module: Any) -> None:
    if names := [name for name, value in vars(module).items() if isinstance(value, _Replacement)]:
        # Transformers sets the last two, and they cannot be pickled.
        for name in (*names, "_compiled_call", "_last_compile_config"):
            vars(module).pop(name, None)
