"""A short training of the scales, so that the whole model's outputs come closer to the float's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tsquant.algorithms.scale_tuning import ScaleCorrections, is_tunable
from tsquant.model.calibration.context import (
    Unfused,
    WideProducts,
    devices_of,
    reseed,
    substituting,
)
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.layerwise import Rounded
from tsquant.model.calibration.objective import Objective
from tsquant.model.progress import showing_progress
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight

_STEPS = 24
_CHECK_EVERY = 12
_WARM_UP_STEPS = 3
# For 4 bits. The error doubles with each bit less, and so does the rate.
_MATRIX_RATE = 6e-4
_VECTOR_RATE = 4e-4


class _Student:
    def __init__(self, model: nn.Module, rounded: Mapping[Weight, Rounded]) -> None:
        self._model, self._objective, self._devices = model, Objective(model), devices_of(model)
        self.weights = {weight: each.value for weight, each in rounded.items()}
        self.corrections = {
            weight: ScaleCorrections(value._components(), value.format)
            for weight, (value, fallback) in rounded.items()
            if is_tunable(value.format) and not fallback
        }

    def _distance_from_float(self, example: Example) -> Callable[[list[Tensor]], Tensor]:
        """The next run gets the same random numbers as the float model's."""
        reseed(self._devices, example.number)
        expected = self._objective.outputs(example)
        reseed(self._devices, example.number)
        return partial(self._objective.divergence, expected=expected)

    def loss(self, examples: Sequence[Example]) -> float:
        total = 0.0
        for example in examples:
            distance = self._distance_from_float(example)
            with substituting(self.weights):
                total += distance(self._objective.outputs(example)).item()
        return total

    def _absorb(self, weight: Weight, parameter: QuantizedTensor) -> None:
        assert parameter.grad is not None
        products = parameter.dequantize().float().mul_(parameter.grad.to_dense())
        parameter.grad = None  # At once, or all gradients would exist together.
        transposed = parameter._spec.transposed
        self.corrections[weight].add_gradient(products.mT if transposed else products)

    def add_gradients(self, examples: Sequence[Example]) -> None:
        leaves = {weight: nn.Parameter(self.weights[weight]) for weight in self.corrections}
        for weight, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(partial(self._absorb, weight))
        for example in examples:
            distance = self._distance_from_float(example)
            with substituting(self.weights | leaves):
                self._objective.differentiate(example, distance, leaves.values())

    def apply_corrections(self) -> None:
        for weight, corrections in self.corrections.items():
            old = self.weights[weight]
            stored = old._stored()
            stored.components.update(corrections.components())
            self.weights[weight] = old._from_stored(stored, old.dtype)


def _optimizer(student: _Student) -> torch.optim.Optimizer:
    groups = [
        {"params": parameters, "lr": rate * 2 ** (4 - student.weights[weight].format.bits)}
        for weight, each in student.corrections.items()
        for parameters, rate in (
            ([each.matrix], _MATRIX_RATE),
            ([each.rows, each.columns], _VECTOR_RATE),
        )
    ]
    return torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-15)


def distill(
    model: nn.Module,
    rounded: Mapping[Weight, Rounded],
    examples: Sequence[Example],
    held_out: Sequence[Example],
) -> dict[Weight, Rounded]:
    """Gives the scales that did best on `held_out`, which may be those that it started from."""
    student = _Student(model, rounded)
    if not student.corrections:
        return dict(rounded)
    optimizer = _optimizer(student)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / _STEPS)
    )
    with (
        Unfused(),
        WideProducts(),
        showing_progress("Tuning scales", _STEPS, is_logged=True) as advance,
    ):
        best, least = dict(student.weights), student.loss(held_out)
        for step in range(_STEPS):
            # Many examples share a step, and few are used again.
            student.add_gradients(examples[step % len(examples) :: _STEPS])
            optimizer.step()
            optimizer.zero_grad()
            rates.step()
            student.apply_corrections()
            advance(1)
            if (step + 1) % _CHECK_EVERY == 0:
                if not (loss := student.loss(held_out)) < least:
                    break
                best, least = dict(student.weights), loss
    return {weight: each._replace(value=best[weight]) for weight, each in rounded.items()}
