"""Defines where the pipeline reads a model's float weights, and where its results go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from tsquant.algorithms import require_finite, require_scale_type
from tsquant.errors import naming
from tsquant.model.conversion import update_modules
from tsquant.model.journal import Journal
from tsquant.model.paging import resident
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import WeightPlan
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight

# Takes a weight's plan and its float values, and returns the error of each candidate format.
Measure = Callable[[WeightPlan, Tensor], list[float]]


class Source(ABC):
    """A model whose weights can be read one at a time, from memory or from a checkpoint.

    `model` gives the structure, and may be on the meta device. In that case `ties` maps the name of
    a weight to the name of the weight that it will be tied to.
    """

    model: nn.Module
    ties: Mapping[str, str] = {}
    journal: Journal | None = None  # If there is one, an interrupted calibration can resume.

    def report(self) -> Report:
        """Returns the size of the model before it is quantized."""
        return report_on_model(self.model, self.ties)

    def accept(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        """Returns the plans that still need work, and raises for any that is known to fail."""
        return plans

    @abstractmethod
    def measure(self, plans: Sequence[WeightPlan], measure: Measure) -> dict[Weight, list[float]]:
        """Calls `measure` for each planned weight. A weight that the source lacks is left out."""

    @abstractmethod
    def quantize(self, plans: Sequence[WeightPlan]) -> None:
        """Rounds each weight as its plan says, and stores the result in the model or on disk."""


class ModelInMemory(Source):
    """A model whose float weights are in memory, and are replaced in place."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def accept(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        pending = [plan for plan in plans if not isinstance(plan.weight.value, QuantizedTensor)]
        for plan in pending:
            with naming(plan.weight.name):
                if plan.format:
                    require_finite(resident(plan.weight.value))
                if plan.format and plan.target:
                    require_scale_type(resident(plan.weight.value), plan.format)
        return pending

    def measure(self, plans: Sequence[WeightPlan], measure: Measure) -> dict[Weight, list[float]]:
        errors, total = {}, sum(plan.weight.value.numel() for plan in plans)
        with showing_progress("Trying formats", total, total < QUICK_ELEMENTS) as advance:
            for plan in plans:
                errors[plan.weight] = measure(plan, resident(plan.weight.value))
                advance(plan.weight.value.numel())
        return errors

    def quantize(self, plans: Sequence[WeightPlan]) -> None:
        """Replaces one weight at a time, so memory grows little and an interrupted model runs."""
        total = sum(p.weight.value.numel() for p in plans if p.format and p.rounded is None)
        try:
            with showing_progress("Quantizing", total, total < QUICK_ELEMENTS) as advance:
                for plan in plans:
                    if plan.format:
                        plan.weight.assign(plan.round(plan.weight.value), requires_grad=False)
                        advance(plan.weight.value.numel())
                    plan.weight.note_reason(plan.reason)
        finally:
            update_modules(self.model)
