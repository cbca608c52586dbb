"""Rounds the weights in the order of their use, each with the inputs that it is going to get.

Every example runs twice, through the float model and through the one quantized so far. All passes
wait at a weight until it is rounded, so only that weight's statistics exist, and no layer runs
more than those two times. Experts and shared weights are not waited for: they run as floats, and
are rounded once all passes are beyond them.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from tsquant.algorithms import Hessian, quantize_gptq
from tsquant.model.calibration.capture import Atlas, Use, watching
from tsquant.model.calibration.context import devices_of, reseed
from tsquant.model.calibration.coverage import Coverage
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.paused_forward import Lane, Pause, running_lanes
from tsquant.model.calibration.schedule import Schedule
from tsquant.model.progress import showing_progress
from tsquant.model.selection import WeightPlan
from tsquant.model.tables import number_ranges
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight, role_of

# Rows that differ by more than this are not the same tokens: a router has sent them other ways.
_LARGEST_DRIFT = 0.9


class Rounded(NamedTuple):
    value: QuantizedTensor
    note: str | None = None  # What the report says about how it was rounded.


def _note(weight: Weight, fallbacks: dict[int, str]) -> str | None:
    role = role_of(weight)
    if not fallbacks or (role.is_embedding and not role.is_head):
        return None  # Nothing can be learnt about a table that is only looked up.
    if weight.value.ndim == 2:
        return f"data-free fallback: {fallbacks[0]}"
    causes = (
        f"expert {number_ranges({e for e in fallbacks if fallbacks[e] == cause})}: {cause}"
        for cause in sorted(set(fallbacks.values()))
    )
    return f"data-free fallback for {', and '.join(causes)}"


class _Rounding:
    def __init__(
        self, model: nn.Module, plans: Sequence[WeightPlan], atlas: Atlas, schedule: Schedule
    ) -> None:
        self._model, self._atlas = model, atlas
        self._plans = {plan.weight: plan for plan in plans}
        self._stops = set(schedule.stops)
        self._moments: dict[Weight, dict[int, Hessian]] = {}
        self.results: dict[Weight, Rounded] = {}
        self.coverage = Coverage()

    def run(self, example: Example, is_quantized: bool, pause: Pause) -> None:
        def observe(use: Use) -> Tensor | None:
            if use.weight in self._stops and use.is_whole and use.weight not in self.results:
                pause(use)
            elif is_quantized and use.weight not in self.results:
                self.record(example, use)
            if is_quantized and use.is_whole and use.weight in self.results:
                return self._plans[use.weight].oriented(self.results[use.weight].value)
            return None

        with watching(self._atlas, observe):
            example.run(self._model)

    def record(self, example: Example, use: Use, original: Use | None = None) -> None:
        moments = self._moments.setdefault(use.weight, {})
        for expert, rows in use.inputs.items():
            if use.weight.value.ndim == 2:
                rows = example.without_padding(rows)
            else:
                rows = rows[
                    rows.any(-1)
                ]  # Some models give every expert all tokens, most as zeros.
            example.require_finite(rows, f"the input of {use.weight.name}")
            self.coverage.add(use.weight, rows)
            originals = example.without_padding(original.inputs[0]) if original else None
            if originals is not None and not _are_aligned(rows, originals):
                originals = None
            if expert not in moments:
                moments[expert] = Hessian(rows.shape[1])
            moments[expert].add(rows, originals)

    def finish(self, weight: Weight) -> None:
        plan = self._plans[weight]
        assert plan.format is not None
        values = plan.oriented(weight.value.detach())
        stored, fallbacks = quantize_gptq(
            values, plan.format, self._moments.pop(weight, {}), bool(plan.target)
        )
        stored = stored.with_transposed(plan.transposed)
        quantized = QuantizedTensor._from_stored(stored, values.dtype)
        self.results[weight] = Rounded(quantized, _note(weight, fallbacks))


def _are_aligned(rows: Tensor, originals: Tensor) -> bool:
    if rows.shape != originals.shape:
        return False
    return bool((rows - originals).float().norm() < _LARGEST_DRIFT * originals.float().norm())


def _waits_at(lane: Lane, weight: Weight) -> bool:
    return lane.request is not None and lane.request.weight is weight


def round_in_order(
    model: nn.Module,
    plans: Sequence[WeightPlan],
    atlas: Atlas,
    schedule: Schedule,
    examples: Sequence[Example],
) -> dict[Weight, Rounded]:
    rounding, devices = _Rounding(model, plans, atlas, schedule), devices_of(model)
    jobs = [partial(rounding.run, example, kind) for example in examples for kind in (False, True)]
    total = sum(plan.weight.value.numel() for plan in plans)
    with (
        running_lanes(jobs) as lanes,
        showing_progress("Rounding layer by layer", total, is_logged=True) as advance,
    ):

        def finish(weight: Weight) -> None:
            rounding.finish(weight)
            advance(weight.value.numel())

        def resume(stop: Weight | None, step: int) -> None:
            for index, lane in enumerate(lanes):
                if stop is None or _waits_at(lane, stop):
                    # A model that draws random numbers gets the same ones in both passes.
                    reseed(devices, step * len(lanes) + index // 2)
                    lane.advance()

        resume(None, 0)
        for step, stop in enumerate(schedule.stops):
            for weight, last_use in schedule.last_uses.items():
                if last_use == step:
                    finish(weight)
            for example, original, lane in zip(examples, lanes[::2], lanes[1::2], strict=True):
                if _waits_at(lane, stop):
                    twin = original.request if _waits_at(original, stop) else None
                    rounding.record(example, lane.request, twin)
            finish(stop)
            resume(stop, step + 1)
        for plan in plans:
            if plan.weight not in rounding.results:
                finish(plan.weight)
    rounding.coverage.warn_if_scarce()
    return rounding.results
