"""Turns compiled generation on and off.

The submodules rely on private names of torch and Transformers, so only `optimize` imports them.
The other functions find them in `sys.modules`, and have nothing to do if they are absent.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tsquant.errors import warn
from tsquant.tensor.distributed.dtensor import refuse_shards


def _outermost(module: nn.Module, kind: type, names: set[str]) -> Iterator[Any]:
    if isinstance(module, kind) or type(module).__name__ in names:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, kind, names)


def _optimize(model: PreTrainedModel) -> None:
    from tsquant.integrations.transformers.optimizing import static

    name = type(model).__name__
    if not model.can_generate() or model.config.is_encoder_decoder:
        warn(f"{name} runs without compilation, because it is not a causal language model.")
        return
    if static.is_on_gpu(model):
        for block in _compiled_blocks(model):
            del block._compiled_call_impl
        static.use_static_cache(model)
        return
    from transformers.modeling_layers import GradientCheckpointingLayer

    from tsquant.integrations.transformers.optimizing.blocks import CompiledBlock, Programs

    static.forget_static_cache(model)
    names, programs = set(model._no_split_modules or ()), Programs(model)
    children = model.get_decoder().children()
    blocks = [b for child in children for b in _outermost(child, GradientCheckpointingLayer, names)]
    if not blocks:
        warn(f"{name} runs without compilation, because it declares no repeated blocks.")
    for block in blocks:
        if not isinstance(block._compiled_call_impl, CompiledBlock):
            block._compiled_call_impl = CompiledBlock(block, programs)


def optimize(root: nn.Module) -> None:
    """Sets up compiled generation for each Transformers model within `root`."""
    if not (models := list(_outermost(root, PreTrainedModel, set()))):
        raise TypeError(
            f"optimize_ takes a Transformers model, and {type(root).__name__} holds none; "
            "use torch.compile for other modules"
        )
    refuse_shards(root, "optimize_")
    release_weights(root)
    for model in models:
        try:
            _optimize(model)
        except (ImportError, AttributeError) as error:
            undo_optimization(model)
            warn(
                f"{type(model).__name__} runs without compilation, because this version of torch "
                f"or Transformers lacks something that optimize_ needs: {error}"
            )


def _compiled_blocks(root: nn.Module) -> list[Any]:
    if (blocks := sys.modules.get(f"{__name__}.blocks")) is None:
        return []
    kind = blocks.CompiledBlock
    return [m for m in root.modules() if isinstance(vars(m).get("_compiled_call_impl"), kind)]


def release_weights(root: nn.Module) -> None:
    """Drops cached references to weights, so that replaced ones are freed at once."""
    for block in _compiled_blocks(root):
        block._compiled_call_impl.release()


def undo_optimization(root: nn.Module) -> None:
    """Removes all that `optimize` has added to the modules within `root`."""
    for block in _compiled_blocks(root):
        del block._compiled_call_impl
    if static := sys.modules.get(f"{__name__}.static"):
        for module in root.modules():
            static.forget_static_cache(module)
