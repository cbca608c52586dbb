"""The two ways in which a model is loaded: from a float checkpoint, or from a quantized one."""

import re
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, build_glob_alternation

from tsquant.checkpoint import Manifest, component_key
from tsquant.errors import CheckpointError, naming
from tsquant.formats import StoredWeight, component_specs, stored_nbytes
from tsquant.integrations.transformers.parallel import (
    device_of_shards,
    hide_shards,
    sharded_slot,
    will_be_sharded,
)
from tsquant.model.storage import restore_reasons
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import (
    float_shard,
    is_quantized,
    local_tensor,
    quantized_shard,
)
from tsquant.weights import find_weights

NOT_LOADED = "not in the checkpoint"


class LoadingOp(ConversionOps):
    """Lives for one `from_pretrained` call. This base class leaves every weight as it is."""

    # Transformers does not cast the inputs of an op on which this is true.
    hf_quantizer = True

    def __init__(self, model: PreTrainedModel) -> None:
        self.skeleton: dict[str, Tensor] = model.state_dict()
        self._error: Exception | None = None
        self._filled = model  # A budget fills a twin first.
        self._hook = model.register_state_dict_post_hook(
            lambda module, state, *_: hide_shards(state, [*filter(self._takes_whole, state)])
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Transformers copies an op for each key of the checkpoint.
        return self

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **context: Any) -> dict[str, Any]:
        self._filled = context["model"]
        inputs = {key: v[0] if isinstance(v, list) else v for key, v in input_dict.items()}
        name = context["full_layer_name"]
        if self._error is None:
            try:
                return self._convert(name, inputs)
            except Exception as error:
                self._error = error
        # Transformers would replace the error with one that names no cause, so `finish` raises it.
        return {key: self._stand_in(key) for key in (name, *inputs) if key in self.skeleton}

    def _stand_in(self, name: str) -> Tensor:
        like = self.skeleton[name]
        shape = local_tensor(slot).shape if (slot := self._slot(name)) is not None else like.shape
        return torch.zeros((), dtype=like.dtype, device="cpu").expand(shape)

    def _takes_whole(self, name: str) -> bool:
        """Whether this op, and not Transformers, cuts the tensor's shard."""
        return self.quantizes(name)

    def _slot(self, name: str) -> Tensor | None:
        return sharded_slot(self._filled, name) if name in self.skeleton else None

    def _own_shard(self, name: str, whole: Tensor | StoredWeight, dtype: torch.dtype) -> Tensor:
        slot, device = self._slot(name), device_of_shards(self._filled)
        assert slot is not None
        assert device is not None
        _check_shape(name, whole.shape, slot.shape)
        if isinstance(whole, Tensor):
            return float_shard(whole, slot).to(device, dtype)
        with naming(f"cannot shard {name}"):
            return quantized_shard(whole, slot, dtype, device)

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return inputs

    def quantizes(self, name: str) -> bool:
        return False

    def nbytes(self, name: str) -> int | None:
        """Of a weight that is going to be quantized."""
        return None

    def raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def finish(self, model: PreTrainedModel) -> None:
        self._hook.remove()
        self.raise_any_error()
        # Transformers 5.17 compares no shapes while a quantizer is active.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor):
                _check_shape(name, tensor.shape, self.skeleton.get(name, tensor).shape)
        for parameter in model.parameters():
            if is_quantized(parameter):
                parameter.requires_grad_(False)  # A DTensor takes this from the skeleton.
            elif type(parameter) is nn.Parameter and parameter.is_cpu:
                # A view of a file has any alignment, and a float product's rounding depends on it.
                parameter.data = parameter.data.clone()


class Deserialize(LoadingOp):
    """Rebuilds each weight from its components.

    Float tensors pass through it too: Transformers 5.17 would not cast those whose key it changed.
    """

    def __init__(self, model: PreTrainedModel, manifest: Manifest, dtype: torch.dtype) -> None:
        super().__init__(model)
        self._manifest = manifest
        self._records = dict(manifest.records())
        self._prefix = f"{model.base_model_prefix}."
        self._own_conversions = len(get_model_conversion_mapping(model))
        self._kept_in_float32 = list(model._get_dtype_plan(dtype))
        self._renamings: Sequence[Any] = ()
        self._match_names()

    def take_key_mapping(self, conversions: Sequence[Any]) -> list[Any]:
        """Keeps the caller's renamings. The model's own would garble correct keys."""
        self._renamings = conversions[: len(conversions) - self._own_conversions]
        self._match_names()
        return list(self._renamings)

    def _model_name(self, stored: str) -> str | None:
        for renaming in self._renamings:
            stored = renaming.rename_source_key(stored)[0]
        candidates = (stored.removeprefix(self._prefix), self._prefix + stored, stored)
        return next((name for name in candidates if name in self.skeleton), None)

    def _match_names(self) -> None:
        self._stored_names = {
            name: stored
            for stored, record in self._records.items()
            for name in map(self._model_name, (stored, *record.aliases))
            if name
        }

    def converters(self) -> list[WeightConverter]:
        parts: dict[str, set[str]] = {name.rpartition(".")[2]: set() for name in self._records}
        for name, record in self._manifest.quantized.items():
            parts[name.rpartition(".")[2]].update(component_specs(record.format, record.shape))
        return [
            WeightConverter(
                [_pattern(leaf), *(_pattern(leaf, p) for p in sorted(names))],
                leaf,
                [self],
                # So tensors stay views of the file, and only a rank's own shard is ever read.
                force_cpu=will_be_sharded(self._filled),
            )
            for leaf, names in parts.items()
        ]

    def nbytes(self, name: str) -> int | None:
        record = self._manifest.quantized.get(self._stored_names.get(name, ""))
        return stored_nbytes(record.format, record.shape) if record else None

    def _dtype_of(self, name: str) -> torch.dtype:
        kept = self._kept_in_float32
        if kept and build_glob_alternation(kept)[0].search(name):
            return torch.float32
        return self.skeleton[name].dtype

    def _takes_whole(self, name: str) -> bool:
        return True

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        leaf, stored = name.rpartition(".")[2], self._stored_names[name]
        # Transformers looks for the full name in the first key.
        names = [name, *filter(None, map(self._model_name, self._records[stored].aliases))]
        if all(self._slot(each) is None for each in names):
            return dict.fromkeys(names, self._rebuild(name, leaf, inputs))
        # Each name gets a DTensor of its own. Transformers ties those that it finds missing.
        ties = self._filled.all_tied_weights_keys
        untied = [n for n in names if n == name or ties.get(n, n) != ties.get(name, name)]
        return {each: self._rebuild(each, leaf, inputs) for each in untied}

    def _rebuild(self, name: str, leaf: str, inputs: dict[str, Tensor]) -> Tensor:
        stored, dtype, slot = self._stored_names[name], self._dtype_of(name), self._slot(name)
        tensor, device = inputs[_pattern(leaf)], device_of_shards(self._filled)
        if record := self._manifest.quantized.get(stored):
            parts = component_specs(record.format, record.shape)
            components = {part: inputs[_pattern(leaf, part)] for part in parts}
            # Every rank checks all of it, so that none waits for another that has raised.
            whole = record.read(stored, components)
            if slot is not None:
                return self._own_shard(name, whole, dtype)
            tensor = QuantizedTensor._from_stored(whole.to(device or tensor.device), dtype)
            return nn.Parameter(tensor, requires_grad=False)
        if slot is not None:
            return self._own_shard(name, tensor, dtype)
        if tensor.is_floating_point():
            tensor = tensor.to(device, dtype)
            if self._manifest.plain[stored].kind == "parameter":
                tensor = nn.Parameter(tensor)  # Here, so that its aliases share one.
        return tensor

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        restore_reasons(model, self._manifest, self._stored_names)
        for weight in find_weights(model):
            if not any(place.name in self._stored_names for place in weight.places):
                weight.note_reason(NOT_LOADED)


def _check_shape(name: str, found: Sequence[int], needed: Sequence[int]) -> None:
    if tuple(found) != tuple(needed):
        raise CheckpointError(
            f"{name!r} has shape {tuple(found)} in the checkpoint, "
            f"but the model needs {tuple(needed)}"
        )


def _pattern(leaf: str, component: str | None = None) -> str:
    key = component_key(leaf, component) if component else leaf
    return f"(?<![^.]){re.escape(key)}$"
