"""Rounding with calibration data: each column's error is passed on to those not yet rounded.

This is GPTQ, in order of importance, under scales that are fixed beforehand. As in Qronos, it aims
at the float model's outputs from the quantized model's inputs, which undoes some earlier error.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tsquant.algorithms import awq
from tsquant.algorithms.error_estimates import Sample
from tsquant.algorithms.hessian import ErrorModel, Hessian, UnusableHessian
from tsquant.algorithms.rtn import is_near_limit, quantize_with, round_matrix, round_without_data
from tsquant.algorithms.statistics import Statistics
from tsquant.formats import Components, Format, StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import decode_groups, group_parameters
from tsquant.formats.stored import take_rows

# The errors of this many columns reach the later ones in a single matrix product.
_BATCH_COLUMNS = 64
_BLOCK_ELEMENTS = 1 << 25
# The fit to the drift is noisy. Half of it does better on new text than all of it or none.
_CORRECTED_SHARE = 0.5


def _grid(format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """Every element in ascending order, and its code."""
    codes = torch.arange(2**format.bits, device=device).to(torch.uint8)
    elements = decode_groups(codes, format, torch.ones(1, device=device).float(), None)
    order = elements.argsort(stable=True)[: int(elements.isfinite().sum())]
    return elements[order], codes[order]


def _choose_codes(
    targets: Tensor, stored: Components, format: Format, order: Tensor, shares: Tensor
) -> Tensor:
    """`targets` is `[columns, rows]`, in `order`, and is used up. Gives `[rows, columns]`."""
    elements, codes = _grid(format, targets.device)
    edges = (elements[1:] + elements[:-1]) / 2
    scale, zero = group_parameters(stored, format)
    groups = order // format.group_width(len(order))
    if zero is not None:
        offsets = decode_groups(codes[:1], format, scale, zero) - elements[0] * scale
        targets -= offsets[..., 0].T[groups]
    steps = scale[..., 0].T.contiguous()
    divisors = torch.where(steps == 0, torch.inf, steps)

    chosen = torch.empty_like(targets, dtype=torch.int32)
    errors = targets  # Each column becomes its own error as it is rounded.
    for first in range(0, len(order), _BATCH_COLUMNS):
        batch = slice(first, first + _BATCH_COLUMNS)
        wanted = torch.addmm(targets[batch], shares[batch, :first], errors[:first])
        for column, group in enumerate(groups[batch].tolist(), first):
            values = wanted[column - first].addmv_(
                errors[first:column].T, shares[column, first:column]
            )
            torch.bucketize(values.div_(divisors[group]), edges, out_int32=True, out=chosen[column])
            errors[column].addcmul_(
                elements.index_select(0, chosen[column]), steps[group], value=-1
            )
    return codes[chosen][order.argsort()].T


def _pass_errors_on(
    target: Tensor, components: Components, format: Format, model: ErrorModel
) -> None:
    order, factor = model.order, model.factor
    column_scale = components.get("column_scale", torch.ones_like(target[:1]))[0, order, None]
    factor = factor * column_scale
    shares = (factor / factor.diagonal()).T.contiguous()
    height = max(1, _BLOCK_ELEMENTS // len(order))
    for first in range(0, len(target), height):
        rows = slice(first, first + height)
        targets = (target[rows].T[order] / column_scale).contiguous()
        codes = _choose_codes(targets, take_rows(components, format, rows), format, order, shares)
        components["qdata"][rows] = pack_bits(codes, format.bits)


def _round_with_data(
    matrix: Tensor, format: Format, statistics: Statistics, moments: Hessian
) -> Components:
    if is_near_limit(statistics.largest_peak, matrix.dtype):
        raise UnusableHessian(f"its values are near the limit of {matrix.dtype}")
    model = moments.error_model()
    target = matrix.float()
    if model.correction is not None:
        target = torch.addmm(target, target, model.correction, alpha=_CORRECTED_SHARE)
    peak, importance = max(target.amax().item(), -target.amin().item()), model.importance
    column_scale = torch.ones_like(importance)
    if format.column_scale:  # AWQ's grid search, on a sample of the rows.
        sample = Sample.of(target, peak, importance, None)
        candidates = awq.candidate_scales(statistics, importance)
        column_scale = min(candidates, key=lambda scales: sample.relative_error(format, scales))
    components = round_matrix(target, format, peak, importance, column_scale)
    _pass_errors_on(target, components, format, model)
    return components


def quantize_gptq(
    weight: Tensor, format: Format, moments: Mapping[int, Hessian], keeps_scale_type: bool = False
) -> tuple[StoredWeight, dict[int, str]]:
    """`moments` is by expert, or has the key 0. Also says which were rounded without, and why."""
    fallbacks: dict[int, str] = {}

    def method(index: int, matrix: Tensor, format: Format, statistics: Statistics) -> Components:
        try:
            seen = moments.get(index) or Hessian(matrix.shape[1])
            return _round_with_data(matrix, format, statistics, seen)
        except UnusableHessian as cause:
            fallbacks[index] = str(cause)
            return round_without_data(matrix, format, statistics)

    return quantize_with(method, weight, format, keeps_scale_type), fallbacks
