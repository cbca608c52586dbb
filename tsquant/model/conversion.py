"""Replaces a model's weights in place."""

import torch
from torch import nn

from tsquant.model.display import update_labels
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import is_quantized, local_tensor, refuse_shards
from tsquant.tensor.quantized import Name
from tsquant.weights import find_weights

_USED_NESTED_TENSOR = "_tsquant_used_nested_tensor"


def has_quantized_weights(model: nn.Module) -> bool:
    return any(map(is_quantized, model.parameters()))


def update_modules(model: nn.Module) -> None:
    """Brings a model's names, labels and switches up to date with which weights are quantized."""
    for name, parameter in model.named_parameters():
        if isinstance(weight := local_tensor(parameter), QuantizedTensor):
            weight._spec = weight._spec._replace(name=Name(name))
    update_labels(model)
    for module in model.modules():
        # An old pickle of an encoder lacks the switch, which torch takes to mean that it is off.
        if not (isinstance(module, nn.TransformerEncoder) and hasattr(module, "use_nested_tensor")):
            continue
        # An encoder would ask only its first layer before it hands nested tensors to them all.
        if not has_quantized_weights(module):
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
