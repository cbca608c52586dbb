"""The stages of a calibration. The model is left as it was, and only the results are returned."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from tsquant.errors import warn
from tsquant.model.budget import Curvatures
from tsquant.model.calibration.capture import Atlas
from tsquant.model.calibration.context import calibrating
from tsquant.model.calibration.distillation import distill
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.layerwise import round_in_order
from tsquant.model.calibration.objective import NoGradient, Objective
from tsquant.model.calibration.schedule import find_schedule, trace
from tsquant.model.calibration.sensitivity import measure_curvatures
from tsquant.model.selection import WeightPlan

# Sensitivity needs about this many examples, and no less than one in so many.
_SENSITIVITY_EXAMPLES, _SENSITIVITY_EVERY = 8, 4
_HELD_OUT_EVERY = 10
_FIRST_HELD_OUT = 3


@contextmanager
def _needing_gradients(consequence: str) -> Iterator[None]:
    try:
        yield
    except NoGradient as cause:
        warn(f"the model's outputs have no gradient ({cause}), so {consequence}.")


def _curvatures(
    model: nn.Module, plans: Sequence[WeightPlan], examples: Sequence[Example]
) -> Curvatures:
    sample = examples[:: min(_SENSITIVITY_EVERY, -(-len(examples) // _SENSITIVITY_EXAMPLES))]
    if pending := [plan for plan in plans if plan.is_open]:
        with _needing_gradients("the budget is spent as it would be without data"):
            return measure_curvatures(model, pending, sample)
    return {}


def calibrate(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    examples: Sequence[Example],
    allocate: Callable[[Curvatures], list[WeightPlan]] | None,
) -> list[WeightPlan]:
    """Returns the plans with their weights rounded. Under a budget, `allocate` chooses formats."""
    held_out = examples[_FIRST_HELD_OUT::_HELD_OUT_EVERY]
    examples = [example for example in examples if example not in held_out]
    with calibrating(model):
        atlas, objective = Atlas([plan for plan in plans if plan.format]), Objective(model)
        for example in held_out:
            trace(objective, atlas, example)  # Or a bad one would come to light only at the end.
        schedule = find_schedule(objective, atlas, examples)
        if allocate:
            plans = allocate(_curvatures(model, plans, examples))
        rounded = round_in_order(
            model, [plan for plan in plans if plan.format], atlas, schedule, examples
        )
        if held_out:
            with _needing_gradients("the scales are not tuned"):
                rounded = distill(model, rounded, examples, held_out)
    return [
        plan._replace(rounded=result.value, reason=result.note)
        if (result := rounded.get(plan.weight))
        else plan
        for plan in plans
    ]
