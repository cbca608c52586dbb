"""The two ways in which a model is loaded: from a float checkpoint, or from a quantized one."""

import re
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, build_glob_alternation

from tsquant.checkpoint import Manifest, component_key, rebuild
from tsquant.errors import CheckpointError, naming
from tsquant.formats import component_specs, stored_nbytes
from tsquant.model.options import Options
from tsquant.model.selection import Decision, select
from tsquant.model.storage import restore_reasons
from tsquant.model.weights import find_weights
from tsquant.tensor import QuantizedTensor

_NOT_LOADED = "not in the checkpoint"


class LoadingOp(ConversionOps):
    """Lives for one `from_pretrained` call. This base class leaves every weight as it is."""

    # Transformers does not cast the inputs of an op on which this is true.
    hf_quantizer = True

    def __init__(self, model: PreTrainedModel) -> None:
        self.skeleton: dict[str, Tensor] = model.state_dict()
        self._error: Exception | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Transformers copies an op for each key of the checkpoint.
        return self

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **context: Any) -> dict[str, Any]:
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
        return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)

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
        self.raise_any_error()
        # Transformers 5.17 compares no shapes while a quantizer is active.
        for name, tensor in model.state_dict(keep_vars=True).items():
            expected = self.skeleton.get(name, tensor)
            if isinstance(tensor, Tensor) and tensor.shape != expected.shape:
                raise CheckpointError(
                    f"{name!r} has shape {tuple(tensor.shape)} in the checkpoint, "
                    f"but the model needs {tuple(expected.shape)}"
                )
        # A view of a file has any alignment, and a float product's rounding depends on that.
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter and parameter.is_cpu:
                parameter.data = parameter.data.clone()


class Quantize(LoadingOp):
    """Quantizes a float checkpoint one tensor at a time."""

    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        super().__init__(model)
        self._follow(select(model, find_weights(model, model.all_tied_weights_keys), options))

    def _follow(self, decisions: Sequence[Decision]) -> None:
        # A checkpoint may hold a tie under any of its names.
        self._decisions = {place.name: d for d in decisions for place in d.weight.places}

    def quantizes(self, name: str) -> bool:
        return name in self._decisions and self._decisions[name].format is not None

    def nbytes(self, name: str) -> int | None:
        decision = self._decisions.get(name)
        if decision is None or decision.format is None:
            return None
        return stored_nbytes(decision.format, decision.oriented(self.skeleton[name]).shape)

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # A fused weight that was split arrives as several.
        return {key: self._quantize(key, tensor) for key, tensor in inputs.items()}

    def _quantize(self, name: str, tensor: Tensor) -> Tensor:
        decision = self._decisions.get(name)
        if decision is None or decision.format is None:
            return tensor
        if tensor.shape != self.skeleton[name].shape:
            # Transformers then deals with it as in a float model, by ignore_mismatched_sizes.
            del self._decisions[name]
            return tensor
        with naming(name):
            return self._round(decision, tensor)

    def _round(self, decision: Decision, tensor: Tensor) -> Tensor:
        assert decision.format is not None
        quantized = QuantizedTensor._from_float(tensor, decision.format, decision.transposed)
        return nn.Parameter(quantized, requires_grad=False)

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        for weight in find_weights(model):
            if not isinstance(weight.value, QuantizedTensor):
                decision = self._decisions.get(weight.name)
                weight.note_reason(
                    decision.reason if decision and not decision.format else _NOT_LOADED
                )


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
                [_pattern(leaf), *(_pattern(leaf, p) for p in sorted(names))], leaf, [self]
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

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        leaf, stored = name.rpartition(".")[2], self._stored_names[name]
        tensor = inputs[_pattern(leaf)]
        if record := self._manifest.quantized.get(stored):
            parts = component_specs(record.format, record.shape)
            components = {part: inputs[_pattern(leaf, part)] for part in parts}
            tensor = rebuild(stored, record, components, self._dtype_of(name))
            tensor = nn.Parameter(tensor, requires_grad=False)
        elif tensor.is_floating_point():
            tensor = tensor.to(self._dtype_of(name))
            if self._manifest.plain[stored].kind == "parameter":
                tensor = nn.Parameter(tensor)  # Here, so that its aliases share one.
        aliases = filter(None, map(self._model_name, self._records[stored].aliases))
        # Transformers looks for the full name in the first key.
        return dict.fromkeys([name, *aliases], tensor)

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        restore_reasons(model, self._manifest, self._stored_names)
        for weight in find_weights(model):
            if not any(place.name in self._stored_names for place in weight.places):
                weight.note_reason(_NOT_LOADED)


def _pattern(leaf: str, component: str | None = None) -> str:
    key = component_key(leaf, component) if component else leaf
    return f"(?<![^.]){re.escape(key)}$"
