"""Finds a model's steps from a few of its runs: their weights, and the outputs that each needs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain, pairwise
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
    # The weights whose last use is in this step. Those of a group always have the same input.
    groups: list[list[Weight]]
    # The blocks whose outputs it needs. If None, blocks share hidden state, so none is skipped.
    needs: set[int] | None


class Schedule(NamedTuple):
    blocks: list[nn.Module]
    steps: list[Step]  # They end with the last step that uses a weight.
    last_weight: Weight | None  # No weight is used after the one use of this.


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


def _groups(traces: Sequence[Sequence[_Use]], single: set[Weight]) -> list[list[list[Weight]]]:
    """Returns the groups of each step. Only the weights in `single` may share one."""
    last_uses = {use.weight: use.step for use in sorted(chain(*traces), key=lambda use: use.step)}
    groups = {weight: [weight] for weight in last_uses}
    for before, use in pairwise(traces[0]):
        is_shared = use.has_same_input and use.step == before.step
        if is_shared and single.issuperset((before.weight, use.weight)):
            groups[use.weight] = groups[before.weight]
            groups[use.weight].append(use.weight)
    steps: list[list[list[Weight]]] = [[] for _ in range(max(last_uses.values(), default=-1) + 1)]
    for weight, group in groups.items():
        if weight is group[0]:
            steps[last_uses[weight]].append(group)
    return steps


def _used_once(trace: Sequence[_Use]) -> set[Weight]:
    counts = Counter(use.weight for use in trace)
    return {use.weight for use in trace if use.is_whole and counts[use.weight] == 1}


def find_schedule(model: nn.Module, regions: Regions, examples: Sequence[Example]) -> Schedule:
    """Finds the order in which the model uses its weights, from up to three examples."""
    chosen = [examples[index] for index in sorted({0, len(examples) // 2, len(examples) - 1})]
    blocks = _ordered_blocks(model, regions, chosen)
    with stepping(model, blocks) as stepper:
        probe = Probe(stepper, regions, chosen[0])
        traces = [_trace(stepper, regions, example) for example in chosen]
        single = set.intersection(*map(_used_once, traces))
        groups = _groups(traces, single)
        # A block may leave values on the model for later ones. Going backwards, each trial meets
        # those of the last example that was traced, and so notices.
        needs = [probe.needs(step) for step in reversed(range(len(groups)))][::-1]
    if count := needs.count(None):
        warn(
            f"{count} of the model's blocks depend on more than the outputs of earlier blocks, so "
            "calibration runs all earlier blocks again for each of them, which is slow"
        )
    last = {trace[-1].weight for trace in traces if trace}
    last_weight = last.pop() if len(last) == 1 and last <= single else None
    return Schedule(blocks, list(map(Step, groups, needs)), last_weight)
