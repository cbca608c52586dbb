"""Quantizes a float checkpoint from disk to disk."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tsquant.algorithms import mean_over_experts
from tsquant.errors import naming
from tsquant.formats import Format
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.streaming.reader import KeyGroup, Reader, open_reader
from tsquant.integrations.transformers.streaming.writer import Destination, Writer
from tsquant.model.budget import require_within_budget
from tsquant.model.pipeline import plan_quantization, select_weights
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Measure, Source
from tsquant.weights import Weight


def plans_by_name(plans: Sequence[WeightPlan]) -> dict[str, WeightPlan]:
    """Maps every name of each weight to quantize to its plan, since tied weights have several."""
    return {place.name: plan for plan in plans if plan.format for place in plan.weight.places}


def _round(name: str, tensor: Tensor, plan: WeightPlan | None) -> Tensor:
    with naming(name):
        return plan.round(tensor) if plan else tensor


def quantize_group(
    reader: Reader, group: KeyGroup, plans: Mapping[str, WeightPlan], writer: Destination
) -> None:
    """Reads a group's float tensors, quantizes those that have a plan, and writes them all."""
    is_rounded = group.name in plans and plans[group.name].rounded is not None
    experts = [] if is_rounded else reader.split_by_expert(group)

    def round_experts(stack_formats: Collection[Format]) -> Iterator[Tensor]:
        plan = plans.get(group.name)
        if plan and stack_formats:  # Some experts outgrew float16 scales, so all take wider ones.
            plan = plan._replace(format=next(f for f in stack_formats if f != plan.format))
        for expert in experts:
            yield _round(*next(reader.read_floats(expert)), plan)

    if experts:
        writer.add_experts(group.name, round_experts)
        return
    for name, tensor in reader.read_floats(group):
        tensor = _round(name, tensor, plans.get(name))  # This frees the floats before the write.
        writer.add(name, tensor)


class _CheckpointOnDisk(Source):
    """A float checkpoint, which is read one file at a time for each pass over its weights."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self.model, self.ties = reader.model, reader.ties
        self._reader, self._writer = reader, writer

    def accept(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        self._reader.warn_of_unused(self._reader.group_keys(self._reader.tensors))
        for plan in plans:
            plan.weight.note_reason(plan.reason)
        return plans

    def measure(self, plans: Sequence[WeightPlan], measure: Measure) -> dict[Weight, list[float]]:
        named = plans_by_name(plans)
        errors: dict[Weight, list[float]] = {}

        def errors_of(group: KeyGroup) -> Iterator[tuple[Weight, list[float]]]:
            for name, tensor in self._reader.read_floats(group):
                if plan := named.get(name):
                    with naming(name):
                        measured = measure(plan, tensor)
                    yield plan.weight, measured

        for group in self._reader.groups("Trying formats"):
            if not (experts := self._reader.split_by_expert(group)):
                errors.update(errors_of(group))
            elif plan := named.get(group.name):
                errors[plan.weight] = mean_over_experts(experts, lambda e: next(errors_of(e))[1])
        return errors

    def quantize(self, plans: Sequence[WeightPlan]) -> None:
        named = plans_by_name(plans)
        for group in self._reader.groups("Quantizing"):
            quantize_group(self._reader, group, named, self._writer)


def quantize_reader(reader: Reader, config: TsQuantConfig, folder: Path) -> Report:
    options, writer = config._options(), Writer(reader, folder)
    checkpoint = _CheckpointOnDisk(reader, writer)
    checkpoint.quantize(plan_quantization(checkpoint, options))
    report = writer.finish(config)
    require_within_budget(options.bits, report)
    return report


def quantize_checkpoint(source: str, dtype: str, config: TsQuantConfig, folder: Path) -> Report:
    """Writes the model that `from_pretrained(source, quantization_config=config)` would load."""
    with open_reader(source, dtype) as reader:
        return quantize_reader(reader, config, folder)


def calibrate_checkpoint(
    source: str,
    dtype: str,
    config: TsQuantConfig,
    examples: Callable[[Any], Any],
    device: torch.device,
    folder: Path,
) -> Report:
    """Does the same with calibration. `examples` takes the model, which has no weights yet."""
    from tsquant.integrations.transformers.streaming.calibrate import calibrating_on_disk

    options = replace(config._options(), calibrated=True)
    with open_reader(source, dtype) as reader:
        checkpoint = _CheckpointOnDisk(reader, writer := Writer(reader, folder))
        select_weights(checkpoint, options)
        with calibrating_on_disk(reader, options, examples(reader.model), device) as plans:
            checkpoint.quantize(plans)
            report = writer.finish(TsQuantConfig._of(options))
    notes = {name: plan.reason for name, plan in plans_by_name(plans).items()}
    return replace(
        report, rows=tuple(replace(row, note=notes.get(row.name)) for row in report.rows)
    )
