"""Measures how much an error in each weight would change the model's outputs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsquant.algorithms import Curvature
from tsquant.model.calibration.context import Unfused, WideProducts, substituting
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import Objective
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight


def measure_curvatures(
    model: nn.Module, plans: Sequence[WeightPlan], examples: Sequence[Example]
) -> dict[Weight, Curvature]:
    """From the sums of squared gradients along rows and columns. Leaves out what has none."""
    sums: dict[Weight, Curvature] = {}

    def absorb(plan: WeightPlan, parameter: Tensor) -> None:
        assert parameter.grad is not None
        squares = plan.oriented(parameter.grad.to_dense()).float().square_()
        parameter.grad = None  # At once, or all gradients would exist together.
        squares = squares.sum(0) if squares.ndim == 3 else squares
        rows, columns = sums.get(plan.weight, (0, 0))
        sums[plan.weight] = Curvature(rows + squares.sum(1), columns + squares.sum(0))

    values = {plan.weight: plan.weight.value.detach() for plan in plans}
    leaves = {w: nn.Parameter(v.clone() if v.is_inference() else v) for w, v in values.items()}
    for plan in plans:
        leaves[plan.weight].register_post_accumulate_grad_hook(partial(absorb, plan))
    objective = Objective(model)
    with (
        substituting(leaves),
        Unfused(),
        WideProducts(),
        showing_progress("Measuring sensitivity", len(examples), is_logged=True) as advance,
    ):
        for example in examples:
            objective.differentiate(example, objective.random_loss, leaves.values())
            advance(1)
    return {
        weight: Curvature(rows / rows.sum(), columns)
        for weight, (rows, columns) in sums.items()
        if 0 < rows.sum() < torch.inf
    }
