"""Reads the quantized layers of other libraries' checkpoints, without those libraries.

A source is a module with a `find_layers`, and a row of `_SOURCES`.
"""

from collections.abc import Callable
from functools import partial

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.interop import awq, bitsandbytes
from tsquant.interop.compressed_tensors import reader as compressed_tensors
from tsquant.interop.compressed_tensors.limits import CompressedTensors
from tsquant.interop.fusing import gather_rows
from tsquant.interop.gguf.limits import Gguf
from tsquant.interop.gptq import reader as gptq
from tsquant.interop.reading import Found, Layer, Place, Settings
from tsquant.interop.target import Obstacle, Target
from tsquant.interop.torchao import reader as torchao

__all__ = [
    "TARGETS",
    "Layer",
    "Obstacle",
    "Place",
    "Target",
    "find_layers",
    "find_target",
    "gather_rows",
]

TARGETS: dict[str, Target] = {target.name: target for target in (Gguf(), CompressedTensors())}


def find_target(option: str, name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{option}={name!r} is not valid; use {' or '.join(map(repr, TARGETS))}")
    return TARGETS[name]


_SOURCES: dict[str, Callable[[LazyTensors, Settings], Found]] = {
    "awq": awq.find_layers,
    "bitsandbytes": bitsandbytes.find_layers,
    "compressed-tensors": compressed_tensors.find_layers,
    "gptq": gptq.find_layers,
    "torchao": torchao.find_layers,
}


def find_layers(
    tensors: LazyTensors, settings: Settings, model_name: Callable[[str], str]
) -> Found:
    """`settings` is the `quantization_config`. `model_name` renames a key as Transformers does."""
    # Early bitsandbytes checkpoints name no method.
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if not isinstance(method, str) or method not in _SOURCES:
        raise ValueError(
            f"it is already quantized by {method!r}, and only {', '.join(_SOURCES)} can be "
            "converted; start from the float model"
        )
    sources = _SOURCES | {"torchao": partial(torchao.find_layers, model_name=model_name)}
    found = sources[method](tensors, settings)
    if not found.layers:
        raise ValueError(f"its config names {method}, but it has no weight in that layout")
    return found
