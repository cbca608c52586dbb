"""Replaces a model's weights in place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tsquant.algorithms import require_finite, require_scale_type
from tsquant.errors import naming, warn
from tsquant.model.display import update_labels
from tsquant.model.options import Options
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress
from tsquant.model.selection import Decision, Filter, select
from tsquant.model.weights import Weight, find_weights
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.quantized import Name
from tsquant.tensor.sharding import is_quantized, local_tensor, refuse_shards

_USED_NESTED_TENSOR = "_tsquant_used_nested_tensor"


class Rounded(NamedTuple):
    value: QuantizedTensor
    note: str | None = None  # What the report says about how it was rounded.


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


def plan_quantization(
    model: nn.Module,
    options: Options,
    filter_fn: Filter | None,
    expected: int = 0,
    asks_for_format: bool = True,
) -> list[Decision]:
    """Finds every error that the options or the weights can cause, before anything changes.

    It warns if more than the `expected` number of weights are quantized already, unless the caller
    asks for no format and there is nothing left to quantize.
    """
    decisions = select(model, find_weights(model), options, filter_fn)
    pending = [d for d in decisions if not isinstance(d.weight.value, QuantizedTensor)]
    for weight, format, *_, target in pending:
        with naming(weight.name):
            if format:
                require_finite(weight.value.detach())
            if format and target:
                require_scale_type(weight.value.detach(), format)
    is_request = asks_for_format or any(decision.format for decision in pending)
    if is_request and (done := len(decisions) - len(pending)) > expected:
        warn(
            f"{done} of the weights are already quantized, and keep their format. To change it, "
            "start again from the float model: rounding twice adds up both errors."
        )
    return pending


def quantize_weights(
    model: nn.Module, decisions: Sequence[Decision], prepared: Mapping[Weight, Rounded] = {}
) -> None:
    """One weight at a time, so memory never grows by much and an interrupted model still runs."""
    total = sum(d.weight.value.numel() for d in decisions if d.format and d.weight not in prepared)
    try:
        with showing_progress("Quantizing", total, total < QUICK_ELEMENTS) as advance:
            for decision in decisions:
                weight, reason = decision.weight, decision.reason
                if decision.format:
                    quantized, reason = prepared.get(weight) or Rounded(
                        decision.round(weight.value)
                    )
                    weight.assign(quantized, requires_grad=False)
                    advance(quantized.numel())
                weight.note_reason(reason)
    finally:
        update_modules(model)


def dequantize_weights(model: nn.Module) -> None:
    refuse_shards(model, "dequantizing")
    # The new weights must be trainable later, wherever this is called.
    with torch.inference_mode(False), torch.no_grad():
        for weight in find_weights(model):
            weight.note_reason(None)
            if isinstance(weight.value, QuantizedTensor):
                weight.assign(weight.value.dequantize(), requires_grad=True)
    update_modules(model)
