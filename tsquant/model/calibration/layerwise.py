"""Runs GPTQ a block at a time: all examples pass a block, and then its weights are rounded.

So only the Hessians of one block exist at once, beside the outputs that later blocks still need.
The examples pass the float model. Passing the quantized one, and fitting each layer to undo the
errors of earlier ones, takes twice as long and does not lower the KL divergence.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

from torch import nn

from tsquant.algorithms import Hessian, quantize_gptq
from tsquant.model.calibration.blocks import Stepper, StopRun, as_zeros, stepping
from tsquant.model.calibration.capture import Matmul, Regions, observing_matmuls
from tsquant.model.calibration.examples import Coverage, Example
from tsquant.model.calibration.schedule import Schedule
from tsquant.model.calibration.sensitivity import OutputGradients
from tsquant.model.journal import Journal
from tsquant.model.paging import release_free_memory, resident
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.model.tables import number_ranges
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, is_stack, role_of

Hessians = dict[int, Hessian]  # One for each expert, or just the key 0.
Rounded = tuple[QuantizedTensor, str | None]  # A quantized weight, and its note in the report.


def _fallback_note(weight: Weight, causes: dict[int, str]) -> str | None:
    role = role_of(weight)
    if not causes or (role.is_embedding and not role.is_head):
        return None  # An embedding is only looked up, so it never has a Hessian.
    if not is_stack(weight):
        return f"data-free fallback: {causes[0]}"
    notes = (
        f"expert {number_ranges({e for e in causes if causes[e] == cause})}: {cause}"
        for cause in sorted(set(causes.values()))
    )
    return f"data-free fallback for {', and '.join(notes)}"


class _Stream:
    """Takes every example through the steps, and collects the Hessians of the `wanted` weights."""

    def __init__(
        self,
        stepper: Stepper,
        regions: Regions,
        schedule: Schedule,
        examples: Sequence[Example],
        wanted: Container[Weight],
    ) -> None:
        self._stepper, self._regions, self._schedule = stepper, regions, schedule
        self._outputs: dict[Example, dict[int, Any]] = {example: {} for example in examples}
        self._wanted = wanted
        self.hessians = defaultdict[Weight, Hessians](dict)
        self.coverage = Coverage()

    def _observe(self, number: int, example: Example, matmul: Matmul) -> None:
        weight = matmul.weight
        if self._stepper.step != number:
            return
        for expert, rows in matmul.inputs.items() if weight in self._wanted else ():
            # Some models give every expert all tokens, with zeros for those routed elsewhere.
            rows = rows[rows.any(-1)] if is_stack(weight) else example.without_padding(rows)
            example.require_finite(rows, f"the input of {weight.name}")
            self.coverage.add(weight, rows)
            if expert not in (hessians := self.hessians[weight]):
                hessians[expert] = Hessian(rows.shape[1])
            hessians[expert].add(rows)
        if weight is self._schedule.last_weight:
            raise StopRun

    def run(self, number: int) -> None:
        step, *later = self._schedule.steps[number:]
        needed = {block for each in later for block in each.needs or ()}
        for example, outputs in self._outputs.items():
            given = {} if step.needs is None else outputs
            with observing_matmuls(self._regions, partial(self._observe, number, example)):
                self._stepper.run(example, given, number)
            if number in given:
                outputs[number] = given[number]
            for block in {number, *(step.needs or ())}.intersection(outputs) - needed:
                outputs[block] = as_zeros(outputs[block])


def _round(plan: WeightPlan, hessians: Hessians, gradients: OutputGradients) -> Rounded:
    assert plan.format is not None
    values, rows = resident(plan.weight.value), gradients.read(plan.weight)
    stored, causes = quantize_gptq(
        plan.oriented(values), plan.format, hessians, rows, bool(plan.target), plan.shared_peak
    )
    return plan.as_weight(stored, values), _fallback_note(plan.weight, causes)


def _with_result(plan: WeightPlan, journal: Journal) -> WeightPlan:
    value, note = journal.read(plan.weight.name)
    release_free_memory()
    return plan._replace(rounded=value.to(plan.weight.value.device), reason=note)


def quantize_layerwise(
    model: nn.Module,
    all_plans: Sequence[WeightPlan],
    regions: Regions,
    schedule: Schedule,
    examples: Sequence[Example],
    gradients: OutputGradients,
    journal: Journal,
) -> list[WeightPlan]:
    """Returns the plans, with the quantized weight of each that has a format in `rounded`.

    The weights that the journal has are not rounded again, though the examples still pass them.
    """
    plans = {plan.weight: plan for plan in all_plans}
    pending = {weight for weight, plan in plans.items() if plan.format}
    total = sum(weight.value.numel() for weight in pending)
    progress = showing_progress("Rounding layer by layer", total, is_logged=True)
    with stepping(model, schedule.blocks) as stepper, progress as advance:

        def finish(weight: Weight) -> None:
            pending.remove(weight)
            gradients.remove(weight)
            advance(weight.value.numel())

        def round_group(group: Sequence[Weight], hessians: Hessians) -> None:
            for weight in filter(pending.__contains__, group):
                release_free_memory()
                journal.write(weight.name, _round(plans[weight], hessians, gradients))
                finish(weight)

        for weight in list(pending):
            if journal.read(weight.name):
                finish(weight)
        groups = [group for step in schedule.steps for group in step.groups]
        wanted = {group[0] for group in groups if pending.intersection(group)}
        wanted |= pending.difference(*groups)  # No traced example used these.
        stream = _Stream(stepper, regions, schedule, examples, wanted)
        for number, step in enumerate(schedule.steps):
            if pending:
                stream.run(number)
            for group in step.groups:
                round_group(group, stream.hessians.pop(group[0], {}))
                wanted.discard(group[0])
        for weight in plans:
            round_group([weight], stream.hessians.pop(weight, {}))
    stream.coverage.warn_if_scarce()
    del stream  # The results stay in the journal until the examples' activations are freed.
    return [_with_result(plan, journal) if plan.format else plan for plan in all_plans]
