"""Turns `optimize_` on and off.

The runtime and the submodules rely on private names of torch and Transformers, so they are imported
only when needed. The other functions find them in `sys.modules`, and have nothing to do if they are
absent.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from tsquant.errors import warn
from tsquant.kernels import attention_kernel, cpu
from tsquant.model.training import refuse_masters
from tsquant.tensor.distributed.dtensor import refuse_shards

_KV_CACHES = ("int8", "int4")


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _optimize_for_gpu(root: nn.Module, models: list[PreTrainedModel]) -> None:
    from tsquant.integrations.transformers.optimizing import static

    _forget_cpu_path(root)
    for model in models:
        if model.can_generate() and not model.config.is_encoder_decoder:
            static.use_static_cache(model)
        else:
            name = type(model).__name__
            warn(f"{name} runs without compilation, because it is not a causal language model.")


def _optimize_for_cpu(root: nn.Module, kernel: cpu.CpuKernel) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.utils import output_capturing

    from tsquant.integrations.transformers.optimizing.generation import use_token_loop
    from tsquant.integrations.transformers.optimizing.kv_cache import CacheHook
    from tsquant.runtime.replayer import Library, install

    library = Library(
        # Transformers' hooks collect `output_hidden_states` and the like, within one call.
        is_idle_hook=lambda hook: (
            type(hook) is CacheHook
            or getattr(hook, "__module__", None) == output_capturing.__name__
        ),
        is_observing=lambda: bool(output_capturing._active_collector.get()),
        registries=[
            table
            for each in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
            for table in (each._global_mapping, each._local_mapping)
        ],
    )
    _forget_gpu_path(root)
    install(root, kernel, library)
    for module in root.modules():
        if isinstance(module, GenerationMixin):
            use_token_loop(module, _speed_up)


def set_kv_cache(root: nn.Module, kv_cache: str | None) -> None:
    """Gives the language models within `root` a quantized KV cache, or with None a float one."""
    if kv_cache not in (None, *_KV_CACHES):
        raise ValueError(f"kv_cache={kv_cache!r} is not one of 'int8', 'int4' and None")
    if kv_cache:
        from tsquant.integrations.transformers.optimizing.kv_cache import use_quantized_cache

        use_quantized_cache(root, list(_outermost_models(root)), str(kv_cache))
    elif module := sys.modules.get(f"{__name__}.kv_cache"):
        module.forget_quantized_cache(root)


def optimize(root: nn.Module, kv_cache: str | None = None) -> None:
    """Chooses the KV cache, and then speeds the model up."""
    refuse_shards(root, "optimize_")
    refuse_masters(root, "optimize_")
    set_kv_cache(root, kv_cache)
    _speed_up(root)


def _speed_up(root: nn.Module) -> None:
    """Sets up native replay on a CPU, or CUDA graphs for `generate` on a GPU."""
    name, models = type(root).__name__, list(_outermost_models(root))
    try:
        from tsquant.integrations.transformers.optimizing import static

        if on_gpu := list(filter(static.is_on_gpu, models)):
            _optimize_for_gpu(root, on_gpu)
        elif kernel := attention_kernel() or next(iter(cpu.KERNELS), None):
            _optimize_for_cpu(root, kernel)
        else:
            warn(f"{name} runs eagerly, because {cpu.UNAVAILABLE_BECAUSE}.")
    except (ImportError, AttributeError) as error:
        _forget_cpu_path(root)
        _forget_gpu_path(root)
        warn(
            f"{name} runs eagerly, because this version of torch or "
            f"Transformers lacks something that optimize_ needs: {error}"
        )


def _replayed_modules(root: nn.Module) -> list[Any]:
    if (replayer := sys.modules.get("tsquant.runtime.replayer")) is None:
        return []
    kind = replayer.Replayer
    return [m for m in root.modules() if isinstance(vars(m).get("_compiled_call_impl"), kind)]


def _forget_cpu_path(root: nn.Module) -> None:
    for module in _replayed_modules(root):
        module._compiled_call_impl.release()
        del module._compiled_call_impl
    if generation := sys.modules.get(f"{__name__}.generation"):
        for module in root.modules():
            generation.forget_token_loop(module)


def _forget_gpu_path(root: nn.Module) -> None:
    if static := sys.modules.get(f"{__name__}.static"):
        for module in root.modules():
            static.forget_static_cache(module)


def release_weights(root: nn.Module) -> None:
    """Drops cached references to weights, so that replaced ones are freed at once."""
    for module in _replayed_modules(root):
        module._compiled_call_impl.release()


def undo_optimization(root: nn.Module) -> None:
    """Removes all that `optimize` has added to the modules within `root`."""
    set_kv_cache(root, None)
    _forget_cpu_path(root)
    _forget_gpu_path(root)
