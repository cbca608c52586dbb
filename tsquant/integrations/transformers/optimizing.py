"""Turns the native attention and compiled blocks on and off."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tsquant.errors import warn
from tsquant.integrations.transformers import attention
from tsquant.integrations.transformers.blocks import CompiledBlock
from tsquant.integrations.transformers.programs import Programs

# Set on a model whose attention was "sdpa" before.
_SWITCHED = "_tsquant_switched_attention"


def _outermost(module: nn.Module, kind: type, names: set[str]) -> Iterator[Any]:
    if isinstance(module, kind) or type(module).__name__ in names:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, kind, names)


def _optimize(model: PreTrainedModel) -> None:
    name = type(model).__name__
    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        model.set_attn_implementation({"": attention.NAME})
        setattr(model, _SWITCHED, True)
    if not model.can_generate() or model.config.is_encoder_decoder:
        warn(f"{name} runs without compilation, because it is not a causal language model.")
        return
    names, programs = set(model._no_split_modules or ()), Programs()
    parts = model.get_decoder().children()
    blocks = [b for part in parts for b in _outermost(part, GradientCheckpointingLayer, names)]
    if not blocks:
        warn(f"{name} runs without compilation, because it declares no repeated blocks.")
    for block in blocks:
        block._compiled_call_impl = CompiledBlock(block, programs)


def optimize(root: nn.Module) -> None:
    if not (models := list(_outermost(root, PreTrainedModel, set()))):
        raise TypeError(
            f"optimize_ takes a Transformers model, and {type(root).__name__} holds none; "
            "use torch.compile for other modules"
        )
    for model in models:
        _optimize(model)


def undo_optimization(root: nn.Module) -> None:
    module: Any
    for module in root.modules():
        if isinstance(module._compiled_call_impl, CompiledBlock):
            del module._compiled_call_impl
        if (
            vars(module).pop(_SWITCHED, False)
            and module.config._attn_implementation == attention.NAME
        ):
            module.set_attn_implementation({"": "sdpa"})
