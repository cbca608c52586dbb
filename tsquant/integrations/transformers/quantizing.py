"""Quantizes a float checkpoint while `from_pretrained` loads it."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig

from tsquant.checkpoint.lazy import open_lazily
from tsquant.errors import naming
from tsquant.formats import stored_nbytes
from tsquant.integrations.transformers.loading import NOT_LOADED, LoadingOp
from tsquant.model.budget import allocate_bits, require_within_budget
from tsquant.model.options import Options
from tsquant.model.paging import release_free_memory
from tsquant.model.pipeline import plan_quantization, select_weights
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Measure, ModelInMemory, Source
from tsquant.model.tensor_scales import share_tensor_scales
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import has_shards, is_quantized
from tsquant.weights import Weight, find_weights

# Released pages are slow to touch again, so the gaps of about one block's weights may pile up.
_WEIGHTS_PER_RELEASE = 8


class Quantize(LoadingOp, Source):
    """Quantizes each weight as Transformers loads it, so that few float weights are in memory."""

    model: PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, options: Options, files: Sequence[Any], dtype: torch.dtype
    ) -> None:
        super().__init__(model)
        self.model, self.ties = model, model.all_tied_weights_keys
        self._bits, self._files, self._dtype = options.bits, files, dtype
        self._round: Callable[[WeightPlan, Tensor], Tensor] = _round
        self._plans: dict[str, WeightPlan] = {}
        self._turns = count(1)
        self.quantize(select_weights(self, options))

    def quantize(self, plans: Sequence[WeightPlan]) -> None:
        """Keeps each plan for the loader, under every name that a tied weight may come with."""
        self._plans = {place.name: plan for plan in plans for place in plan.weight.places}

    def finish_plans(self, quantizer: Any, conversions: list[Any]) -> None:
        """Shares tensor scales and allocates bits. `conversions` map the file's keys to names."""
        self._quantizer, self._conversions = quantizer, conversions
        plans = share_tensor_scales(self, [*dict.fromkeys(self._plans.values())])
        self.quantize(plans if self._bits is None else allocate_bits(self._bits, self, plans))

    def measure(self, plans: Sequence[WeightPlan], measure: Measure) -> dict[Weight, list[float]]:
        """Loads a copy of the empty model, and calls `measure` on each weight as it is read."""
        scratch, errors = copy.deepcopy(self.model), {}

        def record(plan: WeightPlan, tensor: Tensor) -> Tensor:
            errors[plan.weight] = measure(plan, tensor)
            return self._placeholder(plan.weight.name)

        settings = LoadStateDictConfig(
            dtype=self._dtype,
            dtype_plan=self.model._get_dtype_plan(self._dtype),
            hf_quantizer=self._quantizer,
            weight_mapping=copy.deepcopy(self._conversions),
        )
        self._round = record
        scratch._load_pretrained_model(scratch, None, list(self._files), settings)
        self._round = _round
        self.raise_any_error()
        return errors

    def report(self) -> Report:
        """Reports on the copy once `measure` has filled it, as loading may change dtypes."""
        return report_on_model(self._filled, self.ties)

    def quantizes(self, name: str) -> bool:
        return name in self._plans and self._plans[name].format is not None

    def nbytes(self, name: str) -> int | None:
        plan = self._plans.get(name)
        if plan is None or plan.format is None:
            return None
        return stored_nbytes(plan.format, plan.matrix_shape)

    def _convert(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # A fused weight that was split arrives as several.
        return {key: self._shard(key, self._quantize(key, value)) for key, value in inputs.items()}

    def _shard(self, name: str, tensor: Tensor) -> Tensor:
        if self._slot(name) is None:
            return tensor
        whole = tensor._stored() if isinstance(tensor, QuantizedTensor) else tensor
        return self._own_shard(name, whole, tensor.dtype)

    def _quantize(self, name: str, tensor: Tensor) -> Tensor:
        if not self.quantizes(name):
            return tensor
        if tensor.shape != self.skeleton[name].shape:
            # Transformers then applies ignore_mismatched_sizes, as it does for a float model.
            del self._plans[name]
            return tensor
        if next(self._turns) % _WEIGHTS_PER_RELEASE == 0:
            release_free_memory()
        with naming(name):
            return self._round(self._plans[name], tensor)

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        for weight in find_weights(model):
            if not is_quantized(weight.value):
                plan = self._plans.get(weight.name)
                weight.note_reason(plan.reason if plan and not plan.format else NOT_LOADED)
        # One rank may exceed the budget, since it stores all of the unsharded float tensors.
        if self._bits is not None and not has_shards(model):
            require_within_budget(self._bits, report_on_model(model))


class Calibrate(Quantize):
    """Calibrates from the files first, and then gives the loader each weight's result."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: Options,
        files: Sequence[Path],
        dtype: torch.dtype,
        data: Any,
        device: torch.device,
    ) -> None:
        super().__init__(model, options, files, dtype)
        self._settings = options, data, device

    def finish_plans(self, quantizer: Any, conversions: list[Any]) -> None:
        from tsquant.integrations.transformers.streaming.calibrate import calibrating_on_disk
        from tsquant.integrations.transformers.streaming.reader import Reader

        with open_lazily(self._files) as tensors:
            reader = Reader(str(self.model.name_or_path), tensors, self.model, None)
            reader.group_keys(tensors)
            with calibrating_on_disk(reader, *self._settings) as plans:
                self.quantize(plans)

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        for weight in find_weights(model):
            if self.quantizes(weight.name):
                weight.note_reason(self._plans[weight.name].reason)


class QuantizeAfterLoading(LoadingOp):
    """Quantizes after loading, for sources that cannot be read twice or a weight at a time."""

    def __init__(self, model: PreTrainedModel, options: Options, calibration: Any) -> None:
        super().__init__(model)
        self._options, self._calibration = options, calibration

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        quantize_in_memory(model, self._options, self._calibration)


def quantize_in_memory(model: nn.Module, options: Options, calibration: Any) -> None:
    source = ModelInMemory(model)
    source.quantize(plan_quantization(source, options, None, examples_for(model, calibration)))


def examples_for(
    model: nn.Module, calibration: Any
) -> Callable[[Sequence[WeightPlan]], Any] | None:
    """Turns the `calibration` option into the function that `plan_quantization` takes."""
    if not (isinstance(calibration, str) and calibration == "self"):
        return None if calibration is None else lambda plans: calibration
    from tsquant.integrations.transformers.self_calibration import sample_inputs

    return partial(sample_inputs, model)


def _round(plan: WeightPlan, tensor: Tensor) -> Tensor:
    return nn.Parameter(plan.round(tensor), requires_grad=False)
