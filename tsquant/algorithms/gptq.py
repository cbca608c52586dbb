"""GPTQ (Frantar et al.): rounds column by column, and compensates each error in later columns.

Columns go in act-order, with static groups: RTN chooses all scales first. The update is written as
in QuIP's LDLQ, which is equivalent and needs no inverse Hessian. As in Qronos, the weight is fitted
to give the float model's output from the quantized model's input, which offsets earlier errors.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tsquant.algorithms import awq
from tsquant.algorithms.error_estimates import Sample
from tsquant.algorithms.hessian import Factorization, Hessian, UnusableHessian
from tsquant.algorithms.rtn import is_near_limit, quantize_with, round_matrix, rtn_matrix
from tsquant.algorithms.statistics import Statistics
from tsquant.formats import Components, Format, StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import decode_groups, group_parameters
from tsquant.formats.stored import take_rows

# Lazy batch updates: a block of this many columns receives all earlier errors in one GEMM.
_BLOCK_SIZE = 64
_BLOCK_ELEMENTS = 1 << 25  # Rows are independent, so a large matrix goes in slices of this size.
# The correction for earlier layers is noisy. On new text, half strength beats full or zero.
_CORRECTION_STRENGTH = 0.5


def _grid(format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the format's unscaled values in ascending order, and the code of each."""
    codes = torch.arange(2**format.bits, device=device).to(torch.uint8)
    elements = decode_groups(codes, format, torch.ones(1, device=device).float(), None)
    order = elements.argsort(stable=True)[: int(elements.isfinite().sum())]
    return elements[order], codes[order]


def _quantize_columns(
    targets: Tensor, stored: Components, format: Format, order: Tensor, feedback: Tensor
) -> Tensor:
    """Runs GPTQ's loop, which overwrites the float `targets`, and returns `[rows, columns]` codes.

    `targets` is `[columns, rows]` in act-order. Column j gets `feedback[j, i]` of column i's error.
    """
    elements, codes = _grid(format, targets.device)
    edges = (elements[1:] + elements[:-1]) / 2
    scale, zero = group_parameters(stored, format)
    groups = order // format.group_width(len(order))
    if zero is not None:
        offsets = decode_groups(codes[:1], format, scale, zero) - elements[0] * scale
        targets -= offsets[..., 0].T[groups]
    scales = scale[..., 0].T.contiguous()
    divisors = torch.where(scales == 0, torch.inf, scales)

    chosen = torch.empty_like(targets, dtype=torch.int32)
    errors = targets  # Each column becomes its own error as it is rounded.
    for first in range(0, len(order), _BLOCK_SIZE):
        block = slice(first, first + _BLOCK_SIZE)
        updated = torch.addmm(targets[block], feedback[block, :first], errors[:first])
        for column, group in enumerate(groups[block].tolist(), first):
            values = updated[column - first]
            values.addmv_(errors[first:column].T, feedback[column, first:column])
            torch.bucketize(values.div_(divisors[group]), edges, out_int32=True, out=chosen[column])
            rounded = elements.index_select(0, chosen[column])
            errors[column].addcmul_(rounded, scales[group], value=-1)
    return codes[chosen][order.argsort()].T


def _compensate_errors(
    target: Tensor, components: Components, format: Format, factors: Factorization
) -> None:
    """Replaces the RTN codes in `components` with GPTQ's, and keeps the scales."""
    order = factors.order
    column_scale = components.get("column_scale", torch.ones_like(target[:1]))[0, order, None]
    cholesky = factors.cholesky * column_scale
    feedback = (cholesky / cholesky.diagonal()).T.contiguous()
    height = max(1, _BLOCK_ELEMENTS // len(order))
    for first in range(0, len(target), height):
        rows = slice(first, first + height)
        targets = (target[rows].T[order] / column_scale).contiguous()
        stored = take_rows(components, format, rows)
        codes = _quantize_columns(targets, stored, format, order, feedback)
        components["qdata"][rows] = pack_bits(codes, format.bits)


def _quantize_matrix(
    matrix: Tensor, format: Format, statistics: Statistics, hessian: Hessian
) -> Components:
    if is_near_limit(statistics.largest_peak, matrix.dtype):
        raise UnusableHessian(f"its values are near the limit of {matrix.dtype}")
    factors = hessian.factorize()
    target = matrix.float()
    if factors.correction is not None:
        target = torch.addmm(target, target, factors.correction, alpha=_CORRECTION_STRENGTH)
    peak, importance = max(target.amax().item(), -target.amin().item()), factors.importance
    column_scale = torch.ones_like(importance)
    if format.column_scale:  # AWQ's grid search, on a sample of the rows.
        sample = Sample.of(target, peak, importance, None)
        candidates = awq.candidate_scales(statistics, importance)
        column_scale = min(candidates, key=lambda each: sample.relative_error(format, each))
    components = round_matrix(
        target, format, statistics.shared_peak or peak, importance, column_scale
    )
    _compensate_errors(target, components, format, factors)
    return components


def quantize_gptq(
    weight: Tensor,
    format: Format,
    hessians: Mapping[int, Hessian],
    keeps_scale_type: bool = False,
    shared_peak: float | None = None,
) -> tuple[StoredWeight, dict[int, str]]:
    """Quantizes a weight with GPTQ. `hessians` has one entry for each expert, or just the key 0.

    A matrix with no usable Hessian falls back to RTN, and the second result says why for each.
    """
    fallbacks: dict[int, str] = {}

    def method(index: int, matrix: Tensor, format: Format, statistics: Statistics) -> Components:
        try:
            hessian = hessians.get(index) or Hessian(matrix.shape[1])
            return _quantize_matrix(matrix, format, statistics, hessian)
        except UnusableHessian as cause:
            fallbacks[index] = str(cause)
            return rtn_matrix(matrix, format, statistics)

    return quantize_with(method, weight, format, keeps_scale_type, shared_peak), fallbacks
