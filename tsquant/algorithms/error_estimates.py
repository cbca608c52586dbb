"""Quick estimates of each format's quantization error, from a sample of a weight's rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from tsquant.algorithms.awq import activation_scales, data_free_scales
from tsquant.algorithms.rtn import is_near_limit, round_uncorrelated
from tsquant.algorithms.statistics import matrices_of, measure, row_blocks
from tsquant.formats import Format, decode

Expert = TypeVar("Expert")

_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4
_FINE_BITS = 4  # From here on, each further bit halves the error.
_MIN_VARIANCE = 1e-5  # The floor of a column's variance, as a share of the mean variance.


class Curvature(NamedTuple):
    """The sensitivity of the model's loss to each element of a weight, as a row x column product.

    An error e at `[i, j]` costs `rows[i] * columns[j] * e**2`. This factors the diagonal of the
    Fisher information, and is not GPTQ's Hessian, which describes a layer's activations.
    """

    rows: Tensor
    columns: Tensor


class Sample(NamedTuple):
    """Rows of a matrix, drawn in proportion to their weighted energy and then normalized."""

    rows: Tensor
    importance: Tensor
    cost: float  # The weighted squared error of replacing the whole matrix with zeros.
    peak: float  # The matrix's absmax.

    @classmethod
    def of(cls, matrix: Tensor, peak: float, importance: Tensor, row_costs: Tensor | None) -> Self:
        peak = peak or 1
        blocks = (matrix[rows].float().contiguous() / peak for rows in row_blocks(matrix))
        energies = torch.cat([block.square_() @ importance for block in blocks])
        row_totals = energies if row_costs is None else energies * row_costs
        # Systematic sampling: take the rows at evenly spaced points of the cumulative total.
        ends = row_totals.cpu().double().cumsum(0)
        marks = (torch.arange(_SAMPLE_ROWS, device="cpu") + 0.5) / _SAMPLE_ROWS * ends[-1]
        chosen = torch.searchsorted(ends, marks).to(matrix.device)
        rows = matrix[chosen].float() / peak / energies[chosen, None].sqrt().clamp_(min=1e-19)
        return cls(rows, importance, ends[-1].item() * peak**2, peak)

    def _relative_error(self, format: Format, column_scale: Tensor, importance: Tensor) -> float:
        if format.has_paired_scales and is_near_limit(self.peak, torch.float32):
            return 1  # The real matrix would be clipped hard, to keep a group's range finite.
        peak = self.rows.abs().amax().item()
        components = round_uncorrelated(self.rows, format, peak, importance, column_scale)
        errors = decode(components, format, self.rows.shape[1]) - self.rows
        return (errors.square_() @ self.importance).mean().item()

    def relative_errors(
        self, formats: Sequence[Format], column_scale: Tensor, guess: Tensor | None = None
    ) -> list[float]:
        """Returns RTN's weighted errors. A `guess` replaces the importance in the scale search."""
        importance = self.importance if guess is None else guess
        errors: dict[Format, float] = {}
        for format in formats:
            coarser = _one_bit_less(format)
            if coarser is not None and coarser in errors:
                errors[format] = errors[coarser] / 4
            else:
                errors[format] = self._relative_error(format, column_scale, importance)
        return [errors[format] for format in formats]


def _one_bit_less(format: Format) -> Format | None:
    """Returns the format that has four times the squared error, if its grid is fine enough."""
    if format.element != "int" or format.bits <= _FINE_BITS or format.super_group:
        return None
    return replace(format, name=f"int{format.bits - 1}", bits=format.bits - 1)


def _guessed_errors(matrix: Tensor, formats: Sequence[Format]) -> list[float]:
    statistics = measure(matrix, formats[0])
    sample = Sample.of(matrix, statistics.largest_peak, statistics.importance, None)
    # The error is taken relative to the matrix after its mean row is subtracted.
    weighting = (statistics.importance * statistics.energy).sum() / statistics.energy.sum()
    cost = weighting.item() / (1 - statistics.common_share + 1e-6)
    scales = data_free_scales(statistics)
    return [cost * error for error in sample.relative_errors(formats, scales)]


@torch.no_grad()
def estimate_head_errors(head: Tensor, formats: Sequence[Format]) -> list[float]:
    """Estimates, without data, each format's noise in the logits relative to their variance.

    A softmax ignores what all rows have in common, so a column that varies little between rows may
    get huge activations, and is weighted more. GPT-2's reach 200, where a typical one is below 1.
    """
    statistics = measure(head, formats[0])
    peak = statistics.largest_peak or 1
    blocks = [head[rows] for rows in row_blocks(head)]
    means = torch.stack([(block.float() / peak).sum(0) for block in blocks]).sum(0) / len(head)
    variances = torch.stack([(b.float() / peak - means).square_().sum(0) for b in blocks]).sum(0)
    costs = 1 / variances.clamp(min=_MIN_VARIANCE * variances.mean().item() + 1e-12)
    sample = Sample.of(head, peak, costs, None)
    cost = sample.cost / peak**2 / head.shape[1] / (1 - statistics.common_share + 1e-6)
    scales = data_free_scales(statistics)
    return [cost * each for each in sample.relative_errors(formats, scales, statistics.importance)]


def _measured_errors(matrix: Tensor, formats: Sequence[Format], costs: Curvature) -> list[float]:
    statistics, unit = measure(matrix, formats[0]), costs.columns.mean()
    importance = (costs.columns / unit).clamp(min=1e-4)
    sample = Sample.of(matrix, statistics.largest_peak, importance, costs.rows)
    scales = activation_scales(statistics, importance)
    return [unit.item() * sample.cost * error for error in sample.relative_errors(formats, scales)]


def mean_over_experts(
    experts: Sequence[Expert], estimate: Callable[[Expert], list[float]]
) -> list[float]:
    """Returns the mean of `estimate` over a few evenly spaced experts."""
    errors = map(estimate, experts[:: math.ceil(len(experts) / _SAMPLE_EXPERTS)])
    return [sum(each) / len(each) for each in zip(*errors, strict=True)]


@torch.no_grad()
def estimate_errors(
    weight: Tensor, formats: Sequence[Format], costs: Curvature | None = None
) -> list[float]:
    """Returns each format's estimated loss under `costs`, or else its relative squared error."""
    matrices = matrices_of(weight)
    if costs:
        return mean_over_experts(matrices, lambda matrix: _measured_errors(matrix, formats, costs))
    return mean_over_experts(matrices, lambda matrix: _guessed_errors(matrix, formats))
