"""Loading a float checkpoint within a budget, which needs a look at every weight beforehand."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig

from tsquant.integrations.transformers.loading import LoadingOp, Quantize
from tsquant.model.budget import (
    estimate_sensitivities,
    guess_sensitivities,
    room_within,
    spend,
    try_formats,
)
from tsquant.model.conversion import plan_quantization, quantize_weights
from tsquant.model.options import Options
from tsquant.model.report import report_on_model
from tsquant.model.selection import WeightPlan
from tsquant.tensor.distributed.dtensor import has_shards
from tsquant.weights import Weight


class QuantizeWithinBudget(Quantize):
    """Reads the checkpoint twice, one tensor at a time: to try formats, and to quantize."""

    def __init__(
        self, model: PreTrainedModel, options: Options, files: Sequence[str], dtype: torch.dtype
    ) -> None:
        super().__init__(model, options)
        assert options.bits is not None
        self._model, self._bits, self._files, self._dtype = model, options.bits, files, dtype
        self._errors: dict[Weight, list[float]] | None = None  # Only during the first pass.
        self._room(model)  # Refuses an unreachable budget before anything is read.

    def _room(self, model: PreTrainedModel) -> int:
        report = report_on_model(model, model.all_tied_weights_keys)
        return room_within(self._bits, report, self._plan())

    def _plan(self) -> list[WeightPlan]:
        return list(dict.fromkeys(self._decisions.values()))

    def _round(self, decision: WeightPlan, tensor: Tensor) -> Tensor:
        if self._errors is None:
            return super()._round(decision, tensor)
        self._errors[decision.weight] = try_formats(decision, tensor) if decision.is_open else []
        return self._stand_in(decision.weight.name)

    def make_first_pass(self, quantizer: Any, conversions: list[Any]) -> None:
        """Transformers' own loader fills a twin, so the tensors are those of the second pass."""
        twin, plan = copy.deepcopy(self._model), self._plan()
        errors = self._errors = {}
        settings = LoadStateDictConfig(
            dtype=self._dtype,
            dtype_plan=twin._get_dtype_plan(self._dtype),
            hf_quantizer=quantizer,
            weight_mapping=copy.deepcopy(conversions),
        )
        twin._load_pretrained_model(twin, None, list(self._files), settings)
        self._errors = None
        self.raise_any_error()
        # What the checkpoint lacks stays float, and counts as such.
        self._follow([d for d in plan if d.weight in errors or not d.format])
        damages = guess_sensitivities(self._plan(), errors)
        self._follow(spend(self._room(twin), self._plan(), damages))

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        # A rank's share has more than its part of the floats that are not sharded.
        if (spent := report_on_model(model).bits_per_weight) > self._bits and not has_shards(model):
            raise ValueError(
                f"the model came to {spent:.2f} bits per weight, because the checkpoint does not "
                "tie what its config ties; load it as floats, and call tsquant.quantize_"
            )


class QuantizeAfterLoading(LoadingOp):
    """For a state dict, which is in memory as floats anyway."""

    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        super().__init__(model)
        self._options = options

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        assert self._options.bits is not None
        decisions = plan_quantization(model, self._options, None)
        room = room_within(self._options.bits, report_on_model(model), decisions)
        quantize_weights(model, spend(room, decisions, estimate_sensitivities(decisions, {})))
