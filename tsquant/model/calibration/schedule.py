"""Finds a model's steps from a few of its runs: their weights, and the outputs that each needs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from tsquant.errors import warn
from tsquant.model.calibration.blocks import Stepper, find_blocks, stepping
from tsquant.model.calibration.capture import Matmul, Regions, observing_matmuls
from tsquant.model.calibration.dependencies import Probe
from tsquant.model.calibration.examples import Example
from tsquant.model.calibration.objective import NoGradient, Objective
from tsquant.weights import Weight


class Step(NamedTuple):
    # Every example uses these weights whole, once and in this order. A group shares its input.
    groups: list[list[Weight]]
    # The other weights whose last use is in this step, such as experts and shared weights.
    others: list[Weight]
    # The blocks whose outputs it needs. If None, blocks share hidden state, so none is skipped.
    needs: set[int] | None


class Schedule(NamedTuple):
    blocks: list[nn.Module]
    steps: list[Step]  # They end with the last step that uses a weight.


class _Use(NamedTuple):
    step: int
    weight: Weight
    is_whole: bool
    has_same_input: bool  # The matmul before it had the same input.


def _check_run(model: nn.Module, regions: Regions, example: Example) -> None:
    """Raises if the model fails on an example, or computes values that are not finite."""

    def observe(matmul: Matmul) -> None:
        place = f"the input of {matmul.weight.name}"
        for rows in matmul.inputs.values():
            example.require_finite(example.without_padding(rows), place)

    with observing_matmuls(regions, observe), suppress(NoGradient):
        Objective(model).outputs(example)


def _ordered_blocks(
    model: nn.Module, regions: Regions, examples: Sequence[Example]
) -> list[nn.Module]:
    """Returns the blocks that every example calls once, in an order on which they all agree."""
    blocks, orders, calls = list(dict.fromkeys(find_blocks(model))), [], Counter[nn.Module]()
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(lambda each, *_: calls.update([each])))
        for example in examples:
            calls.clear()
            _check_run(model, regions, example)
            orders.append([block for block, count in calls.items() if count == 1])
    common = set(blocks).intersection(*orders)
    first, *others = ([block for block in order if block in common] for order in orders)
    return first if all(order == first for order in others) else []


def _trace(stepper: Stepper, regions: Regions, example: Example) -> list[_Use]:
    uses: list[_Use] = []
    previous = torch.empty(0)

    def observe(matmul: Matmul) -> None:
        nonlocal previous
        rows = next(iter(matmul.inputs.values()), previous)
        is_same = rows.device == previous.device and rows.equal(previous)
        uses.append(_Use(stepper.step, matmul.weight, matmul.is_whole, is_same))
        previous = rows.clone()

    with observing_matmuls(regions, observe):
        stepper.run(example, {})
    return uses


def _steps(traces: Sequence[Sequence[_Use]]) -> list[Step]:
    """Assigns each weight to a step. The steps' `needs` are left to the caller."""
    counts = [Counter(use.weight for use in trace) for trace in traces]
    last_uses = {use.weight: use.step for use in sorted(chain(*traces), key=lambda use: use.step)}
    steps = [Step([], [], None) for _ in range(max(last_uses.values(), default=-1) + 1)]
    group: list[Weight] = []
    for step, weight, is_whole, has_same_input in traces[0]:
        # A tied head is also an embedding, so it must not compensate for earlier layers' errors.
        if not (is_whole and len(weight.places) == 1 and all(c[weight] == 1 for c in counts)):
            group = []
        elif group and has_same_input and steps[step].groups:
            group.append(weight)
        else:
            steps[step].groups.append(group := [weight])
    grouped = {weight for step in steps for group in step.groups for weight in group}
    for weight in last_uses:
        if weight not in grouped:
            steps[last_uses[weight]].others.append(weight)
    return steps


def find_schedule(
    model: nn.Module, regions: Regions, examples: Sequence[Example], held_out: Sequence[Example]
) -> Schedule:
    """Finds the order in which the model uses its weights, from up to three examples."""
    for example in held_out:  # Check these now, or a bad example would fail in the last stage.
        _check_run(model, regions, example)
    chosen = [examples[index] for index in sorted({0, len(examples) // 2, len(examples) - 1})]
    blocks = _ordered_blocks(model, regions, chosen)
    with stepping(model, blocks) as stepper:
        probe = Probe(stepper, regions, chosen[0])
        steps = _steps([_trace(stepper, regions, example) for example in chosen])
        # A block may leave values on the model for later ones. Going backwards, each trial meets
        # those of the last example that was traced, and so notices.
        needs = [probe.needs(step) for step in reversed(range(len(steps)))][::-1]
    if count := needs.count(None):
        warn(
            f"{count} of the model's blocks depend on more than the outputs of earlier blocks, so "
            "calibration runs all earlier blocks again for each of them, which is slow"
        )
    return Schedule(blocks, [s._replace(needs=n) for s, n in zip(steps, needs, strict=True)])
