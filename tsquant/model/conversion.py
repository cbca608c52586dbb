"""Dequantizes a model in place, and keeps its modules in step with their weights."""

import torch
from torch import nn

from tsquant.model.display import update_label
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import is_quantized, local_tensor, refuse_shards
from tsquant.tensor.quantized import Name
from tsquant.weights import find_weights

_USED_NESTED_TENSOR = "_tsquant_used_nested_tensor"


def has_quantized_weights(model: nn.Module) -> bool:
    return any(map(is_quantized, model.parameters()))


def update_modules(model: nn.Module) -> None:
    """Updates the weights' names and the modules' labels and flags, after weights were replaced."""
    holders: set[nn.Module] = set()  # These modules have a quantized weight, at any depth.
    for weight in find_weights(model):
        for place in weight.places:
            tensor = local_tensor(getattr(place.module, place.leaf))
            if isinstance(tensor, QuantizedTensor):
                tensor._spec = tensor._spec._replace(name=Name(weight.name))
                holders.update(module for _, module in place.lineage)
    for module in model.modules():
        update_label(module)
        # Quantized weights take no nested tensors, and an encoder checks only its first layer, so
        # turn `use_nested_tensor` off. An old pickle lacks the flag, which torch reads as off.
        if isinstance(module, nn.TransformerEncoder) and hasattr(module, "use_nested_tensor"):
            if module not in holders:
                module.use_nested_tensor |= vars(module).pop(_USED_NESTED_TENSOR, False)
            elif module.use_nested_tensor:
                vars(module).update({"use_nested_tensor": False, _USED_NESTED_TENSOR: True})


def dequantize_weights(model: nn.Module) -> None:
    refuse_shards(model, "dequantizing")
    # The new weights must be trainable later, wherever this is called.
    with torch.inference_mode(False), torch.no_grad():
        for weight in find_weights(model):
            weight.note_reason(None)
            if isinstance(weight.value, QuantizedTensor):
                weight.assign(weight.value.dequantize(), requires_grad=True)
    update_modules(model)
