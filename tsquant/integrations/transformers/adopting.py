"""Builds a Transformers model from weights that are already in memory, under the model's own names.

The weights go through `from_pretrained`, so that devices, ties, sharding and its other keywords
work as they do for a file. Its loader takes only plain tensors, so it gets an empty one for each
name, and the op `Adopt` puts the real weight in its place.
"""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from tsquant.errors import CheckpointError, naming
from tsquant.formats import StoredWeight
from tsquant.formats.validation import check_weight
from tsquant.integrations.transformers import parallel
from tsquant.integrations.transformers.config import TsQuantConfig
from tsquant.integrations.transformers.loading import (
    LoadingOp,
    kept_in_float32,
    key_pattern,
    require_complete,
    require_shape,
)
from tsquant.interop.huggingface import declare_untied
from tsquant.kernels import REFERENCE, choose_kernel, find_kernel
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import is_quantized
from tsquant.weights import find_weights

Value = Tensor | StoredWeight
FLOAT_IN_SOURCE = "float in the source"
_ALIGNMENT = 64  # This is what torch gives the tensors that it allocates.
# Transformers creates the quantizer itself, so this is how the weights reach it.
weights_to_adopt: ContextVar[dict[str, Tensor] | None] = ContextVar(
    "weights_to_adopt", default=None
)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if not (isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor)):
        return type(first) is type(second) and first.equal(second)
    parts = zip(first._parts.values(), second._parts.values(), strict=True)
    return first.format == second.format and all(ours.equal(theirs) for ours, theirs in parts)


class Adopt(LoadingOp):
    """Moves each of `weights` into the model. It empties that dict, so none is held twice."""

    _gets_views_of_files = False  # `_collect` has aligned each float tensor.

    def __init__(self, model: PreTrainedModel, weights: dict[str, Tensor], dtype: torch.dtype):
        super().__init__(model)
        self._weights, self._kept_in_float32 = weights, kept_in_float32(model, dtype)
        self._leaves = sorted({name.rpartition(".")[2] for name in weights})
        self._sizes = {name: value.nbytes for name, value in weights.items() if is_quantized(value)}
        for name, value in weights.items():
            if name not in self.skeleton:
                raise CheckpointError(f"{type(model).__name__} has no place for {name}")
            require_shape(name, value.shape, self.skeleton[name].shape)
        self._resolve_ties(model)
        require_complete("the checkpoint", model, weights)

    def _resolve_ties(self, model: PreTrainedModel) -> None:
        """Keeps one copy of a tied weight that came twice, or unties it if the copies differ."""
        ties, weights = model.all_tied_weights_keys, self._weights
        for alias, name in list(ties.items()):
            if alias not in weights or name not in weights:
                continue
            if _are_equal(weights[alias], weights[name]):
                del weights[alias]
            else:
                del ties[alias]
                if not ties:
                    declare_untied(model.config)

    def converters(self) -> list[WeightConverter]:
        """Returns a converter for each leaf name, such as "weight", that feeds this op."""
        return [WeightConverter(key_pattern(leaf), leaf, [self]) for leaf in self._leaves]

    def nbytes(self, name: str) -> int | None:
        return self._sizes.get(name)

    def _takes_whole(self, name: str) -> bool:
        return True

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if (value := self._weights.pop(name, None)) is None:
            return {}  # Transformers ties this name to its partner afterwards.
        dtype = torch.float32 if name in self._kept_in_float32 else self.skeleton[name].dtype
        if self._slot(name) is not None:
            whole = value._stored() if isinstance(value, QuantizedTensor) else value
            return {name: self._own_shard(name, whole, dtype)}
        (placeholder,) = inputs.values()
        device = parallel.device_of_shards(self._filled) or placeholder.device
        if not isinstance(value, QuantizedTensor):
            return {name: value.to(device, dtype)}
        if device == value.device and choose_kernel(value.format, device, dtype) is value._kernel:
            weight = value._alias(dtype=dtype)
        else:
            weight = QuantizedTensor._from_stored(value._stored().to(device), dtype)
        return {name: nn.Parameter(weight, requires_grad=False)}

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        if self._sizes:
            for weight in find_weights(model):
                if weight.value.ndim > 1 and not is_quantized(weight.value):
                    weight.note_reason(FLOAT_IN_SOURCE)


def _collect(source: str, weights: Iterable[tuple[str, Value]]) -> dict[str, Tensor]:
    """Checks each weight, and packs it for the CPU's kernel at once.

    Packing them all later would free the stored weights in pieces that are too small for the packed
    ones, and memory would grow by half.
    """
    collected = {}
    for name, value in weights:
        with naming(f"{source}: {name}", CheckpointError):
            if name in collected:
                raise ValueError("it is stored twice")
            if isinstance(value, StoredWeight):
                check_weight(value)
                kernel = find_kernel(value.format, value.device, torch.float32) or REFERENCE
                value = QuantizedTensor._from_stored(value, torch.float32, kernel)
            elif value.data_ptr() % _ALIGNMENT:
                value = value.clone()  # Misalignment changes how a float GEMM rounds.
        collected[name] = value
    return collected


def adopt_weights(
    source: str,
    model_class: Any,
    config: Any,
    weights: Iterable[tuple[str, Value]],
    keywords: Mapping[str, Any],
) -> Any:
    """Returns what `model_class.from_pretrained(..., **keywords)` would for these weights.

    Args:
        source: The name of the weights' origin, for messages and the model's `name_or_path`.
        model_class: A Transformers model class.
        config: The model's config, with no `quantization_config`. Its `dtype` is the default.
        weights: Each tensor, with its name in the model's `state_dict` and its shape there. A tied
            weight needs only one of its names. Nothing else should keep the tensors alive.
        keywords: Keywords of `from_pretrained` that do not concern files, such as `device_map`
            and `generation_config`.
    """
    collected = _collect(source, weights)
    formats = [each.format for each in collected.values() if isinstance(each, QuantizedTensor)]
    settings = TsQuantConfig._nearest(formats, None) if formats else TsQuantConfig()
    config.quantization_config = settings
    placeholders = dict.fromkeys(collected, torch.empty(0))
    token = weights_to_adopt.set(collected)
    try:
        result = model_class.from_pretrained(
            None, config=config, state_dict=placeholders, **keywords
        )
    except CheckpointError as error:
        raise CheckpointError(f"{source}: {error}") from None
    finally:
        weights_to_adopt.reset(token)
        del config.quantization_config
    model = result[0] if keywords.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = source
    return result
