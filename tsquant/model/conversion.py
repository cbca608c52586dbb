"""Dequantizes a model in place, and keeps its modules in step with their weights."""

from typing import Any

import torch
from torch import nn

from tsquant.model.display import update_label
from tsquant.model.hooks import set_load_hook
from tsquant.tensor import QuantizedTensor, TrainableWeight
from tsquant.tensor.distributed.dtensor import is_quantized, local_tensor, refuse_shards
from tsquant.tensor.ops.unfreezing import make_float
from tsquant.tensor.quantized import Name
from tsquant.weights import find_weights

_USED_NESTED_TENSOR = "_tsquant_used_nested_tensor"


def has_quantized_weights(model: nn.Module) -> bool:
    return any(map(is_quantized, model.parameters()))


def memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    return sum(local_tensor(tensor).nbytes for tensor in tensors)


def _keep_trained_modules_float(
    model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Makes PEFT's copy of a module float before `load_state_dict` gives it its trained floats.

    PEFT does not unfreeze the copy if it loads an adapter for inference.
    """
    trained = {key for key in state if ".modules_to_save." in key and not is_quantized(state[key])}
    for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if name in trained and isinstance(weight, QuantizedTensor):
            make_float(weight)


def update_modules(model: nn.Module) -> None:
    """Updates the weights' names and the modules' labels and flags, after weights were replaced."""
    holders: set[nn.Module] = set()  # These modules have a quantized weight, at any depth.
    for weight in find_weights(model):
        for place in weight.places:
            tensor = local_tensor(getattr(place.module, place.leaf))
            if isinstance(tensor, QuantizedTensor | TrainableWeight):
                tensor._spec = tensor._spec._replace(name=Name(weight.name))
                holders.update(module for _, module in place.lineage)
    set_load_hook(model, _keep_trained_modules_float, is_wanted=model in holders)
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
            if isinstance(weight.value, QuantizedTensor | TrainableWeight):
                weight.assign(weight.value.dequantize(), requires_grad=True)
    update_modules(model)
