"""Runs GPTQ on the weights in the order of their use, on the quantized model's activations.

The work goes a block at a time. Every example passes the float block once, which gives the inputs
that each weight should have had. Then, for each group of weights that share an input, it passes the
block as quantized so far, up to that group. So one Hessian exists at a time. Experts and shared
weights run as floats, and are quantized after their last use.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.algorithms import Hessian, quantize_gptq
from tsquant.model.calibration.blocks import Stepper, StopRun, as_zeros, stepping
from tsquant.model.calibration.capture import Matmul, Regions, observing_matmuls
from tsquant.model.calibration.context import release_free_memory, substituting
from tsquant.model.calibration.examples import Coverage, Example
from tsquant.model.calibration.schedule import Schedule, Step
from tsquant.model.journal import Journal
from tsquant.model.paging import resident
from tsquant.model.progress import Advance, showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.model.tables import number_ranges
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, role_of

# If float and quantized activations differ by more than this share, routers chose different tokens.
_MAX_INPUT_ERROR = 0.9

Hessians = dict[int, Hessian]  # One for each expert, or just the key 0.


def _fallback_note(weight: Weight, causes: dict[int, str]) -> str | None:
    role = role_of(weight)
    if not causes or (role.is_embedding and not role.is_head):
        return None  # An embedding is only looked up, so it never has a Hessian.
    if weight.value.ndim == 2:
        return f"data-free fallback: {causes[0]}"
    notes = (
        f"expert {number_ranges({e for e in causes if causes[e] == cause})}: {cause}"
        for cause in sorted(set(causes.values()))
    )
    return f"data-free fallback for {', and '.join(notes)}"


def _are_same_tokens(rows: Tensor, float_rows: Tensor) -> bool:
    if rows.shape != float_rows.shape:
        return False
    return bool((rows - float_rows).float().norm() < _MAX_INPUT_ERROR * float_rows.float().norm())


class _Stream:
    """The outputs of the finished blocks for every example, in the float or the quantized model."""

    def __init__(self, stepper: Stepper, regions: Regions, examples: Sequence[Example]) -> None:
        self._stepper, self._regions = stepper, regions
        self._outputs: dict[Example, dict[int, Any]] = {example: {} for example in examples}

    def run(self, number: int, steps: Sequence[Step], observe: Callable[..., None]) -> None:
        """Runs step `number` on each example, and calls `observe(example, matmul)` within it."""
        step, later = steps[number], steps[number + 1 :]
        needed = {block for each in later for block in each.needs or ()}

        def observe_in_step(example: Example, matmul: Matmul) -> None:
            if self._stepper.step == number:
                observe(example, matmul)

        for example, outputs in self._outputs.items():
            given = {} if step.needs is None else outputs
            with observing_matmuls(self._regions, partial(observe_in_step, example)):
                self._stepper.run(example, given, number)
            if number in given:  # `observe` has let the step finish.
                outputs[number] = given[number]
                for block in {number, *(step.needs or ())}.intersection(outputs) - needed:
                    outputs[block] = as_zeros(outputs[block])


class _Rounder:
    """Collects Hessians and rounds weights. `finished` has each weight's plan with its result."""

    def __init__(self, plans: dict[Weight, WeightPlan], journal: Journal, advance: Advance) -> None:
        self._plans, self._journal, self._advance = plans, journal, advance
        self.finished: dict[Weight, WeightPlan] = {}
        self.coverage = Coverage()
        self._hessians: dict[Weight, Hessians] = {}
        # bfloat16 is exact enough to show how far the quantized model's inputs have drifted.
        self._float_inputs: dict[tuple[Weight, Example], Tensor] = {}
        for weight, plan in plans.items():
            if saved := journal.read(weight.name):
                self._finish(plan, saved[0].to(weight.value.device), saved[1])

    def _finish(self, plan: WeightPlan, value: QuantizedTensor, note: str | None) -> None:
        self.finished[plan.weight] = plan._replace(rounded=value, reason=note)
        self._advance(value.numel())

    def keep_float_input(self, weights: set[Weight], example: Example, matmul: Matmul) -> None:
        if matmul.weight in weights:
            rows = example.without_padding(matmul.inputs[0])
            self._float_inputs[matmul.weight, example] = rows.to(torch.bfloat16, copy=True)

    def accumulate(self, group: Sequence[Weight], example: Example, matmul: Matmul) -> None:
        """Adds a matmul's inputs to the Hessians of the weights in `group`, which share them."""
        weight = matmul.weight
        hessians = self._hessians.setdefault(weight, {})
        for expert, rows in matmul.inputs.items():
            # Some models give every expert all tokens, with zeros for those routed elsewhere.
            rows = example.without_padding(rows) if weight.value.ndim == 2 else rows[rows.any(-1)]
            example.require_finite(rows, f"the input of {weight.name}")
            for each in group:
                self.coverage.add(each, rows)
            float_rows = self._float_inputs.pop((weight, example), None)
            if float_rows is not None and not _are_same_tokens(rows, float_rows):
                float_rows = None
            if expert not in hessians:
                hessians[expert] = Hessian(rows.shape[1])
            hessians[expert].add(rows, float_rows)

    def stop_at(self, group: Sequence[Weight], example: Example, matmul: Matmul) -> None:
        if matmul.weight is group[0]:
            self.accumulate(group, example, matmul)
            raise StopRun

    def round(self, group: Sequence[Weight]) -> None:
        hessians = self._hessians.pop(group[0], {})
        for weight in group:
            if weight in self.finished:
                continue
            plan = self._plans[weight]
            assert plan.format is not None
            values = plan.oriented(resident(weight.value))
            stored, causes = quantize_gptq(
                values, plan.format, hessians, bool(plan.target), plan.shared_peak
            )
            stored = stored.with_transposed(plan.transposed)
            result = (
                QuantizedTensor._from_stored(stored, values.dtype),
                _fallback_note(weight, causes),
            )
            self._journal.write(weight.name, result)
            self._finish(plan, *result)


def quantize_layerwise(
    model: nn.Module,
    all_plans: Sequence[WeightPlan],
    regions: Regions,
    schedule: Schedule,
    examples: Sequence[Example],
    journal: Journal,
) -> dict[Weight, WeightPlan]:
    """Returns each plan that has a format, with its quantized weight in `rounded`.

    The weights that the journal has are not rounded again, though the examples still pass them.
    """
    plans = {plan.weight: plan for plan in all_plans if plan.format}
    steps, others = schedule.steps, {weight for step in schedule.steps for weight in step.others}
    total = sum(weight.value.numel() for weight in plans)
    progress = showing_progress("Rounding layer by layer", total, is_logged=True)
    with stepping(model, schedule.blocks) as stepper, progress as advance:
        rounder, quantized = _Rounder(plans, journal, advance), dict[Weight, Any]()
        finished = rounder.finished
        float_stream, stream = (_Stream(stepper, regions, examples) for _ in range(2))

        def accumulate_others(example: Example, matmul: Matmul) -> None:
            if matmul.weight in others and matmul.weight not in finished:
                rounder.accumulate([matmul.weight], example, matmul)

        for number, step in enumerate(steps):
            if len(finished) == len(plans):
                break
            pending = {group[0] for group in step.groups if not finished.keys() >= set(group)}
            if any(each.groups for each in steps[number:]):
                float_stream.run(number, steps, partial(rounder.keep_float_input, pending))
            for group in step.groups:
                if group[0] in pending:
                    with substituting(quantized):
                        stream.run(number, steps, partial(rounder.stop_at, group))
                    rounder.round(group)
                quantized |= {weight: finished[weight].rounded for weight in group}
            if step.others or number + 1 < len(steps):
                with substituting(quantized):
                    stream.run(number, steps, accumulate_others)
            for weight in step.others:
                rounder.round([weight])
            release_free_memory()
        for weight in plans:
            rounder.round([weight])
    rounder.coverage.warn_if_scarce()
    return {weight: finished[weight] for weight in plans}  # A resumed run has the same order.
