"""Runs GPTQ on the weights in the order of their use, on the quantized model's activations.

Every example runs twice: through the float model, and through the model as quantized so far. All
forward passes pause at a weight until it is quantized, so only that weight's Hessian exists, and no
layer runs more than twice per example. The passes do not pause at experts or shared weights, which
run as floats and are quantized after their last use.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from tsquant.algorithms import Hessian, quantize_gptq
from tsquant.model.calibration.capture import Matmul, Regions, observing_matmuls
from tsquant.model.calibration.context import devices_of, reseed
from tsquant.model.calibration.examples import Coverage, Example
from tsquant.model.calibration.objective import NoGradient, Objective
from tsquant.model.calibration.paused_forward import paused_forwards
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.model.tables import number_ranges
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, role_of

# If float and quantized activations differ by more than this share, routers chose different tokens.
_MAX_INPUT_ERROR = 0.9


class Schedule(NamedTuple):
    # The passes pause at these weights, which every example uses exactly once and in this order.
    sequential: list[Weight]
    # Maps each other weight to the number of sequential weights before its last use.
    last_uses: dict[Weight, int]


def _trace(objective: Objective, regions: Regions, example: Example) -> list[Matmul]:
    """Returns the matmuls of one forward pass without their activations, and raises if it fails."""
    matmuls = []

    def observe(matmul: Matmul) -> None:
        matmuls.append(matmul._replace(inputs={}))
        place = f"the input of {matmul.weight.name}"
        for rows in matmul.inputs.values():
            example.require_finite(example.without_padding(rows), place)

    with observing_matmuls(regions, observe), suppress(NoGradient):
        objective.outputs(example)
    return matmuls


def find_schedule(
    objective: Objective, regions: Regions, examples: Sequence[Example], held_out: Sequence[Example]
) -> Schedule:
    """Finds the order in which the model uses its weights, from up to three examples."""
    for example in held_out:  # Check these now, or a bad example would fail in the last stage.
        _trace(objective, regions, example)
    chosen = sorted({0, len(examples) // 2, len(examples) - 1})
    traces = [_trace(objective, regions, examples[index]) for index in chosen]
    counts = [Counter(matmul.weight for matmul in trace) for trace in traces]
    sequential = dict.fromkeys(
        weight
        for weight, _, is_whole in traces[0]
        # A tied head is also an embedding, so it must not compensate for earlier layers' errors.
        if is_whole and len(weight.places) == 1 and all(count[weight] == 1 for count in counts)
    )
    last_uses: dict[Weight, int] = {}
    for trace in traces:
        passed = 0
        for weight, _, _ in trace:
            if weight in sequential:
                passed += 1
            else:
                last_uses[weight] = max(passed, last_uses.get(weight, 0))
    return Schedule(list(sequential), last_uses)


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


def quantize_layerwise(
    model: nn.Module,
    all_plans: Sequence[WeightPlan],
    regions: Regions,
    schedule: Schedule,
    examples: Sequence[Example],
) -> dict[Weight, WeightPlan]:
    """Returns each plan that has a format, with its quantized weight in `rounded`."""
    plans = {plan.weight: plan for plan in all_plans if plan.format}
    hessians: dict[Weight, dict[int, Hessian]] = {weight: {} for weight in plans}
    finished: dict[Weight, WeightPlan] = {}
    sequential, coverage, devices = set(schedule.sequential), Coverage(), devices_of(model)

    def accumulate(example: Example, matmul: Matmul, float_matmul: Matmul | None = None) -> None:
        weight = matmul.weight
        for expert, rows in matmul.inputs.items():
            # Some models give every expert all tokens, with zeros for those routed elsewhere.
            rows = example.without_padding(rows) if weight.value.ndim == 2 else rows[rows.any(-1)]
            example.require_finite(rows, f"the input of {weight.name}")
            coverage.add(weight, rows)
            float_rows = example.without_padding(float_matmul.inputs[0]) if float_matmul else None
            if float_rows is not None and not _are_same_tokens(rows, float_rows):
                float_rows = None
            if expert not in hessians[weight]:
                hessians[weight][expert] = Hessian(rows.shape[1])
            hessians[weight][expert].add(rows, float_rows)

    def quantize(weight: Weight) -> None:
        plan = plans[weight]
        assert plan.format is not None
        values = plan.oriented(weight.value.detach())
        stored, causes = quantize_gptq(
            values, plan.format, hessians.pop(weight), bool(plan.target), plan.shared_peak
        )
        value = QuantizedTensor._from_stored(stored.with_transposed(plan.transposed), values.dtype)
        finished[weight] = plan._replace(rounded=value, reason=_fallback_note(weight, causes))
        advance(values.numel())

    def forward(example: Example, is_quantized: bool, pause: Callable[[Matmul], None]) -> None:
        def observe(matmul: Matmul) -> Tensor | None:
            weight, _, is_whole = matmul
            if weight in sequential and is_whole and weight not in finished:
                pause(matmul)
            elif is_quantized and weight not in finished:
                accumulate(example, matmul)
            if is_quantized and is_whole and weight in finished:
                return plans[weight].oriented(finished[weight].round(weight.value))
            return None

        with observing_matmuls(regions, observe):
            example.run(model)

    def resume(weight: Weight | None, step: int) -> None:
        for index, each in enumerate(passes):
            if weight is None or each.matmul_with(weight):
                # An example's float and quantized passes draw the same random numbers.
                reseed(devices, step * len(passes) + index // 2)
                each.resume()

    jobs = [partial(forward, example, kind) for example in examples for kind in (False, True)]
    total = sum(weight.value.numel() for weight in plans)
    progress = showing_progress("Rounding layer by layer", total, is_logged=True)
    with paused_forwards(jobs) as passes, progress as advance:
        resume(None, 0)
        for step, weight in enumerate(schedule.sequential):
            for other, last_use in schedule.last_uses.items():
                if last_use == step:
                    quantize(other)
            for example, floats, quantized in zip(examples, passes[::2], passes[1::2], strict=True):
                if matmul := quantized.matmul_with(weight):
                    accumulate(example, matmul, floats.matmul_with(weight))
            quantize(weight)
            resume(weight, step + 1)
        for weight in plans:
            if weight not in finished:
                quantize(weight)
    coverage.warn_if_scarce()
    return finished
