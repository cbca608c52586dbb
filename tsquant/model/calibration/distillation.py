"""Trains the scales briefly, to bring the quantized model's outputs closer to the float model's."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsquant.algorithms.scale_tuning import ScaleCorrections, is_tunable
from tsquant.model.calibration.context import Float32Matmuls, NoFastPath, reseed, substituting
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import Objective
from tsquant.model.journal import Journal
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight

_STEPS, _WARM_UP_STEPS, _VALIDATE_EVERY = 24, 3, 12
# These learning rates suit 4 bits. Each bit less doubles the error, so it doubles the rates too.
_MATRIX_RATE, _VECTOR_RATE = 6e-4, 4e-4


class _ScaleTrainer:
    """Trains the weights in `plans`, and replaces them there so that only one copy exists."""

    def __init__(self, model: nn.Module, plans: dict[Weight, WeightPlan]) -> None:
        self._objective, self._plans = Objective(model), plans
        self.values = {w: plan.rounded for w, plan in plans.items() if plan.rounded is not None}
        # A plan with a reason fell back to RTN, so the data is no guide to its scales either.
        self.corrections = {
            weight: ScaleCorrections(value._components(), value.format)
            for weight, value in self.values.items()
            if is_tunable(value.format) and not plans[weight].reason
        }
        self.factors = [factor for each in self.corrections.values() for factor in each.factors]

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
        for example in examples:
            loss_function = self._loss_function(example)
            trained = {weight: self.values[weight] for weight in self.corrections}
            with substituting(self.values):
                self._objective.backward(example, loss_function, trained, self._add_gradient)
        optimizer.step()
        optimizer.zero_grad()

    def apply(self, factors: Sequence[Tensor]) -> None:
        """Sets the corrections to `factors`, and rebuilds the weights with them."""
        for own, given in zip(self.factors, factors, strict=True):
            own.copy_(given)
        for weight, corrections in self.corrections.items():
            value = self.values[weight]
            stored = value._stored()
            stored.components.update(corrections.components())
            self.values[weight] = value = value._from_stored(stored, value.dtype)
            self._plans[weight] = self._plans[weight]._replace(rounded=value)

    def optimizer(self) -> torch.optim.Optimizer:
        groups = []
        for weight, scales in self.corrections.items():
            factor = 2 ** (4 - self.values[weight].format.bits)
            groups.append({"params": [scales.matrix], "peak": _MATRIX_RATE * factor})
            groups.append({"params": [scales.rows, scales.columns], "peak": _VECTOR_RATE * factor})
        return torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-15)


def distill(
    model: nn.Module,
    plans: dict[Weight, WeightPlan],
    examples: Sequence[Example],
    held_out: Sequence[Example],
    journal: Journal,
) -> None:
    """Gives the weights in `plans` the scales that did best on `held_out`, tuned or not."""
    trainer = _ScaleTrainer(model, plans)
    if not trainer.corrections:
        return
    optimizer, factors = trainer.optimizer(), trainer.factors
    progress = showing_progress("Tuning scales", _STEPS, is_logged=True)
    with NoFastPath(), Float32Matmuls(), progress as advance:
        if saved := journal.read("tuning"):
            done, best, best_loss, current, state = saved
            trainer.apply(current)
            optimizer.load_state_dict(state)
            advance(done)
        else:
            done, best, best_loss = 0, [each.clone() for each in factors], trainer.loss(held_out)
        for step in range(done, _STEPS):
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min((step + 1) / _WARM_UP_STEPS, 1 - step / _STEPS)
            # With more examples than steps, several share a step. With fewer, they are reused.
            trainer.step(examples[step % len(examples) :: _STEPS], optimizer)
            trainer.apply(factors)
            advance(1)
            if (step + 1) % _VALIDATE_EVERY == 0:
                if not (loss := trainer.loss(held_out)) < best_loss:
                    break
                best, best_loss = [each.clone() for each in factors], loss
            journal.write("tuning", (step + 1, best, best_loss, factors, optimizer.state_dict()))
        trainer.apply(best)
