"""Quantizes a float checkpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from tsquant.algorithms import mean_over_experts
from tsquant.errors import naming
from tsquant.formats import Format
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.streaming.reader import Reader, open_reader
from tsquant.integrations.transformers.streaming.routes import Route, Routes, read_floats
from tsquant.integrations.transformers.streaming.writer import Writer
from tsquant.model.budget import require_within_budget
from tsquant.model.pipeline import plan_quantization
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Measure, Source
from tsquant.weights import Weight


def by_name(plans: Sequence[WeightPlan]) -> dict[str, WeightPlan]:
    """Of the weights to quantize. A checkpoint may hold a tie under any of its names."""
    return {place.name: plan for plan in plans if plan.format for place in plan.weight.places}


def _rounded(name: str, tensor: Tensor, plan: WeightPlan | None) -> Tensor:
    if plan is None or plan.format is None:
        return tensor
    with naming(name):
        return plan.round(tensor)


def _rounded_experts(
    reader: Reader,
    experts: Sequence[Route],
    plan: WeightPlan | None,
    unlike: Collection[Format],
) -> Iterator[Tensor]:
    if plan and unlike:  # Some have outgrown float16 scales, so all take the wider ones.
        plan = plan._replace(format=next(f for f in unlike if f != plan.format))
    for expert in experts:
        yield _rounded(*next(read_floats(reader, expert)), plan)


def pass_floats(
    reader: Reader, route: Route, plans: Mapping[str, WeightPlan], writer: Writer
) -> None:
    if experts := route.by_expert(reader):
        make = partial(_rounded_experts, reader, experts, plans.get(route.name))
        writer.add_experts(route.name, make)
        return
    for name, tensor in read_floats(reader, route):
        tensor = _rounded(name, tensor, plans.get(name))  # Frees the floats before the write.
        writer.add(name, tensor)


class _CheckpointOnDisk(Source):
    """A float checkpoint, which is read from shard to shard for each pass over its weights."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self.model, self.ties, self._reader, self._writer = (
            reader.model,
            reader.ties,
            reader,
            writer,
        )

    def accept(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        self._routes = Routes(self._reader, self._reader.tensors)
        self._reader.warn_of_unused(self._routes.unused)
        for plan in plans:
            plan.weight.note_reason(plan.reason)
        return plans

    def _measure_route(
        self, route: Route, plans: Mapping[str, WeightPlan], measure: Measure
    ) -> dict[Weight, list[float]]:
        if experts := route.by_expert(self._reader):
            if route.name not in plans:
                return {}
            weight = plans[route.name].weight
            errors_of = partial(self._measure_route, plans=plans, measure=measure)
            return {weight: mean_over_experts(experts, lambda each: errors_of(each)[weight])}
        errors = {}
        for name, tensor in read_floats(self._reader, route):
            if plan := plans.get(name):
                with naming(name):
                    errors[plan.weight] = measure(plan, tensor)
        return errors

    def measure(self, plans: Sequence[WeightPlan], measure: Measure) -> dict[Weight, list[float]]:
        errors: dict[Weight, list[float]] = {}
        named = by_name(plans)
        for route in self._routes.follow("Trying formats"):
            errors |= self._measure_route(route, named, measure)
        return errors

    def quantize(self, plans: Sequence[WeightPlan]) -> None:
        named = by_name(plans)
        for route in self._routes.follow("Quantizing"):
            pass_floats(self._reader, route, named, self._writer)


def quantize_checkpoint(name: str, dtype: str, config: TsQuantConfig, folder: Path) -> Report:
    """Writes the model that `from_pretrained(name, quantization_config=config)` would hold."""
    options = config._options()
    with open_reader(name, dtype) as reader:
        source = _CheckpointOnDisk(reader, writer := Writer(reader, folder))
        source.quantize(plan_quantization(source, options))
        report = writer.finish(config)
    require_within_budget(options.bits, report)
    return report
