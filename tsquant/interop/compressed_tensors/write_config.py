"""Builds the `quantization_config` of an export, which gives each layer its scheme."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tsquant.formats import Format
from tsquant.interop.compressed_tensors.target import standard_name
from tsquant.interop.compressed_tensors.vllm_layers import vllm_target
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Place, find_weights, role_of

# Transformers recognizes the experts' scheme by the word "experts" in its pattern.
_EXPERTS = r"re:.*\.experts\.\d+\..*"


def layout_of(format: Format) -> str:
    """Returns compressed-tensors' name for the way in which it stores `format`."""
    if name := standard_name(format):
        return f"{name}-pack-quantized" if format.bits == 4 else f"{name}-quantized"
    if format.element == "e4m3":
        return "float-quantized"
    return "int-quantized" if format.activations == "int8" else "pack-quantized"


def _scheme(format: Format) -> dict[str, Any]:
    kind = {"num_bits": format.bits, "type": "int" if format.element == "int" else "float"}
    weights = kind | {"symmetric": not format.zero_point, "dynamic": False, "strategy": "channel"}
    if format.group_size != "row":
        strategy = "tensor_group" if format.outer_scale else "group"
        weights |= {"strategy": strategy, "group_size": format.group_size}
    if standard_name(format):
        is_power = format.scale_type == "e8m0"
        weights["scale_dtype"] = str(torch.uint8 if is_power else torch.float8_e4m3fn)
    activations = None
    if format.activations in ("int8", "fp8"):
        activations = kind | {"symmetric": True, "dynamic": True, "strategy": "token"}
    return {"format": layout_of(format), "weights": weights, "input_activations": activations}


def _module_names(place: Place, keys: Mapping[str, str]) -> list[str]:
    """Returns a module's current name, for Transformers, and its other names, for vLLM."""
    key = keys.get(place.name, place.name)
    names = place.module_name, key.rpartition(".")[0], vllm_target(place)
    return [name for name in dict.fromkeys(names) if name]


def _groups(model: nn.Module, keys: Mapping[str, str]) -> list[dict[str, Any]]:
    layers: dict[str, list[str]] = {}
    experts: set[str] = set()
    heads: list[str] = []  # vLLM's output head is not a Linear, so it must be named.
    for weight in find_weights(model):
        if isinstance(value := weight.value, QuantizedTensor):
            scheme = json.dumps(_scheme(value.format))
            if value.ndim == 3:
                experts.add(scheme)
            else:
                names = _module_names(weight.places[0], keys)
                layers.setdefault(scheme, []).extend(names)
                heads += names if role_of(weight).is_head else ()
    if len(schemes := layers.keys() | experts) == 1:
        return [json.loads(schemes.pop()) | {"targets": ["Linear", *heads]}]
    targets = [*layers.items(), *((scheme, [_EXPERTS]) for scheme in experts)]
    return [json.loads(scheme) | {"targets": names} for scheme, names in targets]


def _ignored(model: nn.Module, keys: Mapping[str, str]) -> list[str]:
    layers, experts = [], []
    for weight in find_weights(model):
        if isinstance(weight.value, QuantizedTensor):
            continue
        if weight.value.ndim == 3 and role_of(weight).is_known:
            experts.append(rf"re:{re.escape(weight.places[0].module_name)}(\..*)?$")
        elif weight.value.ndim == 2:
            for place in weight.places:
                # vLLM and SGLang treat a router as a linear layer, whatever its class.
                if place.leaf == "weight" and not isinstance(place.module, nn.Embedding):
                    layers += _module_names(place, keys)
    return layers + list(dict.fromkeys(experts))


def quantization_config(model: nn.Module, keys: Mapping[str, str]) -> dict[str, Any]:
    """Returns the config. `keys` maps each name in the model to its key in the export."""
    groups = _groups(model, keys)
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _ignored(model, keys),
    }
