"""Quantizes a float checkpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from tsquant.algorithms import mean_over_experts
from tsquant.errors import naming
from tsquant.formats import Format
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.streaming.reader import Source, open_source
from tsquant.integrations.transformers.streaming.routes import Route, Routes, read_floats
from tsquant.integrations.transformers.streaming.writer import Result
from tsquant.model.budget import guess_sensitivities, room_within, spend, try_formats
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import WeightPlan, select
from tsquant.weights import Weight


def by_name(decisions: Sequence[WeightPlan]) -> dict[str, WeightPlan]:
    """Of the weights to quantize. A checkpoint may hold a tie under any of its names."""
    return {place.name: d for d in decisions if d.format for place in d.weight.places}


def _rounded(name: str, tensor: Tensor, decision: WeightPlan | None) -> Tensor:
    if decision is None or decision.format is None:
        return tensor
    with naming(name):
        return decision.round(tensor)


def _rounded_experts(
    source: Source,
    experts: Sequence[Route],
    decision: WeightPlan | None,
    unlike: Collection[Format],
) -> Iterator[Tensor]:
    if decision and unlike:  # Some have outgrown float16 scales, so all take the wider ones.
        decision = decision._replace(format=next(f for f in unlike if f != decision.format))
    for expert in experts:
        yield _rounded(*next(read_floats(source, expert)), decision)


def pass_floats(
    source: Source, route: Route, decisions: Mapping[str, WeightPlan], result: Result
) -> None:
    if experts := route.by_expert(source):
        make = partial(_rounded_experts, source, experts, decisions.get(route.name))
        result.add_experts(route.name, make)
        return
    for name, tensor in read_floats(source, route):
        tensor = _rounded(name, tensor, decisions.get(name))  # Frees the floats before the write.
        result.add(name, tensor)


def _try_route(
    source: Source, route: Route, decisions: Mapping[str, WeightPlan]
) -> dict[Weight, list[float]]:
    if experts := route.by_expert(source):
        if route.name not in decisions:
            return {}
        weight = decisions[route.name].weight
        means = mean_over_experts(experts, lambda each: _try_route(source, each, decisions)[weight])
        return {weight: means}
    errors = {}
    for name, tensor in read_floats(source, route):
        if decision := decisions.get(name):
            with naming(name):
                errors[decision.weight] = try_formats(decision, tensor) if decision.is_open else []
    return errors


def _spend_budget(
    source: Source, routes: Routes, decisions: Sequence[WeightPlan], bits: float
) -> list[WeightPlan]:
    """Takes a pass of its own over the checkpoint."""
    report, named = report_on_model(source.model, source.ties), by_name(decisions)
    room_within(bits, report, decisions)  # Refuses an unreachable budget before anything is read.
    errors: dict[Weight, list[float]] = {}
    for route in routes.follow("Trying formats"):
        errors |= _try_route(source, route, named)
    # What the checkpoint lacks stays float, and counts as such.
    present = [d for d in decisions if d.weight in errors or not d.format]
    return spend(room_within(bits, report, present), present, guess_sensitivities(present, errors))


def quantize_checkpoint(name: str, dtype: str, config: TsQuantConfig, folder: Path) -> Report:
    """Writes the model that `from_pretrained(name, quantization_config=config)` would hold."""
    options = config._options()
    with open_source(name, dtype) as source:
        decisions = select(source.model, source.weights(), options)
        for decision in decisions:
            decision.weight.note_reason(decision.reason)
        routes = Routes(source, source.tensors)
        source.warn_of_unused(routes.unused)
        if options.bits is not None:
            decisions = _spend_budget(source, routes, decisions, options.bits)
        result, named = Result(source, folder), by_name(decisions)
        for route in routes.follow("Quantizing"):
            pass_floats(source, route, named, result)
        report = result.finish(config)
    if options.bits is not None and report.bits_per_weight > options.bits:
        raise ValueError(
            f"the model came to {report.bits_per_weight:.2f} bits per weight, because the "
            "checkpoint does not tie what its config ties; set tie_word_embeddings to false there"
        )
    return report
