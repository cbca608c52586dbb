"""Estimates of the error that a format would leave, from a sample of a weight's rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from tsquant.algorithms.awq import balancing_scales, candidate_scales
from tsquant.algorithms.rtn import round_matrix
from tsquant.algorithms.statistics import matrices_of, measure, row_blocks
from tsquant.formats import Format, decode

Expert = TypeVar("Expert")

_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4
_LEAST_SPREAD = 1e-5  # Of a column, against the mean one.


class Curvature(NamedTuple):
    """An error e in row i and column j of any expert costs `rows[i] * columns[j] * e**2`."""

    rows: Tensor
    columns: Tensor


class Sample(NamedTuple):
    """Rows drawn in proportion to what is at stake in them, and then made equally large."""

    rows: Tensor
    importance: Tensor
    stake: float  # What it would cost to lose the whole matrix.

    @classmethod
    def of(cls, matrix: Tensor, peak: float, importance: Tensor, row_costs: Tensor | None) -> Self:
        peak = peak or 1
        blocks = (matrix[rows].float().contiguous() / peak for rows in row_blocks(matrix))
        energies = torch.cat([block.square_() @ importance for block in blocks])
        stakes = energies if row_costs is None else energies * row_costs
        ends = stakes.cpu().double().cumsum(0)
        marks = (torch.arange(_SAMPLE_ROWS, device="cpu") + 0.5) / _SAMPLE_ROWS * ends[-1]
        chosen = torch.searchsorted(ends, marks).to(matrix.device)
        rows = matrix[chosen].float() / peak / energies[chosen, None].sqrt().clamp_(min=1e-19)
        return cls(rows, importance, ends[-1].item() * peak**2)

    def relative_error(
        self, format: Format, column_scale: Tensor, believed: Tensor | None = None
    ) -> float:
        """`believed` is the importance that rounding goes by, where that is another."""
        peak = self.rows.abs().amax().item()
        importance = self.importance if believed is None else believed
        components = round_matrix(self.rows, format, peak, importance, column_scale)
        errors = decode(components, format, self.rows.shape[1]) - self.rows
        return (errors.square_() @ self.importance).mean().item()


def _guessed_errors(matrix: Tensor, formats: Sequence[Format]) -> list[float]:
    statistics = measure(matrix, formats[0])
    sample = Sample.of(matrix, statistics.largest_peak, statistics.importance, None)
    # Relative to the part of the weight that tells its rows apart.
    weighting = (statistics.importance * statistics.energy).sum() / statistics.energy.sum()
    stake = weighting.item() / (1 - statistics.common_share + 1e-6)
    scales = balancing_scales(statistics)
    return [stake * sample.relative_error(format, scales) for format in formats]


@torch.no_grad()
def estimate_head_errors(head: Tensor, formats: Sequence[Format]) -> list[float]:
    """Without data: the noise that each format adds to the logits, as a share of their spread.

    A softmax ignores what all rows have in common, so a model is free to give a column inputs as
    large as the column is even. GPT-2 has inputs of 200 where a typical one is below 1.
    """
    statistics = measure(head, formats[0])
    peak = statistics.largest_peak or 1
    blocks = [head[rows] for rows in row_blocks(head)]
    means = torch.stack([(block.float() / peak).sum(0) for block in blocks]).sum(0) / len(head)
    spreads = torch.stack([(b.float() / peak - means).square_().sum(0) for b in blocks]).sum(0)
    costs = 1 / spreads.clamp(min=_LEAST_SPREAD * spreads.mean().item() + 1e-12)
    sample = Sample.of(head, peak, costs, None)
    stake = sample.stake / peak**2 / head.shape[1] / (1 - statistics.common_share + 1e-6)
    scales = balancing_scales(statistics)
    return [stake * sample.relative_error(f, scales, statistics.importance) for f in formats]


def _measured_errors(matrix: Tensor, formats: Sequence[Format], costs: Curvature) -> list[float]:
    statistics, unit = measure(matrix, formats[0]), costs.columns.mean()
    importance = (costs.columns / unit).clamp(min=1e-4)
    sample = Sample.of(matrix, statistics.largest_peak, importance, costs.rows)
    scales = next(candidate_scales(statistics, importance))
    return [unit.item() * sample.stake * sample.relative_error(f, scales) for f in formats]


def mean_over_experts(
    experts: Sequence[Expert], estimate: Callable[[Expert], list[float]]
) -> list[float]:
    """Looks at a few of them only."""
    errors = map(estimate, experts[:: math.ceil(len(experts) / _SAMPLE_EXPERTS)])
    return [sum(each) / len(each) for each in zip(*errors, strict=True)]


@torch.no_grad()
def estimate_errors(
    weight: Tensor, formats: Sequence[Format], costs: Curvature | None = None
) -> list[float]:
    """For each format: the cost of its error under `costs`, or else the relative error."""
    matrices = matrices_of(weight)
    if costs:
        return mean_over_experts(matrices, lambda matrix: _measured_errors(matrix, formats, costs))
    return mean_over_experts(matrices, lambda matrix: _guessed_errors(matrix, formats))
