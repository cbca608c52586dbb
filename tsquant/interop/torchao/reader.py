"""Reads torchao's safetensors files, whose header describes each tensor's class and attributes."""

import json
from functools import partial

from tsquant.checkpoint import component_key
from tsquant.checkpoint.lazy import LazyTensors
from tsquant.formats import StoredWeight
from tsquant.interop.reading import ForeignModel, Found, Layer, ModuleInfo, Parts, Settings
from tsquant.interop.torchao.tensors import convert


def _convert(
    class_name: str, attributes: Settings, parts: Parts, module: ModuleInfo
) -> StoredWeight:
    return convert(class_name, {**attributes, **parts})


def _update_keys(tensors: LazyTensors) -> dict[str, list[str]]:
    """Renames torchao 0.14's "name:part" keys to today's, and returns each name's parts."""
    parts: dict[str, list[str]] = {}
    for key in [key for key in tensors if ":" in key]:
        name, _, part = key.rpartition(":")
        tensors.rename(key, name if part == "_data" else component_key(name, part))
        parts.setdefault(name, []).append(part)
    return parts


def _described_layers(source: ForeignModel, old_parts: dict[str, list[str]]) -> dict[str, Layer]:
    tensors, _, model_name = source
    # Transformers writes the header with the model's names, and then renames only the tensor keys.
    marked = [k.removesuffix("_qdata").rpartition("._") for k in tensors if k.endswith("_qdata")]
    stored = {model_name(f"{owner}.{leaf}"): f"{owner}.{leaf}" for owner, _, leaf in marked}
    layers = {}
    for described in json.loads(tensors.metadata["tensor_names"]):
        name, entry = stored.get(described, described), json.loads(tensors.metadata[described])
        if entry["_type"] != "Tensor":
            parts = old_parts.get(name) or entry["_tensor_data_names"]
            keys = {part: component_key(name, part) for part in parts}
            converter = partial(_convert, str(entry["_type"]), dict(entry["_data"]))
            layers[name] = Layer(keys, converter, has_model_shape=True)
    return layers


def find_torchao_layers(source: ForeignModel) -> Found:
    old_parts = _update_keys(source.tensors)
    try:
        layers = _described_layers(source, old_parts)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"its header lacks torchao's description of it ({error!r})") from None
    for name, layer in layers.items():
        if missing := [key for key in layer.keys.values() if key not in source.tensors]:
            raise ValueError(f"its header describes {name}, but {missing[0]} is missing")
    return Found(layers)
