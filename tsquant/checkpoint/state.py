"""Turns a model's state into the plain tensors and the manifest that a file stores."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tsquant.checkpoint.manifest import Kind, Manifest, PlainRecord, QuantizedRecord
from tsquant.tensor import QuantizedTensor
from tsquant.weights import group_ties


def _require_values(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, and only tensors can be saved")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save")


def store(
    state: Mapping[str, Tensor],
    reasons: Mapping[str, str],
    transient: Mapping[str, Tensor] | None = None,
) -> tuple[dict[str, Tensor], Manifest]:
    """Unpacks `state_dict(keep_vars=True)` for saving. Tied weights use their first name."""
    tensors: dict[str, Tensor] = {}
    manifest = Manifest({}, {})
    storages: set[int] = set()

    def add(key: str, tensor: Tensor) -> None:
        if key in tensors:
            raise ValueError(f"the model's own {key} has the name of a stored component")
        # safetensors takes neither strided nor overlapping tensors.
        if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in storages:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[key] = tensor

    for source in (state, transient or {}):
        _require_values(source)
        for name, *aliases in group_ties(source):
            tensor = source[name]
            if not isinstance(tensor, QuantizedTensor):
                kind: Kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
                kind = kind if source is state else "transient"
                manifest.plain[name] = PlainRecord(kind, tuple(aliases), reasons.get(name))
                add(name, tensor.detach())
                continue
            stored = tensor._stored()
            window = stored.shape[2:] if stored.is_convolution else ()
            fields = stored.format, stored.matrix_shape, tensor.dtype, stored.transposed
            record = QuantizedRecord(*fields, tuple(aliases), window)
            manifest.quantized[name] = record
            keys = record.component_keys(name)
            for part, component in stored.components.items():
                add(keys[part], component)
            # This placeholder makes a load without tsquant fail instead of giving a random layer.
            tensors[name] = torch.empty(0, dtype=torch.int8, device="cpu")
    return tensors, manifest
