"""Reads torchao's settings, live or as JSON, and maps its activation quantization to ours."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch

from tsquant.errors import warn_once
from tsquant.formats import Activations

Fields = Mapping[str, Any]

_MODES: dict[str, Activations] = {"Int8Tensor": "int8", "Float8Tensor": "fp8"}
_PER_TENSOR = "per-tensor scales"
# Under these settings, torchao rounds to 8 bits as tsquant does.
_REPRODUCED = {"mapping_type": "SYMMETRIC", "float8_dtype": "float8_e4m3fn", "reduce_range": False}
KERNEL_OPTIONS = {"mm_config", "kernel_preference", "is_swizzled_scales", "use_triton_kernel"}


def is_from_torchao(value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "torchao" for kind in type(value).__mro__)


def plain(value: Any) -> Any:
    """Converts a dtype or an enum to its name, and a dataclass to a dict with a "type" key."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if dataclasses.is_dataclass(value):
        own = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        value = {"_type": type(value).__name__, "_data": own}
    if isinstance(value, dict) and "_type" in value:
        if not isinstance(data := value.get("_data"), dict):
            return data
        return {name: plain(each) for name, each in data.items()} | {"type": value["_type"]}
    return value


def is_per_token(granularity: Fields) -> bool:
    return granularity["type"] in ("PerRow", "PerToken") and granularity.get("dim", -1) == -1


def _differences(class_name: str, fields: Fields) -> Iterator[str]:
    """Names each way in which the tensor's rounding is not symmetric, 8-bit and per token."""
    if fields.get("activation_quantization"):
        yield f"asymmetric rounding, activation_quantization={fields['activation_quantization']!r}"
    if not (rounding := fields.get("act_quant_kwargs")):
        return
    if class_name not in _MODES:
        yield f"per-group {class_name.removesuffix('Tensor')} rounding"
    for name in ("act_quant_scale", "act_per_tensor_scale"):
        if fields.get(name) is not None:
            yield f"static scales, {name}"
    for name, value in rounding.items():
        if name == "granularity":
            if not is_per_token(value):
                yield _PER_TENSOR if value["type"] == "PerTensor" else f"granularity={value}"
        elif (name, value) == ("mapping_type", "ASYMMETRIC"):
            yield "asymmetric rounding, mapping_type='ASYMMETRIC'"
        elif name not in {"type", *KERNEL_OPTIONS} and value not in (None, _REPRODUCED.get(name)):
            yield f"{name}={value!r}"


def activations_of(class_name: str, fields: Fields) -> Activations:
    """Returns the nearest activation mode, and warns of each difference from torchao's."""
    differences = list(_differences(class_name, fields))
    mode: Activations = "auto"
    if fields.get("activation_dtype") == "float8_e4m3fn":
        mode = "fp8"
    elif fields.get("act_quant_kwargs") and differences in ([], [_PER_TENSOR]):
        mode = _MODES[class_name]
    if differences:
        message = (
            f"torchao rounds the inputs of this {class_name} in a way that tsquant lacks "
            f"({'; '.join(differences)}). Its weights stay the same, and it gets "
            f'activations="{mode}", which rounds less.'
        )
        warn_once(message, message)
    return mode
