"""Turns compiled generation on and off."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tsquant.errors import warn
from tsquant.integrations.transformers.optimizing import static
from tsquant.integrations.transformers.optimizing.blocks import CompiledBlock
from tsquant.integrations.transformers.optimizing.programs import Programs
from tsquant.tensor.distributed.dtensor import refuse_shards


def _outermost(module: nn.Module, kind: type, names: set[str]) -> Iterator[Any]:
    if isinstance(module, kind) or type(module).__name__ in names:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, kind, names)


def _optimize(model: PreTrainedModel) -> None:
    name = type(model).__name__
    if not model.can_generate() or model.config.is_encoder_decoder:
        warn(f"{name} runs without compilation, because it is not a causal language model.")
        return
    if static.is_on_gpu(model):
        _forget_blocks(model)
        static.use_static_cache(model)
        return
    static.forget_static_cache(model)
    names, programs = set(model._no_split_modules or ()), Programs(model)
    parts = model.get_decoder().children()
    blocks = [b for part in parts for b in _outermost(part, GradientCheckpointingLayer, names)]
    if not blocks:
        warn(f"{name} runs without compilation, because it declares no repeated blocks.")
    for block in blocks:
        if not isinstance(block._compiled_call_impl, CompiledBlock):
            block._compiled_call_impl = CompiledBlock(block, programs)


def optimize(root: nn.Module) -> None:
    if not (models := list(_outermost(root, PreTrainedModel, set()))):
        raise TypeError(
            f"optimize_ takes a Transformers model, and {type(root).__name__} holds none; "
            "use torch.compile for other modules"
        )
    refuse_shards(root, "optimize_")
    release_weights(root)
    for model in models:
        _optimize(model)


def release_weights(root: nn.Module) -> None:
    """Or weights that are replaced would live until each block's next call."""
    for module in root.modules():
        if isinstance(module._compiled_call_impl, CompiledBlock):
            module._compiled_call_impl.release()


def _forget_blocks(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module._compiled_call_impl, CompiledBlock):
            del module._compiled_call_impl


def undo_optimization(root: nn.Module) -> None:
    _forget_blocks(root)
    for module in root.modules():
        static.forget_static_cache(module)
