"""Transformers' rules for tied heads, and for stacking experts that are stored as layers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

# These models' float checkpoints store stacks, so Transformers has no rule for the layers that
# quantizers cut them into. In both, the gate's outputs come before those of the up projection.
_CUT_BY_QUANTIZERS = ("llama4_text", "qwen3_vl_moe_text")


def stacks_experts(converter: WeightConverter) -> bool:
    """Tells whether a converter stacks its tensors and then treats each expert separately."""
    first, *rest = converter.operations
    return (type(first) is loading.MergeModulelist and first.dim == 0) and all(
        (type(op) is loading.Concatenate and op.dim > 0)
        or (type(op) is loading.Transpose and min(op.dim0, op.dim1) > 0 and not op.check_dims)
        for op in rest
    )


def fusable_stacks(model: nn.Module) -> set[str]:
    """Returns the names of the weights that Transformers can stack from one layer per expert."""
    if not isinstance(model, PreTrainedModel):
        return set()
    converters = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
    undoing = [each.reverse_transform() for each in converters if stacks_experts(each)]
    stacks = (name for name, parameter in model.named_parameters() if parameter.ndim == 3)
    return {name for name in stacks if any(undo.rename_source_key(name)[1] for undo in undoing)}


def missing_converters(model: Any) -> list[WeightConverter]:
    """Returns the converters that stack quantized experts, where Transformers has none."""
    kind = model.config.get_text_config().model_type
    if kind not in _CUT_BY_QUANTIZERS:
        return []
    stack = loading.MergeModulelist()
    turn = [loading.Transpose(1, 2)] if kind == "llama4_text" else []
    halves = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    return [
        WeightConverter(halves, "experts.gate_up_proj", [stack, loading.Concatenate(1), *turn]),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [stack, *turn]),
    ]


def declare_untied(config: Any) -> None:
    """Marks the head as untied, so that `tie_weights` does not replace it with the embedding."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
