"""Loads a tsquant checkpoint inside `from_pretrained`.

Transformers' loader passes the tensors that it reads through conversion ops. `Deserialize` is the
op that rebuilds quantized weights. The ops for float checkpoints are in quantizing.py.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, build_glob_alternation

from tsquant.checkpoint import Manifest, component_key
from tsquant.errors import CheckpointError, naming
from tsquant.formats import StoredWeight, component_specs, stored_nbytes
from tsquant.integrations.transformers import parallel
from tsquant.model.storage import restore_reasons
from tsquant.tensor.distributed import dtensor
from tsquant.tensor.quantized import FLOAT_DTYPES, QuantizedTensor
from tsquant.weights import find_weights, group_ties

NOT_LOADED = "not in the checkpoint"


def require_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"a quantized model computes in one of {FLOAT_DTYPES}, not {dtype}")


def require_shape(name: str, found: Sequence[int], needed: Sequence[int]) -> None:
    if tuple(found) != tuple(needed):
        raise CheckpointError(
            f"{name!r} has shape {tuple(found)} in the checkpoint, but the model needs "
            f"{tuple(needed)}; the checkpoint does not fit its config"
        )


def filter_keys(
    model: PreTrainedModel, missing: Iterable[str] = (), unexpected: Iterable[str] = ()
) -> Any:
    """Removes the keys that the model's class allows to be missing or unexpected."""
    keys: Any = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(keys)
    return keys


def refuse_missing(source: str, model: PreTrainedModel, missing: Collection[str]) -> None:
    if missing:
        key, name = min(missing), type(model).__name__
        raise CheckpointError(f"{source} lacks {key}, which {name} would fill with random values")


def require_complete(source: str, model: PreTrainedModel, present: Collection[str]) -> None:
    """Raises if a tensor that the model needs is not present under any of its names."""
    groups = group_ties(model.state_dict(keep_vars=True), model.all_tied_weights_keys)
    absent = [name for names in groups if not any(n in present for n in names) for name in names]
    refuse_missing(source, model, filter_keys(model, absent).missing_keys)


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> set[str]:
    """Returns the names of the tensors that a model keeps in float32 when loaded in `dtype`."""
    if not (globs := list(model._get_dtype_plan(dtype))):
        return set()
    pattern = build_glob_alternation(globs)[0]
    return {name for name in model.state_dict() if pattern.search(name)}


class LoadingOp(ConversionOps):
    """The conversion op of one `from_pretrained` call. This base class changes no weight."""

    # Transformers does not cast the inputs of an op on which this is true.
    hf_quantizer = True
    _gets_views_of_files = True

    def __init__(self, model: PreTrainedModel) -> None:
        self.skeleton: dict[str, Tensor] = model.state_dict()
        self._error: Exception | None = None
        self._filled = model  # Under a bit budget, the loader first fills a copy of the model.
        self._hook = model.register_state_dict_post_hook(
            lambda module, state, *_: parallel.hide_shards(state, self._takes_whole)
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
        return {key: self._placeholder(key) for key in (name, *inputs) if key in self.skeleton}

    def _placeholder(self, name: str) -> Tensor:
        like, slot = self.skeleton[name], self._slot(name)
        shape = like.shape if slot is None else dtensor.local_tensor(slot).shape
        return torch.zeros((), dtype=like.dtype, device="cpu").expand(shape)

    def _takes_whole(self, name: str) -> bool:
        """Returns whether this op shards the tensor across ranks, in place of Transformers."""
        return self.quantizes(name)

    def _slot(self, name: str) -> Tensor | None:
        return parallel.sharded_slot(self._filled, name) if name in self.skeleton else None

    def _own_shard(self, name: str, whole: Tensor | StoredWeight, dtype: torch.dtype) -> Tensor:
        slot, device = self._slot(name), parallel.device_of_shards(self._filled)
        assert slot is not None
        assert device is not None
        require_shape(name, whole.shape, slot.shape)
        if isinstance(whole, Tensor):
            return dtensor.float_shard(whole, slot).to(device, dtype)
        with naming(f"cannot shard {name}"):
            return dtensor.quantized_shard(whole, slot, dtype, device)

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return inputs

    def quantizes(self, name: str) -> bool:
        return False

    def nbytes(self, name: str) -> int | None:
        """Returns the size that a weight will have once loaded, or None if it will be float."""
        return None

    def raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def finish(self, model: PreTrainedModel) -> None:
        """Raises any error from loading, and checks and completes the loaded model."""
        self._hook.remove()
        self.raise_any_error()
        # Transformers 5.17 compares no shapes while a quantizer is active.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor):
                require_shape(name, tensor.shape, self.skeleton.get(name, tensor).shape)
        for parameter in model.parameters():
            if dtensor.is_quantized(parameter):
                parameter.requires_grad_(False)  # A DTensor takes this from the skeleton.
            elif self._gets_views_of_files and type(parameter) is nn.Parameter and parameter.is_cpu:
                # A view of a file may be misaligned, which changes how a float GEMM rounds.
                parameter.data = parameter.data.clone()


class Deserialize(LoadingOp):
    """Rebuilds each quantized weight from its stored components, such as codes and scales.

    Float tensors pass through it too: Transformers 5.17 would not cast those whose key it changed.
    """

    def __init__(self, model: PreTrainedModel, manifest: Manifest, dtype: torch.dtype) -> None:
        super().__init__(model)
        self._manifest = manifest
        self._records = dict(manifest.records())
        self._prefix = f"{model.base_model_prefix}."
        self._own_conversions = len(get_model_conversion_mapping(model))
        self._kept_in_float32 = kept_in_float32(model, dtype)
        self._renamings: Sequence[Any] = ()
        self._match_names()

    def take_key_mapping(self, conversions: Sequence[Any]) -> list[Any]:
        """Returns only the caller's renamings, since the model's would corrupt correct keys."""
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
        """Returns a converter for each leaf name, such as "weight", that feeds this op."""
        components: dict[str, set[str]] = {name.rpartition(".")[2]: set() for name in self._records}
        for name, record in self._manifest.quantized.items():
            components[name.rpartition(".")[2]].update(component_specs(record.format, record.shape))
        return [
            _PlaceholderSkipper(
                [key_pattern(leaf), *(key_pattern(leaf, p) for p in sorted(names))],
                leaf,
                [self],
                # Tensors then stay views of the file, so a rank reads only its own shard.
                force_cpu=parallel.will_be_sharded(self._filled),
            )
            for leaf, names in components.items()
        ]

    def is_placeholder(self, name: str, pattern: str) -> bool:
        """Returns whether `pattern` matches the empty tensor under a quantized weight's own key."""
        is_quantized = self._stored_names.get(name) in self._manifest.quantized
        return is_quantized and pattern == key_pattern(name.rpartition(".")[2])

    def nbytes(self, name: str) -> int | None:
        record = self._manifest.quantized.get(self._stored_names.get(name, ""))
        return stored_nbytes(record.format, record.shape) if record else None

    def _takes_whole(self, name: str) -> bool:
        return True

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        leaf, stored = name.rpartition(".")[2], self._stored_names[name]
        # Put `name` first, because Transformers looks for the full name in the first key.
        names = [name, *filter(None, map(self._model_name, self._records[stored].aliases))]
        if all(self._slot(each) is None for each in names):
            return dict.fromkeys(names, self._rebuild(name, leaf, inputs))
        # Each name gets its own DTensor, except tied weights, which Transformers ties afterwards.
        ties = self._filled.all_tied_weights_keys
        untied = [n for n in names if n == name or ties.get(n, n) != ties.get(name, name)]
        return {each: self._rebuild(each, leaf, inputs) for each in untied}

    def _rebuild(self, name: str, leaf: str, inputs: dict[str, Tensor]) -> Tensor:
        stored, slot = self._stored_names[name], self._slot(name)
        dtype = torch.float32 if name in self._kept_in_float32 else self.skeleton[name].dtype
        device = parallel.device_of_shards(self._filled)
        if record := self._manifest.quantized.get(stored):
            specs = component_specs(record.format, record.shape)
            components = {key: inputs[key_pattern(leaf, key)] for key in specs}
            # Every rank checks the whole weight, so that none waits for another that has raised.
            whole = record.read(stored, components)
            if slot is not None:
                return self._own_shard(name, whole, dtype)
            weight = QuantizedTensor._from_stored(whole.to(device or whole.device), dtype)
            return nn.Parameter(weight, requires_grad=False)
        tensor = inputs[key_pattern(leaf)]
        if slot is not None:
            return self._own_shard(name, tensor, dtype)
        if tensor.is_floating_point():
            tensor = tensor.to(device, dtype)
            if self._manifest.plain[stored].kind == "parameter":
                tensor = nn.Parameter(tensor)  # Its aliases then share one Parameter.
        return tensor

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        restore_reasons(model, self._manifest, self._stored_names)
        for weight in find_weights(model):
            if not any(place.name in self._stored_names for place in weight.places):
                weight.note_reason(NOT_LOADED)


class _PlaceholderSkipper(WeightConverter):
    """Feeds `Deserialize` all of a weight's tensors but its empty placeholder.

    On Windows and for MPS, Transformers reads files with safetensors' "pread" backend, which raises
    for a slice of an empty tensor.
    """

    def add_tensor(
        self, target_key: str, source_key: str, source_pattern: str, future: Any
    ) -> None:
        op = self.operations[0]
        if not (isinstance(op, Deserialize) and op.is_placeholder(target_key, source_pattern)):
            super().add_tensor(target_key, source_key, source_pattern, future)


def key_pattern(leaf: str, component: str | None = None) -> str:
    """Returns the pattern of the keys that end in a leaf name, or in one of its components."""
    key = component_key(leaf, component) if component else leaf
    return f"(?<![^.]){re.escape(key)}$"  # The key starts the name, or follows a dot.
