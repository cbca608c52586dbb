"""Spends a budget of bits where it does the most good."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from torch import Tensor

from tsquant.algorithms import Curvature, estimate_errors, estimate_head_errors
from tsquant.formats import FORMATS, Format
from tsquant.formats.table import LUT3
from tsquant.kernels import packed_nbytes
from tsquant.model.eligibility import is_in_end_block
from tsquant.model.knapsack import Candidate, choose, smallest_nbytes
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Source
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
Curvatures = Mapping[Weight, Curvature]
_NONE: Curvatures = {}


def _shape(plan: WeightPlan) -> tuple[int, ...]:
    return tuple(plan.oriented(plan.weight.value).shape)


def _every_layout(shape: Sequence[int]) -> list[Format]:
    formats = []
    for plain in _LADDER:
        compact = replace(plain, scale_type="int8", outer_scale="row")
        smaller = min(plain, compact, key=lambda format: packed_nbytes(format, shape))
        formats += [smaller, replace(smaller, column_scale=True)]
    return list(dict.fromkeys([*formats, *_PLAIN]))


def _candidates(plan: WeightPlan) -> list[Format]:
    weight, target = plan.weight, plan.target
    assert plan.format is not None
    formats = target.ladder(weight) if target else _every_layout(_shape(plan))
    formats = [replace(each, activations=plan.format.activations) for each in formats]
    return [each for each in formats if not (target and target.obstacle(weight, each))]


def _try_formats(plan: WeightPlan, values: Tensor, curvatures: Curvatures = _NONE) -> list[float]:
    if not plan.is_budgeted:
        return []
    matrix, formats = plan.oriented(values.detach()), _candidates(plan)
    if plan.weight not in curvatures and role_of(plan.weight).is_head:
        return estimate_head_errors(matrix, formats)
    return estimate_errors(matrix, formats, curvatures.get(plan.weight))


def _menu(plan: WeightPlan, sensitivities: Sequence[float]) -> list[Candidate]:
    return [
        Candidate(packed_nbytes(format, _shape(plan)), sensitivity, format)
        for format, sensitivity in zip(_candidates(plan), sensitivities, strict=True)
    ]


def available_bytes(bits: float, report: Report, plans: Sequence[WeightPlan]) -> int:
    """The bytes that the open weights may take. `report` is on the model as it is now."""
    planned = {plan.weight.name: plan for plan in plans if plan.format}
    fixed = report.nbytes - sum(row.nbytes for row in report.rows if row.name in planned)
    menus = []
    for plan in planned.values():
        if plan.is_budgeted:
            menus.append(_menu(plan, [0] * len(_candidates(plan))))
        elif plan.format:
            fixed += packed_nbytes(plan.format, _shape(plan))
    count = sum(row.numel for row in report.rows)
    room = math.floor(bits * count / 8) - fixed
    if room < smallest_nbytes(menus):
        least = math.ceil(800 * (fixed + smallest_nbytes(menus)) / count + 1e-6) / 100
        raise ValueError(
            f"bits={bits:g} cannot be reached: the smallest possible is bits={least:.2f}, of which "
            f"{8 * fixed / count:.2f} go to tensors that stay float or have a fixed format"
        )
    return room


def _guess_sensitivities(plans: Sequence[WeightPlan], errors: Errors) -> Errors:
    """Weighs relative errors by what a weight's size and role say about it."""
    roles = {plan.weight: role_of(plan.weight) for plan in plans if plan.format}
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


def _sensitivities(source: Source, plans: Sequence[WeightPlan], curvatures: Curvatures) -> Errors:
    """Returns what each candidate format costs in quality, for each weight that the source has.

    A weight without a measured curvature gets a guess, scaled to the unit of those that have one.
    """
    needs_guesses = any(plan.is_budgeted and plan.weight not in curvatures for plan in plans)
    compared = (
        list(curvatures)[:: 1 + len(curvatures) // _COMPARED_WEIGHTS] if needs_guesses else ()
    )
    known = [plan for plan in plans if plan.weight in curvatures]
    guessing = [plan for plan in plans if plan.weight not in curvatures or plan.weight in compared]
    relative = source.measure(guessing, _try_formats)
    measured = source.measure(known, partial(_try_formats, curvatures=curvatures)) if known else {}
    present = [plan for plan in plans if plan.weight in relative or plan.weight in measured]
    guessed = _guess_sensitivities(present, relative)
    ratios = [measured[w][0] / guessed[w][0] for w in measured if w in guessed and guessed[w][0]]
    unit = median(ratios or [1])
    return {weight: [unit * each for each in guessed[weight]] for weight in guessed} | measured


def _joint_menu(bundle: Sequence[WeightPlan], sensitivities: Errors) -> list[Candidate]:
    menus = [_menu(plan, sensitivities[plan.weight]) for plan in bundle]
    return [
        Candidate(
            sum(o.nbytes for o in candidates),
            sum(o.sensitivity for o in candidates),
            candidates[0].format,
        )
        for candidates in zip(*menus, strict=True)
    ]


def allocate_bits(
    bits: float, source: Source, plans: Sequence[WeightPlan], curvatures: Curvatures = _NONE
) -> list[WeightPlan]:
    """Chooses a format for each open plan, for the best quality within `bits` per weight."""
    sensitivities = _sensitivities(source, [plan for plan in plans if plan.format], curvatures)
    # A weight that the checkpoint lacks stays float, and counts as such.
    plans = [plan for plan in plans if plan.weight in sensitivities or not plan.format]
    room = available_bytes(bits, source.report(), plans)
    bundles: dict[Hashable, list[WeightPlan]] = {}
    for plan in plans:
        if plan.is_budgeted:
            key = (plan.target.bundle(plan.weight), plan.format) if plan.target else plan.weight
            bundles.setdefault(key, []).append(plan)
    candidates = choose([_joint_menu(bundle, sensitivities) for bundle in bundles.values()], room)
    chosen = zip(bundles.values(), candidates, strict=True)
    formats = {plan.weight: candidate.format for bundle, candidate in chosen for plan in bundle}
    return [
        plan._replace(format=formats.get(plan.weight, plan.format), is_budgeted=False)
        for plan in plans
    ]


def require_within_budget(bits: float | None, report: Report) -> None:
    """Raises if a model that was quantized from a checkpoint has come out larger than planned."""
    if bits is not None and report.bits_per_weight > bits:
        raise ValueError(
            f"the model came to {report.bits_per_weight:.2f} bits per weight, because the "
            "checkpoint does not tie what its config ties; set tie_word_embeddings to false there"
        )
