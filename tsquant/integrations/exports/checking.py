"""What every export refuses."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tsquant.model.conversion import has_quantized_weights
from tsquant.model.targets import Obstacle, Target
from tsquant.model.weights import Weight, find_weights
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.sharding import restore_shards


def require_exportable(model: nn.Module, target: Target, tokenizer: Any) -> None:
    if isinstance(model, nn.Module) and any(hasattr(m, "base_layer") for m in model.modules()):
        raise ValueError(
            "the model has adapters, which an export does not hold. Merge them into the float "
            "model and quantize that, or export the base model and serve the adapters beside it."
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"export needs a Transformers model, not {type(model).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a Transformers tokenizer, not {tokenizer!r}")
    target.check_model(model)
    restore_shards(model)
    if not has_quantized_weights(model):
        raise ValueError(
            f"no weight of this model is quantized; quantize it with {target.option} first"
        )
    formats = {}
    for weight in find_weights(model):
        value = weight.value
        if value.is_meta:
            raise ValueError(f"{weight.name} is offloaded or has no values; load the whole model")
        if isinstance(value, QuantizedTensor):
            target.require(weight, value.format)
            formats[weight] = value.format
        elif type(value) is not nn.Parameter:
            raise ValueError(
                f"{weight.name} is a {type(value).__name__}, which cannot be exported; "
                "save the model, and load it in one process"
            )
    target.check_together(model, formats)


def exactly(scales: Tensor, dtype: torch.dtype, weight: Weight, target: Target) -> Tensor:
    """`scales` in the type that the export's readers use, unless that would round them."""
    cast = scales.to(dtype)
    if changed := int((cast.to(scales.dtype) != scales).sum()):
        value = weight.value
        assert isinstance(value, QuantizedTensor)
        reason = f"its readers take scales as {dtype}, which would change {changed:,} of them"
        if target.name == "compressed-tensors" and dtype != torch.float32:
            reason += " (but none if the model is loaded in float32)"
        raise target.refusal(weight, value.format, Obstacle(reason))
    return cast
