"""Reads and writes other libraries' quantized checkpoints, without rounding a weight again.

Each checkpoint format has a module, and a row of `_READERS`, of `_WRITERS` or of both.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.interop.awq import find_awq_layers
from tsquant.interop.bitsandbytes import find_bitsandbytes_layers
from tsquant.interop.compressed_tensors.reader import find_compressed_layers
from tsquant.interop.compressed_tensors.target import COMPRESSED_TENSORS
from tsquant.interop.fp8 import find_fp8_layers
from tsquant.interop.fusing import gather_rows
from tsquant.interop.gguf.target import GGUF
from tsquant.interop.gptq.reader import find_gptq_layers
from tsquant.interop.mxfp4 import find_mxfp4_layers
from tsquant.interop.reading import ForeignModel, Found, Layer, ModuleInfo, Settings
from tsquant.interop.target import Target
from tsquant.interop.torchao.reader import find_torchao_layers

__all__ = ["TARGETS", "Layer", "ModuleInfo", "Target", "find_layers", "find_target", "gather_rows"]

_READERS: dict[str, Callable[[ForeignModel], Found]] = {
    "awq": find_awq_layers,
    "bitsandbytes": find_bitsandbytes_layers,
    "compressed-tensors": find_compressed_layers,
    "fp8": find_fp8_layers,
    "gptq": find_gptq_layers,
    "mxfp4": find_mxfp4_layers,
    "mxfp8": find_fp8_layers,
    "torchao": find_torchao_layers,
}
# A writer is imported by name when it is first used, since it may need an optional package.
_WRITERS: dict[Target, str] = {
    GGUF: "tsquant.interop.gguf.writer:write_gguf",
    COMPRESSED_TENSORS: "tsquant.interop.compressed_tensors.writer:write_compressed_tensors",
}
TARGETS = {target.name: target for target in _WRITERS}


def write_export(target: Target, model: Any, path: Path, tokenizer: Any) -> None:
    pkgutil.resolve_name(_WRITERS[target])(model, path, tokenizer)


def find_target(option: str, name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{option}={name!r} is not valid; use {' or '.join(map(repr, TARGETS))}")
    return TARGETS[name]


def find_layers(
    tensors: LazyTensors, settings: Settings, model_name: Callable[[str], str]
) -> Found:
    """Lists the quantized layers of a checkpoint. `ForeignModel` describes the arguments."""
    # Early bitsandbytes checkpoints name no method.
    is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if not isinstance(method, str) or method not in _READERS:
        raise ValueError(
            f"it is already quantized by {method!r}, and only {', '.join(_READERS)} can be "
            "converted; start from the float model"
        )
    found = _READERS[method](ForeignModel(tensors, settings, model_name))
    if not found.layers:
        raise ValueError(f"its config names {method}, but it has no weight in that layout")
    return found
