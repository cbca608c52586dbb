"""Gives a model's quantized weights float masters to train, and takes them away again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tsquant.errors import naming, warn
from tsquant.model.conversion import update_modules
from tsquant.model.selection import WeightPlan
from tsquant.tensor import QuantizedTensor, TrainableWeight
from tsquant.tensor.distributed.dtensor import local_tensor, reshard
from tsquant.weights import Weight, find_weights


def has_masters(model: nn.Module) -> bool:
    return any(isinstance(local_tensor(each), TrainableWeight) for each in model.parameters())


def refuse_masters(model: nn.Module, action: str) -> None:
    if has_masters(model):
        raise ValueError(
            f"{action} is for weights that no longer change, and this model's are trainable. "
            "Call tsquant.quantize_(model) first, which drops the masters."
        )


def trainable_weights(model: nn.Module) -> Iterator[tuple[Weight, TrainableWeight]]:
    """Yields each trainable weight that is not sharded, with its tensor."""
    for weight in find_weights(model):
        if isinstance(value := weight.value, TrainableWeight):
            yield weight, value


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Replaces each trainable weight by its stored form, and puts the same parameter back after."""
    reshard(model)
    masters = list(trainable_weights(model)) if isinstance(model, nn.Module) else []
    try:
        for weight, value in masters:
            with naming(weight.name):
                weight.assign(value._frozen(), requires_grad=False)
        yield
    finally:
        for weight, value in masters:
            for place in weight.places:
                setattr(place.module, place.leaf, value)


def drop_masters(model: nn.Module, weights: Sequence[Weight]) -> None:
    """Ends the training of any of `weights`. They keep the values that the forward pass used."""
    results = {}
    with torch.inference_mode(False):
        for weight in weights:
            if isinstance(value := weight.value, TrainableWeight):
                with naming(weight.name):
                    results[weight] = value._frozen()
        for weight, result in results.items():
            weight.assign(result, requires_grad=False)
    update_modules(model)


def restore_masters(model: nn.Module, weights: Sequence[Weight]) -> None:
    """Makes each trainable one of `weights` a float parameter with its master's values."""
    for weight in weights:
        if isinstance(value := weight.value, TrainableWeight):
            weight.assign(value._master.to(value.dtype), value.requires_grad)
    update_modules(model)


def add_masters(model: nn.Module, weights: Sequence[Weight], originals: dict[str, Tensor]) -> None:
    """Makes any quantized one of `weights` trainable.

    `originals` has the float parameters that were just quantized, by name. It is emptied.
    """
    with torch.inference_mode(False):
        for weight in weights:
            if isinstance(value := weight.value, QuantizedTensor):
                original = originals.pop(weight.name, None)
                trainable = TrainableWeight._from_quantized(value, original)
                weight.assign(trainable, original is None or original.requires_grad)
                if not value.is_meta and not trainable._master.any():
                    warn(
                        f"{weight.name} is all zeros, so its scales leave it no room to train. "
                        "Keep it float with `skip`."
                    )
    update_modules(model)


def count_settled(model: nn.Module, chosen: Sequence[WeightPlan]) -> int:
    """Counts the quantized weights for which `chosen` asks for no other format."""
    asked = {plan.weight.name: plan.format for plan in chosen if not plan.is_budgeted}
    return sum(
        isinstance(value := weight.value, QuantizedTensor)
        and asked.get(weight.name, value.format) == value.format
        for weight in find_weights(model)
    )
