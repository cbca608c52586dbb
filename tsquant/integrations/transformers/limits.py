"""Refuses a header or config whose counts or sizes are absurd, before they cost time or memory.

Transformers believes a config: it builds every layer, and fills each tensor that the files lack
with random values. So a model's size is compared with that of its files first.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tsquant.errors import CheckpointError
from tsquant.weights import group_ties

# A config's own code makes a list or dict with one entry for each of these.
_MOST_BY_FIELD = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks?)|(en|de)coder_layers|depths?"): 2**12,
    re.compile("attention_types|first_k_dense_replace"): 2**12,
    re.compile("num_labels"): 2**20,
}
_SMALL_HEADER_BYTES = 8 << 20
# A model has more parameters than its files have tensors if they are tied, or split on loading.
_PARAMETERS_PER_TENSOR, _SPARE_PARAMETERS = 8, 2**10
_SPARE_ELEMENTS = 2**27  # This leaves room for buffers that no file holds, such as causal masks.


class Extent(NamedTuple):
    """How much the files of a checkpoint hold."""

    tensors: int
    nbytes: int


def check_config(source: str, value: Any, field: str = "") -> None:
    """Checks the counts and the `quantization_config` in the JSON of a config, at any depth."""
    if field == "quantization_config" and not isinstance(value, dict | None):
        raise CheckpointError(f"the quantization_config of {source} is not a JSON object")
    if isinstance(value, dict):
        for name, each in value.items():
            check_config(source, each, name)
    elif isinstance(value, list):
        for each in value:
            check_config(source, each, field)
    elif isinstance(value, int):
        for pattern, most in _MOST_BY_FIELD.items():
            if value > most and pattern.fullmatch(field):
                raise CheckpointError(
                    f"the config of {source} has {field}={value}, and no model has over {most}"
                )


def check_headers(paths: Sequence[Path]) -> None:
    """Refuses safetensors files that are mostly header, since each entry is costly to match."""
    header_bytes = data_bytes = 0
    for path in paths:
        with path.open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length <= size:  # Otherwise, opening the file reports that it is truncated.
            header_bytes, data_bytes = header_bytes + length, data_bytes + size - length
    if header_bytes > max(_SMALL_HEADER_BYTES, data_bytes):
        raise CheckpointError(
            f"{paths[0]} is not a model: its header takes {header_bytes:,} bytes, which is more "
            "than its tensors do"
        )


@contextmanager
def limiting_parameters(source: str, extent: Extent) -> Iterator[None]:
    """Stops a model that this thread builds, once it has more parameters than its files fill."""
    most = _PARAMETERS_PER_TENSOR * extent.tensors + _SPARE_PARAMETERS
    count, thread = 0, threading.get_ident()

    def count_one(*_: object) -> None:
        nonlocal count
        if threading.get_ident() == thread and (count := count + 1) > most:
            raise CheckpointError(
                f"the config of {source} describes over {most:,} tensors, but its files hold "
                f"{extent.tensors:,}"
            )

    with register_module_parameter_registration_hook(count_one):
        yield


def check_size(source: str, model: nn.Module, extent: Extent, is_quantized: bool) -> None:
    """Refuses a model on the meta device that has far more values than its files can hold."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    names = [group[0] for group in group_ties(tensors, getattr(model, "all_tied_weights_keys", {}))]
    count = sum(tensors[name].numel() for name in names)
    if count > extent.nbytes * (4 if is_quantized else 1) + _SPARE_ELEMENTS:  # 2 or 8 bits each.
        largest = max(names, key=lambda name: tensors[name].numel())
        raise CheckpointError(
            f"the config of {source} describes {count:,} values, but its files have only "
            f"{extent.nbytes:,} bytes; it gives {largest} the shape {tuple(tensors[largest].shape)}"
        )
