"""Runs the stages of calibration: sensitivity, bit allocation and GPTQ."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from tsquant.errors import warn
from tsquant.formats import Format
from tsquant.model.budget import Curvatures
from tsquant.model.calibration.capture import index_weights
from tsquant.model.calibration.context import calibrating
from tsquant.model.calibration.examples import read_examples
from tsquant.model.calibration.layerwise import quantize_layerwise
from tsquant.model.calibration.objective import NoGradient
from tsquant.model.calibration.schedule import find_schedule
from tsquant.model.calibration.sensitivity import OutputGradients, measure_sensitivity
from tsquant.model.journal import Journal
from tsquant.model.selection import WeightPlan

# Sensitivity is measured on about 8 examples, or on every fourth example if that is more.
_SENSITIVITY_EXAMPLES, _SENSITIVITY_EVERY = 8, 4

Allocate = Callable[[Curvatures], list[WeightPlan]]


def _choose_formats(
    plans: Sequence[WeightPlan], measure: Callable[[], Curvatures], allocate: Allocate | None
) -> dict[str, dict[str, Any]]:
    """Measures sensitivity, and returns the fields of each weight's format, by its name."""
    try:
        curvatures = measure()
    except NoGradient as cause:
        curvatures, loss = {}, "each layer is rounded without regard to later ones"
        if allocate:
            loss += ", and the budget is spent as it would be without data"
        warn(f"the model's outputs have no gradient ({cause}), so {loss}.")
    if allocate:
        budgeted = {plan.weight for plan in plans if plan.is_budgeted}
        plans = allocate(
            {weight: each for weight, each in curvatures.items() if weight in budgeted}
        )
    return {plan.weight.name: plan.format.to_dict() for plan in plans if plan.format}


def calibrate(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    data: object,
    allocate: Allocate | None,
    journal: Journal,
) -> list[WeightPlan]:
    """Returns the plans with their quantized weights, and leaves the model unchanged."""
    examples = read_examples(data)
    sample = examples[:: min(_SENSITIVITY_EVERY, math.ceil(len(examples) / _SENSITIVITY_EXAMPLES))]
    gradients = OutputGradients(journal, sample)
    with calibrating(model):
        regions = index_weights(plans)
        schedule = find_schedule(model, regions, examples)
        if (formats := journal.read("formats")) is None:
            measure = partial(measure_sensitivity, model, plans, sample, gradients)
            journal.write("formats", formats := _choose_formats(plans, measure, allocate))
        chosen = {name: Format.from_dict(fields) for name, fields in formats.items()}
        plans = [p._replace(format=chosen.get(p.weight.name), is_budgeted=False) for p in plans]
        return quantize_layerwise(model, plans, regions, schedule, examples, gradients, journal)
