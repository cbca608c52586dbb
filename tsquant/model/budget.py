"""Allocates a budget of bits per weight: chooses the formats with the least estimated loss.

Each weight has candidate formats, each with a size and a cost (its estimated loss of quality).
Picking one candidate for each weight is a multiple-choice knapsack problem, solved here greedily.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from torch import Tensor, nn

from tsquant.algorithms import Curvature, estimate_errors, estimate_head_errors
from tsquant.formats import FORMATS, Format
from tsquant.formats.table import LUT3, paired
from tsquant.kernels import packed_nbytes
from tsquant.model.report import Report
from tsquant.model.selection import WeightPlan
from tsquant.model.source import Source
from tsquant.weights import Weight, role_of

_PAIRED_FORMATS = tuple(replace(paired(bits), rotation=True) for bits in range(2, 8))
# These suit rows whose groups differ too much in magnitude for paired scales.
_BASE_FORMATS = (FORMATS["int2"], LUT3, FORMATS["lut4"], *(FORMATS[f"int{n}"] for n in range(5, 9)))
# These formats keep float scales, for groups that differ too much in magnitude for 8-bit scales.
_FLOAT_SCALE_FORMATS = (FORMATS["lut4"], FORMATS["int8"])
# Without data, the head's and an embedding's sensitivities are these shares of the others' total.
_HEAD_SHARE, _EMBEDDING_SHARE = 0.15, 0.1
_END_BLOCK_FACTOR = 3  # The first and the last block tend to matter more than those between.
_COMPARED_WEIGHTS = 16  # The most weights whose cost is both guessed and measured.

Errors = Mapping[Weight, Sequence[float]]  # A number for each candidate format of each weight.
Curvatures = Mapping[Weight, Curvature]


class Candidate(NamedTuple):
    nbytes: int
    cost: float  # The estimated loss of quality.
    format: Format


def _gain_per_byte(smaller: Candidate, larger: Candidate) -> float:
    return (smaller.cost - larger.cost) / (larger.nbytes - smaller.nbytes)


def _pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda each: (each.nbytes, each.cost)):
        if not front or candidate.cost < front[-1].cost:
            front.append(candidate)
    return front


def _convex_hull(front: Sequence[Candidate]) -> list[Candidate]:
    hull: list[Candidate] = []
    for each in front:
        while len(hull) > 1 and _gain_per_byte(*hull[-2:]) <= _gain_per_byte(hull[-1], each):
            hull.pop()
        hull.append(each)
    return hull


def _greedy(fronts: Sequence[Sequence[Candidate]], spare: int) -> list[Candidate]:
    """Starts from the smallest candidates, and spends `spare` bytes on the best upgrades first."""
    chosen = [front[0] for front in fronts]
    # Upgrades off the convex hull come last, to use up what is left.
    for paths in (map(_convex_hull, fronts), fronts):
        steps = [(index, *step) for index, path in enumerate(paths) for step in pairwise(path)]
        for index, _, candidate in sorted(steps, key=lambda step: -_gain_per_byte(*step[1:])):
            extra = candidate.nbytes - chosen[index].nbytes
            if 0 < extra <= spare:
                chosen[index], spare = candidate, spare - extra
    return chosen


def solve_knapsack(candidates: Sequence[Sequence[Candidate]], capacity: int) -> list[Candidate]:
    """Picks one candidate from each list within `capacity` bytes, which the smallest must fit."""
    if not candidates:
        return []
    fronts = [_pareto_front(each) for each in candidates]
    # Greedy choice is close to the best for small items. The largest weight may be a third of the
    # model, so each of its candidates is tried.
    largest = max(range(len(fronts)), key=lambda index: fronts[index][0].nbytes)
    results = []
    for candidate in fronts[largest]:
        trial = [*fronts[:largest], [candidate], *fronts[largest + 1 :]]
        if (spare := capacity - sum(front[0].nbytes for front in trial)) >= 0:
            results.append(_greedy(trial, spare))
    return min(results, key=lambda chosen: sum(candidate.cost for candidate in chosen))


def _nbytes(plan: WeightPlan, format: Format) -> int:
    return packed_nbytes(format, plan.matrix_shape)


def _candidate_formats(plan: WeightPlan) -> list[Format]:
    weight, target = plan.weight, plan.target
    assert plan.format is not None
    if target:
        formats = target.candidate_formats(weight, plan.format.activations)
    else:
        compact = partial(replace, scale_type="int8", outer_scale="row")
        smaller = (min(base, compact(base), key=partial(_nbytes, plan)) for base in _BASE_FORMATS)
        bases = (*smaller, *_PAIRED_FORMATS)
        formats = [replace(base, column_scale=is_on) for base in bases for is_on in (False, True)]
        formats += [each for each in _FLOAT_SCALE_FORMATS if each not in formats]
    formats = [replace(each, activations=plan.format.activations) for each in formats]
    return [each for each in formats if not (target and target.why_unsupported(weight, each))]


def _try_formats(plan: WeightPlan, values: Tensor, curvatures: Curvatures) -> list[float]:
    if not plan.is_budgeted:
        return []
    matrix, formats = plan.oriented(values.detach()), _candidate_formats(plan)
    if plan.weight not in curvatures and role_of(plan.weight).is_head:
        return estimate_head_errors(matrix, formats)
    return estimate_errors(matrix, formats, curvatures.get(plan.weight))


def available_bytes(bits: float, report: Report, plans: Sequence[WeightPlan]) -> int:
    """Returns the bytes left for the budgeted weights, and raises if they are too few."""
    planned = {plan.weight.name for plan in plans if plan.format}
    fixed = report.nbytes - sum(row.nbytes for row in report.rows if row.name in planned)
    smallest = 0
    for plan in plans:
        if plan.is_budgeted:
            smallest += min(_nbytes(plan, format) for format in _candidate_formats(plan))
        elif plan.format:
            fixed += _nbytes(plan, plan.format)
    count = sum(row.numel for row in report.rows)
    available = math.floor(bits * count / 8) - fixed
    if available < smallest:
        # Round up to two decimals, with a margin so that the suggested value is always accepted.
        least = math.ceil(100 * 8 * (fixed + smallest) / count + 1e-6) / 100
        raise ValueError(
            f"bits={bits:g} cannot be reached: the smallest possible is bits={least:.2f}, of which "
            f"{8 * fixed / count:.2f} go to tensors that stay float or have a fixed format"
        )
    return available


def _is_in_end_block(weight: Weight) -> bool:
    for (_, parent), (_, child) in pairwise(weight.places[0].lineage):
        if isinstance(parent, nn.ModuleList | nn.Sequential) and len(parent) > 3:
            return child is parent[0] or child is parent[-1]
    return False


def _matrix_size(weight: Weight) -> int:
    shape = weight.value.shape
    return math.prod(shape if role_of(weight).is_convolution else shape[-2:])


def _guess_costs(weights: Sequence[Weight], errors: Errors) -> Errors:
    """Multiplies each weight's relative errors by a sensitivity guessed from its size and role."""
    # Sensitivity is taken to grow with the square root of a matrix's number of elements.
    factors = {
        weight: _matrix_size(weight) ** 0.5 * (_END_BLOCK_FACTOR if _is_in_end_block(weight) else 1)
        for weight in weights
        if not role_of(weight).is_embedding
    }
    body = math.fsum(factors.values()) or 1
    for weight in errors.keys() - factors.keys():
        factors[weight] = body * (_HEAD_SHARE if role_of(weight).is_head else _EMBEDDING_SHARE)
    return {weight: [factors[weight] * error for error in errors[weight]] for weight in errors}


def _costs(source: Source, plans: Sequence[WeightPlan], curvatures: Curvatures) -> Errors:
    """Returns the cost of each candidate format, for each weight that the source has.

    A weight without a measured `Curvature` gets guessed costs. To put guesses in the unit of the
    measured costs, a few weights get both kinds, and the median ratio scales every guess.
    """
    compared = []
    if any(plan.is_budgeted and plan.weight not in curvatures for plan in plans):
        compared = list(curvatures)[:: 1 + len(curvatures) // _COMPARED_WEIGHTS]
    to_guess = [plan for plan in plans if plan.weight not in curvatures or plan.weight in compared]
    relative_errors = source.measure(to_guess, partial(_try_formats, curvatures={}))
    measured: dict[Weight, list[float]] = {}
    if to_measure := [plan for plan in plans if plan.weight in curvatures]:
        measured = source.measure(to_measure, partial(_try_formats, curvatures=curvatures))
    guessed = _guess_costs(list(relative_errors | measured), relative_errors)
    ratios = [measured[w][0] / guessed[w][0] for w in measured if w in guessed and guessed[w][0]]
    unit = median(ratios or [1])
    return {weight: [unit * each for each in guessed[weight]] for weight in guessed} | measured


def _candidates(group: Sequence[WeightPlan], costs: Errors) -> list[Candidate]:
    formats = _candidate_formats(group[0])
    errors = zip(*(costs[plan.weight] for plan in group), strict=True)
    return [
        Candidate(sum(_nbytes(plan, format) for plan in group), sum(each), format)
        for format, each in zip(formats, errors, strict=True)
    ]


def allocate_bits(
    bits: float, source: Source, plans: Sequence[WeightPlan], curvatures: Curvatures | None = None
) -> list[WeightPlan]:
    """Chooses a format for each budgeted plan, for the best quality within `bits` per weight."""
    costs = _costs(source, [p for p in plans if p.format], curvatures or {})
    # A weight that the checkpoint lacks stays float, and counts at its float size.
    plans = [plan for plan in plans if plan.weight in costs or not plan.format]
    capacity = available_bytes(bits, source.report(), plans)
    groups: dict[Hashable, list[WeightPlan]] = {}  # An export may need weights to share a format.
    for plan in plans:
        if plan.is_budgeted:
            key = (
                (plan.target.shared_format_key(plan.weight), plan.format)
                if plan.target
                else plan.weight
            )
            groups.setdefault(key, []).append(plan)
    candidates = [_candidates(group, costs) for group in groups.values()]
    chosen = zip(groups.values(), solve_knapsack(candidates, capacity), strict=True)
    formats = {plan.weight: candidate.format for group, candidate in chosen for plan in group}
    return [p._replace(format=formats.get(p.weight, p.format), is_budgeted=False) for p in plans]


def require_within_budget(bits: float | None, report: Report) -> None:
    """Raises if a model that was quantized from a checkpoint has come out larger than planned."""
    if bits is not None and report.bits_per_weight > bits:
        raise ValueError(
            f"the model came to {report.bits_per_weight:.2f} bits per weight, because the "
            "checkpoint does not tie what its config ties; set tie_word_embeddings to false there"
        )
