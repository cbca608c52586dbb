"""GPTQ (Frantar et al.): compensates each rounding error in the weights that are rounded later.

The Hessian of a layer's inputs says how an error can be made up for along its row. As in YAQA
(Tseng et al.), the Hessian of its outputs says the same along its column. That one is the
covariance of the gradients that reach the layer from the model's output.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from tsquant.algorithms.awq import activation_scales
from tsquant.algorithms.error_feedback import (
    MAX_IMPORTANCE_RATIO,
    Feedback,
    round_columns,
    round_rows,
)
from tsquant.algorithms.hessian import Hessian, UnusableHessian
from tsquant.algorithms.rtn import is_near_limit, quantize_with, round_matrix, rtn_matrix
from tsquant.algorithms.statistics import Statistics, row_blocks
from tsquant.formats import Components, Format, StoredWeight
from tsquant.formats.codec import rotate, split_groups, to_stored_basis

# Errors pass between rows only within a band of at most this many, which has its own Hessian.
_BAND_ROWS = 1024
# A band is rounded in about this many batches. The rows of one batch pass nothing to each other.
_BATCHES = 16


def _act_order(importance: Tensor, format: Format) -> Tensor:
    """Orders the groups, and the columns within each, by descending importance."""
    groups = split_groups(importance, format)
    width, totals = groups.shape[1], groups.sum(1)
    if len(importance) % width:
        totals[-1] = -1  # A short group stays last, and so does its padding.
    ranked = totals.argsort(descending=True, stable=True)
    within = groups[ranked].argsort(descending=True, stable=True)
    return (ranked[:, None] * width + within).flatten()[: len(importance)]


def _factorize(hessian: Tensor, order: Tensor) -> Feedback:
    backwards = order.flip(0)
    for side in (hessian, hessian.T):  # This sorts in place, as a Hessian may take gigabytes.
        for rows in row_blocks(side):
            side[rows] = side[rows].index_select(1, backwards)
    try:
        return Feedback.of(hessian, order)
    except torch.linalg.LinAlgError:
        raise UnusableHessian("singular covariance") from None


def _column_feedback(hessian: Tensor, column_scale: Tensor, format: Format) -> Feedback:
    """Factorizes the inputs' Hessian in the weight's stored basis."""
    importance = hessian.diagonal() * column_scale.square()
    limit = MAX_IMPORTANCE_RATIO * importance.quantile(0.5)
    factors = column_scale * (limit / importance).clamp_(max=1).sqrt_()
    hessian = (hessian * factors).mul_(factors[:, None])
    for side in (hessian, hessian.T) if format.rotation else ():
        for rows in row_blocks(side):
            side[rows] = rotate(side[rows])
    return _factorize(hessian, _act_order(hessian.diagonal(), format))


def _row_feedback(matrix: Tensor, gradients: Tensor) -> list[Feedback]:
    """Returns the feedback between the rows of each band. Orders count from the matrix's top."""
    bands, count = [], math.ceil(len(matrix) / _BAND_ROWS)
    for rows in torch.arange(len(matrix), device=matrix.device).tensor_split(count):
        hessian = Hessian(len(rows))
        hessian.add(gradients[:, rows.cpu()].to(matrix.device))
        damped = hessian.damped()
        # A row's errors are about as large as its peak. The costliest go first.
        sizes = matrix[rows].abs().amax(1).float() * damped.diagonal().sqrt()
        band = _factorize(damped, sizes.argsort(descending=True, stable=True))
        bands.append(band._replace(order=rows.cpu()[band.order]))
    return bands


def _round_both_ways(
    matrix: Tensor,
    components: Components,
    format: Format,
    feedback: Feedback,
    bands: Sequence[Feedback],
) -> Components:
    """Rounds a batch of rows at a time, after adding the errors of earlier rows to its targets."""
    result = {name: each.cpu() for name, each in components.items()}
    errors = matrix.new_empty(matrix.shape, dtype=torch.float32, device="cpu")
    for rows in row_blocks(matrix):  # Each row becomes its own error as it is rounded.
        errors[rows] = to_stored_basis(matrix[rows].cpu(), result, format)
    height = max(32, len(bands[0].order) // _BATCHES // 32 * 32)
    for first in range(0, len(bands[0].order), height):
        batch, shifts = slice(first, first + height), []
        for order, shares, _ in bands:
            received = shares[batch, :first] @ errors[order[:first]]
            shifts.append(
                torch.linalg.solve_triangular(shares[batch, batch], received, upper=False)
            )
        chosen = torch.cat([band.order[batch] for band in bands])
        targets = errors[chosen] + torch.cat(shifts)
        errors[chosen] -= round_rows(targets, chosen, result, format, feedback)
    return {name: each.to(matrix.device) for name, each in result.items()}


def _quantize_matrix(
    matrix: Tensor,
    format: Format,
    statistics: Statistics,
    hessian: Hessian,
    gradients: Tensor | None,
) -> Components:
    if is_near_limit(statistics.largest_peak, matrix.dtype):
        raise UnusableHessian(f"its values are near the limit of {matrix.dtype}")
    importance = hessian.damped().diagonal()
    column_scale = torch.ones_like(importance)
    if format.column_scale:
        column_scale = activation_scales(statistics, importance)
    feedback = _column_feedback(hessian.damped(), column_scale, format)
    # What counts for the first scales is a column's cost after later ones have made up for it.
    costs = feedback.costs[feedback.order.argsort()].to(matrix.device) / column_scale.square()
    peak = statistics.shared_peak or statistics.largest_peak
    components = round_matrix(matrix, format, peak, costs / costs.mean(), column_scale)
    with suppress(UnusableHessian):  # Gradients that are too few or too alike give plain GPTQ.
        if gradients is not None:
            bands = _row_feedback(matrix, gradients)
            return _round_both_ways(matrix, components, format, feedback, bands)
    return round_columns(matrix, components, format, feedback)


def quantize_gptq(
    weight: Tensor,
    format: Format,
    hessians: Mapping[int, Hessian],
    gradients: Tensor | None = None,
    keeps_scale_type: bool = False,
    shared_peak: float | None = None,
) -> tuple[StoredWeight, dict[int, str]]:
    """Quantizes a weight with GPTQ. `hessians` has one entry for each expert, or just the key 0.

    `gradients` are `[tokens, out]` gradients of a single matrix's outputs, on the CPU. A matrix
    with no usable Hessian falls back to RTN, and the second result says why for each.
    """
    fallbacks: dict[int, str] = {}

    def method(index: int, matrix: Tensor, format: Format, statistics: Statistics) -> Components:
        try:
            hessian = hessians.get(index) or Hessian(matrix.shape[1])
            return _quantize_matrix(matrix, format, statistics, hessian, gradients)
        except UnusableHessian as cause:
            fallbacks[index] = str(cause)
            return rtn_matrix(matrix, format, statistics)

    return quantize_with(method, weight, format, keeps_scale_type, shared_peak), fallbacks
