"""Measures, from gradients, how the errors of each weight reach the model's outputs."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsquant.algorithms import Curvature
from tsquant.formats.scales import from_e4m3, to_e4m3
from tsquant.model.calibration.capture import Matmul, index_weights, observing_matmuls
from tsquant.model.calibration.context import devices_of, reseed
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import Objective
from tsquant.model.journal import Journal
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight, is_stack, role_of

_KEPT_TOKENS = 4096  # The gradients of more tokens do not lower the KL divergence.
_MAX_USES = 8  # A weight that is used several times may keep this multiple of those tokens.


class OutputGradients:
    """The gradients of each layer's outputs for a sample of tokens, kept in the journal as fp8."""

    def __init__(self, journal: Journal, examples: Sequence[Example]) -> None:
        self._journal, self._examples = journal, examples
        self._written: set[str] = set()  # This leaves out what an interrupted run has written.

    def _name(self, weight: Weight, example: Example) -> str:
        return f"gradient {example.number} of {weight.name}"

    def add(self, example: Example, matmul: Matmul) -> None:
        """Keeps the rows that the backward pass multiplies by a weight."""
        if not matmul.is_whole:
            return
        rows = matmul.inputs[0].float()
        sizes = rows.square().mean(1).sqrt()
        kept = ((sizes > 0) & sizes.isfinite()).nonzero()[:, 0]  # Padding has no gradient.
        if not len(kept):
            return
        quota = math.ceil(_KEPT_TOKENS / len(self._examples))
        name = self._name(matmul.weight, example)
        kept = kept[:: math.ceil(len(kept) / quota)]
        entry = to_e4m3(rows[kept] / sizes[kept, None]).cpu(), sizes[kept].cpu()
        if name in self._written:  # The model uses this weight more than once.
            earlier = self._journal.read(name)
            if len(earlier[0]) >= _MAX_USES * quota:
                return
            entry = torch.cat([earlier[0], entry[0]]), torch.cat([earlier[1], entry[1]])
        self._journal.write(name, entry)
        self._written.add(name)

    def read(self, weight: Weight) -> Tensor | None:
        """Returns a weight's `[tokens, out]` gradients, or None if it has none."""
        entries = (self._journal.read(self._name(weight, each)) for each in self._examples)
        if not (parts := [entry for entry in entries if entry]):
            return None
        # A few tokens have huge gradients. The square root keeps them from deciding alone.
        largest = max(sizes.max() for _, sizes in parts)
        return torch.cat(
            [(from_e4m3(d) * (sizes / largest).sqrt()[:, None]).bfloat16() for d, sizes in parts]
        )

    def remove(self, weight: Weight) -> None:
        for example in self._examples:
            self._journal.remove(self._name(weight, example))


def measure_sensitivity(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    examples: Sequence[Example],
    gradients: OutputGradients,
) -> dict[Weight, Curvature]:
    """Fills `gradients`, and sums each weight's squared gradients along its rows and columns."""
    by_weight = {plan.weight: plan for plan in plans if plan.format}
    values = {weight: weight.value.detach() for weight in by_weight}
    sums: dict[Weight, Curvature] = {}

    def accumulate(weight: Weight, gradient: Tensor) -> None:
        squares = by_weight[weight].oriented(gradient).float().square_()
        squares = squares.sum(0) if squares.ndim == 3 else squares
        rows, columns = sums.get(weight, (0, 0))
        sums[weight] = Curvature(rows + squares.sum(1), columns + squares.sum(0))

    # A vocabulary has too many rows for a Hessian, and an expert sees too few tokens.
    layers = [p for p in plans if not (is_stack(p.weight) or role_of(p.weight).is_embedding)]
    regions, objective = index_weights(layers, is_backward=True), Objective(model)
    progress = showing_progress("Measuring sensitivity", len(examples), is_logged=True)
    devices = devices_of(model)
    with progress as advance:
        for example in examples:
            reseed(devices, example.number)
            observing = observing_matmuls(regions, partial(gradients.add, example))
            objective.backward(example, values, accumulate, observing)
            advance(1)
    return {
        weight: Curvature(rows / rows.sum(), columns)
        for weight, (rows, columns) in sums.items()
        if 0 < rows.sum() < torch.inf
    }
