"""Trains the scales briefly, to bring the quantized model's outputs closer to the float model's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsquant.algorithms.scale_tuning import ScaleCorrections, is_tunable
from tsquant.model.calibration.context import Float32Matmuls, NoFastPath, reseed, substituting
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import Objective
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight

_STEPS, _WARM_UP_STEPS, _VALIDATE_EVERY = 24, 3, 12
# These learning rates suit 4 bits. Each bit less doubles the error, so it doubles the rates too.
_MATRIX_RATE, _VECTOR_RATE = 6e-4, 4e-4


class _ScaleTrainer:
    def __init__(self, model: nn.Module, plans: Mapping[Weight, WeightPlan]) -> None:
        self._objective, self._plans = Objective(model), plans
        self.values = {w: plan.rounded for w, plan in plans.items() if plan.rounded is not None}
        # A plan with a reason fell back to RTN, so the data is no guide to its scales either.
        self.corrections = {
            weight: ScaleCorrections(value._components(), value.format)
            for weight, value in self.values.items()
            if is_tunable(value.format) and not plans[weight].reason
        }

    def _loss_function(self, example: Example) -> Callable[[list[Tensor]], Tensor]:
        """Returns a loss against the float model's outputs, and reseeds so the next run matches."""
        reseed(self._objective.devices, example.number)
        expected = self._objective.outputs(example)
        reseed(self._objective.devices, example.number)
        return partial(self._objective.divergence, expected=expected)

    def loss(self, examples: Sequence[Example]) -> float:
        total = 0.0
        for example in examples:
            loss_function = self._loss_function(example)
            with substituting(self.values):
                total += loss_function(self._objective.outputs(example)).item()
        return total

    def _add_gradient(self, weight: Weight, gradient: Tensor) -> None:
        products = self.values[weight].dequantize().float().mul_(gradient)
        self.corrections[weight].add_gradient(self._plans[weight].oriented(products))

    def step(self, examples: Sequence[Example], optimizer: torch.optim.Optimizer) -> None:
        trained = {weight: self.values[weight] for weight in self.corrections}
        for example in examples:
            loss_function = self._loss_function(example)
            with substituting(self.values):
                self._objective.backward(example, loss_function, trained, self._add_gradient)
        optimizer.step()
        optimizer.zero_grad()
        for weight, value in trained.items():
            stored = value._stored()
            stored.components.update(self.corrections[weight].components())
            self.values[weight] = value._from_stored(stored, value.dtype)


def distill(
    model: nn.Module,
    plans: dict[Weight, WeightPlan],
    examples: Sequence[Example],
    held_out: Sequence[Example],
) -> dict[Weight, WeightPlan]:
    """Returns the plans with the scales that did best on `held_out`, tuned or not."""
    trainer = _ScaleTrainer(model, plans)
    if not trainer.corrections:
        return plans
    groups = []
    for weight, scales in trainer.corrections.items():
        factor = 2 ** (4 - trainer.values[weight].format.bits)
        groups.append({"params": [scales.matrix], "lr": _MATRIX_RATE * factor})
        groups.append({"params": [scales.rows, scales.columns], "lr": _VECTOR_RATE * factor})
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-15)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / _STEPS)
    )
    progress = showing_progress("Tuning scales", _STEPS, is_logged=True)
    with NoFastPath(), Float32Matmuls(), progress as advance:
        best, best_loss = dict(trainer.values), trainer.loss(held_out)
        for step in range(_STEPS):
            # With more examples than steps, several share a step. With fewer, they are reused.
            trainer.step(examples[step % len(examples) :: _STEPS], optimizer)
            scheduler.step()
            advance(1)
            if (step + 1) % _VALIDATE_EVERY == 0:
                if not (loss := trainer.loss(held_out)) < best_loss:
                    break
                best, best_loss = dict(trainer.values), loss
    return {weight: plan._replace(rounded=best[weight]) for weight, plan in plans.items()}
