"""Spends a budget of bits where it does the most good."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import median

from torch import Tensor

from tsquant.algorithms import Curvature, estimate_errors, estimate_head_errors
from tsquant.formats import FORMATS, Format
from tsquant.formats.table import LUT3
from tsquant.kernels import packed_nbytes
from tsquant.model.eligibility import is_in_end_block
from tsquant.model.knapsack import Candidate, choose, smallest_nbytes
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight, role_of

_LADDER = (FORMATS["int2"], LUT3, FORMATS["lut4"], *(FORMATS[f"int{n}"] for n in range(5, 9)))
# For a weight whose groups differ too much in size for compact scales.
_PLAIN = (FORMATS["lut4"], FORMATS["int8"])
# Without data: how much an embedding's error matters, against all other weights together.
_HEAD_SHARE = 0.15
_TABLE_SHARE = 0.1
# The first and the last block of a stack tend to matter more than those between.
_END_FACTOR = 3
# So many weights are both guessed and measured, to bring guesses to the unit of measurements.
_COMPARED_WEIGHTS = 16

# For each open weight, the error of each of its candidates.
Errors = Mapping[Weight, Sequence[float]]


def _shape(decision: WeightPlan) -> tuple[int, ...]:
    return tuple(decision.oriented(decision.weight.value).shape)


def _every_layout(shape: Sequence[int]) -> list[Format]:
    formats = []
    for plain in _LADDER:
        compact = replace(plain, scale_type="int8", outer_scale="row")
        smaller = min(plain, compact, key=lambda format: packed_nbytes(format, shape))
        formats += [smaller, replace(smaller, column_scale=True)]
    return list(dict.fromkeys([*formats, *_PLAIN]))


def _candidates(decision: WeightPlan) -> list[Format]:
    weight, target = decision.weight, decision.target
    assert decision.format is not None
    formats = target.ladder(weight) if target else _every_layout(_shape(decision))
    formats = [replace(each, activations=decision.format.activations) for each in formats]
    return [each for each in formats if not (target and target.obstacle(weight, each))]


def try_formats(
    decision: WeightPlan, values: Tensor, costs: Curvature | None = None
) -> list[float]:
    matrix, formats = decision.oriented(values.detach()), _candidates(decision)
    if costs is None and role_of(decision.weight).is_head:
        return estimate_head_errors(matrix, formats)
    return estimate_errors(matrix, formats, costs)


def _menu(decision: WeightPlan, damages: Sequence[float]) -> list[Candidate]:
    return [
        Candidate(packed_nbytes(format, _shape(decision)), damage, format)
        for format, damage in zip(_candidates(decision), damages, strict=True)
    ]


def room_within(bits: float, report: Report, decisions: Sequence[WeightPlan]) -> int:
    """The bytes that the open weights may take. `report` is on the model as it is now."""
    planned = {decision.weight.name: decision for decision in decisions if decision.format}
    fixed = report.nbytes - sum(row.nbytes for row in report.rows if row.name in planned)
    menus = []
    for decision in planned.values():
        if decision.is_open:
            menus.append(_menu(decision, [0] * len(_candidates(decision))))
        elif decision.format:
            fixed += packed_nbytes(decision.format, _shape(decision))
    count = sum(row.numel for row in report.rows)
    room = math.floor(bits * count / 8) - fixed
    if room < smallest_nbytes(menus):
        least = math.ceil(800 * (fixed + smallest_nbytes(menus)) / count + 1e-6) / 100
        raise ValueError(
            f"bits={bits:g} cannot be reached: the smallest possible is bits={least:.2f}, of which "
            f"{8 * fixed / count:.2f} go to tensors that stay float or have a fixed format"
        )
    return room


def guess_sensitivities(decisions: Sequence[WeightPlan], errors: Errors) -> Errors:
    """Weighs relative errors by what a weight's size and role say about it."""
    roles = {d.weight: role_of(d.weight) for d in decisions if d.format}
    factors = {
        weight: math.prod(weight.value.shape[-2:]) ** 0.5
        * (_END_FACTOR if is_in_end_block(weight) else 1)
        for weight, role in roles.items()
        if not role.is_embedding
    }
    body = math.fsum(factors.values()) or 1
    for weight in errors.keys() - factors.keys():
        factors[weight] = body * (_HEAD_SHARE if roles[weight].is_head else _TABLE_SHARE)
    return {weight: [factors[weight] * error for error in errors[weight]] for weight in errors}


def estimate_sensitivities(
    decisions: Sequence[WeightPlan], costs: Mapping[Weight, Curvature]
) -> Errors:
    """A weight without costs gets a guess, in the units of those that have them."""
    pending = [decision for decision in decisions if decision.is_open]
    unknown = {decision.weight for decision in pending} - costs.keys()
    compared = set(list(costs)[:: 1 + len(costs) // _COMPARED_WEIGHTS] if unknown else ())
    relative, measured = {}, {}
    total = sum(decision.weight.value.numel() for decision in pending)
    with showing_progress("Trying formats", total, total < QUICK_ELEMENTS) as advance:
        for decision in pending:
            weight = decision.weight
            if weight in unknown or weight in compared:
                relative[weight] = try_formats(decision, weight.value)
            if weight in costs:
                measured[weight] = try_formats(decision, weight.value, costs[weight])
            advance(weight.value.numel())
    guessed = guess_sensitivities(decisions, relative)
    ratios = [measured[w][0] / guessed[w][0] for w in measured if w in guessed and guessed[w][0]]
    unit = median(ratios or [1])
    return {w: [unit * damage for damage in guessed[w]] for w in guessed} | measured


def _joint_menu(bundle: Sequence[WeightPlan], damages: Errors) -> list[Candidate]:
    menus = [_menu(decision, damages[decision.weight]) for decision in bundle]
    return [
        Candidate(sum(o.nbytes for o in offers), sum(o.damage for o in offers), offers[0].format)
        for offers in zip(*menus, strict=True)
    ]


def spend(room: int, decisions: Sequence[WeightPlan], damages: Errors) -> list[WeightPlan]:
    bundles: dict[Hashable, list[WeightPlan]] = {}
    for d in decisions:
        if d.is_open:
            key = (d.target.bundle(d.weight), d.format) if d.target else d.weight
            bundles.setdefault(key, []).append(d)
    offers = choose([_joint_menu(bundle, damages) for bundle in bundles.values()], room)
    chosen = zip(bundles.values(), offers, strict=True)
    formats = {decision.weight: offer.format for bundle, offer in chosen for decision in bundle}
    return [d._replace(format=formats.get(d.weight, d.format), is_open=False) for d in decisions]
