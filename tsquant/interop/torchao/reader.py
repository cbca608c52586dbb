"""torchao's safetensors, whose header describes each tensor's class and attributes."""

import json
from collections.abc import Callable
from functools import partial

from tsquant.checkpoint import component_key
from tsquant.checkpoint.lazy import LazyTensors
from tsquant.formats import StoredWeight
from tsquant.interop.reading import Found, Layer, Parts, Place, Settings
from tsquant.interop.torchao.tensors import convert


def _convert(class_name: str, attributes: Settings, parts: Parts, place: Place) -> StoredWeight:
    return convert(class_name, {**attributes, **parts})


def _described_layers(tensors: LazyTensors, model_name: Callable[[str], str]) -> dict[str, Layer]:
    # Transformers writes the header under the model's names, and then renames the keys alone.
    marked = (
        key.removesuffix("_qdata").rpartition("._") for key in tensors if key.endswith("_qdata")
    )
    stored = {model_name(f"{owner}.{leaf}"): f"{owner}.{leaf}" for owner, _, leaf in marked}
    layers = {}
    for described in json.loads(tensors.metadata["tensor_names"]):
        name, entry = stored.get(described, described), json.loads(tensors.metadata[described])
        if entry["_type"] != "Tensor":
            keys = {part: component_key(name, part) for part in entry["_tensor_data_names"]}
            converter = partial(_convert, str(entry["_type"]), dict(entry["_data"]))
            layers[name] = Layer(keys, converter, has_model_shape=True)
    return layers


def find_layers(
    tensors: LazyTensors, settings: Settings, model_name: Callable[[str], str] = str
) -> Found:
    try:
        layers = _described_layers(tensors, model_name)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"its header lacks torchao's description of it ({error!r})") from None
    for name, layer in layers.items():
        if missing := [key for key in layer.keys.values() if key not in tensors]:
            raise ValueError(f"its header describes {name}, but {missing[0]} is missing")
    return Found(layers)
