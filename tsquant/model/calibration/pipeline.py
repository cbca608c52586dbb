"""Runs the stages of calibration: bit allocation, GPTQ, and distillation of the scales."""

import math
from collections.abc import Callable, Sequence

from torch import nn

from tsquant.formats import Format
from tsquant.model.budget import Curvatures
from tsquant.model.calibration.capture import index_weights
from tsquant.model.calibration.context import calibrating
from tsquant.model.calibration.distillation import distill
from tsquant.model.calibration.examples import Example, read_examples
from tsquant.model.calibration.layerwise import quantize_layerwise
from tsquant.model.calibration.objective import measure_curvatures, needing_gradients
from tsquant.model.calibration.schedule import find_schedule
from tsquant.model.journal import Journal
from tsquant.model.selection import WeightPlan

# Sensitivity is measured on about 8 examples, or on every fourth example if that is more.
_SENSITIVITY_EXAMPLES, _SENSITIVITY_EVERY = 8, 4
_FIRST_HELD_OUT, _HELD_OUT_EVERY = 3, 10


def _allocate(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    examples: Sequence[Example],
    allocate: Callable[[Curvatures], list[WeightPlan]],
    journal: Journal,
) -> list[WeightPlan]:
    """Returns the plans with the formats that the budget chooses from measured sensitivities."""
    if (formats := journal.read("formats")) is None:
        step = min(_SENSITIVITY_EVERY, math.ceil(len(examples) / _SENSITIVITY_EXAMPLES))
        curvatures: Curvatures = {}
        if budgeted := [plan for plan in plans if plan.is_budgeted]:
            with needing_gradients("the budget is spent as it would be without data"):
                curvatures = measure_curvatures(model, budgeted, examples[::step])
        formats = {p.weight.name: p.format.to_dict() for p in allocate(curvatures) if p.format}
        journal.write("formats", formats)
    chosen = {name: Format.from_dict(fields) for name, fields in formats.items()}
    return [p._replace(format=chosen.get(p.weight.name), is_budgeted=False) for p in plans]


def calibrate(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    data: object,
    allocate: Callable[[Curvatures], list[WeightPlan]] | None,
    journal: Journal,
) -> list[WeightPlan]:
    """Returns the plans with their quantized weights, and leaves the model unchanged."""
    examples = read_examples(data)
    held_out = examples[_FIRST_HELD_OUT::_HELD_OUT_EVERY]
    examples = [example for example in examples if example not in held_out]
    with calibrating(model):
        regions = index_weights(plans)
        schedule = find_schedule(model, regions, examples, held_out)
        if allocate:
            plans = _allocate(model, plans, examples, allocate, journal)
        finished = quantize_layerwise(model, plans, regions, schedule, examples, journal)
        if held_out:
            with needing_gradients("the scales are not tuned"):
                distill(model, finished, examples, held_out, journal)
    return [finished.get(plan.weight, plan) for plan in plans]
