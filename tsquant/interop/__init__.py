"""Reads and writes other libraries' quantized checkpoints, without rounding a weight again.

Each checkpoint format has a module, and a row of `_FORMATS` with its reader and export `Target`.
"""

from collections.abc import Callable

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.interop.awq import find_awq_layers
from tsquant.interop.bitsandbytes import find_bitsandbytes_layers
from tsquant.interop.compressed_tensors.reader import find_compressed_layers
from tsquant.interop.compressed_tensors.target import COMPRESSED_TENSORS
from tsquant.interop.fusing import gather_rows
from tsquant.interop.gguf.target import GGUF
from tsquant.interop.gptq.reader import find_gptq_layers
from tsquant.interop.reading import ForeignModel, Found, Layer, ModuleInfo, Settings
from tsquant.interop.target import Target
from tsquant.interop.torchao.reader import find_torchao_layers

__all__ = ["TARGETS", "Layer", "ModuleInfo", "Target", "find_layers", "find_target", "gather_rows"]

_FORMATS: dict[str, tuple[Callable[[ForeignModel], Found] | None, Target | None]] = {
    "gguf": (None, GGUF),
    "awq": (find_awq_layers, None),
    "bitsandbytes": (find_bitsandbytes_layers, None),
    "compressed-tensors": (find_compressed_layers, COMPRESSED_TENSORS),
    "gptq": (find_gptq_layers, None),
    "torchao": (find_torchao_layers, None),
}
_READERS = {name: reader for name, (reader, _) in _FORMATS.items() if reader}
TARGETS = {name: target for name, (_, target) in _FORMATS.items() if target}


def find_target(option: str, name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{option}={name!r} is not valid; use {' or '.join(map(repr, TARGETS))}")
    return TARGETS[name]


def find_layers(
    tensors: LazyTensors, settings: Settings, model_name: Callable[[str], str]
) -> Found:
    """Lists the quantized layers of a checkpoint. `ForeignModel` describes the arguments."""
    # Early bitsandbytes checkpoints name no method.
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if not isinstance(method, str) or method not in _READERS:
        raise ValueError(
            f"it is already quantized by {method!r}, and only {', '.join(_READERS)} can be "
            "converted; start from the float model"
        )
    found = _READERS[method](ForeignModel(tensors, settings, model_name))
    if not found.layers:
        raise ValueError(f"its config names {method}, but it has no weight in that layout")
    return found
