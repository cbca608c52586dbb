"""Prepares a model for quantizing, by converting torchao's tensors and splitting tied weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tsquant.errors import naming
from tsquant.integrations.torchao.selection import Selection
from tsquant.interop.huggingface import declare_untied
from tsquant.interop.torchao.settings import is_from_torchao
from tsquant.interop.torchao.tensors import convert
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Place, find_weights

Change = tuple[Sequence[Place], nn.Parameter]

_FIELD_LISTS = ("tensor_data_names", "tensor_attribute_names")


def _converted(tensor: Any) -> QuantizedTensor:
    kind = type(tensor).__name__
    if kind == "Int4TilePackedTo4dTensor" and torch.version.hip:
        raise ValueError(f"torchao's {kind} cannot be converted from ROCm's layout")
    lists = (prefix + each for each in _FIELD_LISTS for prefix in ("", "optional_"))
    fields = {name: getattr(tensor, name) for each in lists for name in getattr(tensor, each, ())}
    stored = convert(kind, fields)
    if stored.shape != tensor.shape:
        raise ValueError(f"this {kind} is a transposed view; pass the weight that it came from")
    return QuantizedTensor._from_stored(stored, tensor.dtype)


def _split_ties(model: nn.Module, selection: Selection) -> Iterator[Change]:
    """Unties weights whose modules are quantized differently, such as a head and an embedding."""
    for weight in find_weights(model):
        groups: dict[str, list[Place]] = {}
        for place in weight.places:
            groups.setdefault(selection.fate_of(place), []).append(place)
        if (value := weight.value).ndim > 1 and type(value) is nn.Parameter:
            for places in list(groups.values())[1:]:
                yield places, nn.Parameter(value.detach().clone(), value.requires_grad)


def _conversions(model: nn.Module) -> Iterator[Change]:
    for weight in find_weights(model):
        if is_from_torchao(weight.value):
            with naming(weight.name):
                parameter = nn.Parameter(_converted(weight.value), requires_grad=False)
            yield weight.places, parameter


def _forget_broken_ties(model: Any) -> None:
    """Removes untied weights from Transformers' list, so that it does not tie them again."""
    ties = getattr(model, "all_tied_weights_keys", {})
    for target, source in list(ties.items()):
        if model.get_parameter(target) is not model.get_parameter(source):
            del ties[target]
            declare_untied(model.config)


@contextmanager
def adopting(model: nn.Module, selection: Selection | None) -> Iterator[int]:
    """Converts torchao's tensors, yields their number, and undoes everything after an error.

    With a `selection`, it also unties the weights that torchao would untie.
    """
    changes = list(_conversions(model))
    count = len(changes)
    changes += _split_ties(model, selection) if selection else ()
    old = [(place, getattr(place.module, place.leaf)) for places, _ in changes for place in places]
    try:
        for places, parameter in changes:
            for place in places:
                setattr(place.module, place.leaf, parameter)
        yield count
    except BaseException:
        for place, parameter in old:
            setattr(place.module, place.leaf, parameter)
        raise
    for place, _ in old:
        vars(place.module).pop("extra_repr", None)  # torchao patched this to show its tensor.
    for module in model.modules() if old else ():
        _forget_broken_ties(module)
