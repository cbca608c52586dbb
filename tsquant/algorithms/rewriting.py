"""Rounds new values for a weight that a budget has quantized, and keeps the rows that still fit.

Plain RTN would harm such a weight even where nothing has changed. It would replace calibrated
column scales with a guess, and paired scales clip, so each rewrite would shrink the values further.
"""

import torch
from torch import Tensor

from tsquant.algorithms.rtn import quantize_with, round_uncorrelated, rtn_matrix
from tsquant.algorithms.statistics import Statistics, row_blocks
from tsquant.formats import Components, Format, StoredWeight, component_specs, decode
from tsquant.formats.codec import encode_codes, to_stored_basis
from tsquant.formats.stored import take_rows


def has_reusable_scales(format: Format) -> bool:
    is_by_row = not format.permutation and format.outer_scale != "tensor"
    return is_by_row and (format.column_scale or format.has_paired_scales)


def _errors(block: Tensor, components: Components, format: Format) -> Tensor:
    return (decode(components, format, block.shape[1]) - block).double().norm(dim=1)


def _under_old_scales(block: Tensor, old: Components, format: Format) -> Components:
    """Rounds rows to their old scales, which follow a row that was multiplied as a whole."""
    scales = dict(old)
    if format.outer_scale:
        before, outer = decode(old, format, block.shape[1]).double(), old["outer_scale"]
        factors = (before * block).sum(1, keepdim=True) / before.square().sum(1, keepdim=True)
        scales["outer_scale"] = (outer * factors.nan_to_num_(0, 0, 0)).to(outer.dtype)
    return scales | {"qdata": encode_codes(to_stored_basis(block, scales, format), scales, format)}


def _rewrite_matrix(
    matrix: Tensor, format: Format, statistics: Statistics, old: Components
) -> Components:
    fresh, common = rtn_matrix(matrix, format, statistics), matrix[: len(old["qdata"])]
    nearer = []
    for rows in row_blocks(common):
        rows = slice(*rows.indices(len(common)))
        block = common[rows].float()
        kept = _under_old_scales(block, take_rows(old, format, rows), format)
        fresh_errors = _errors(block, take_rows(fresh, format, rows), format)
        nearer.append((rows, kept, _errors(block, kept, format) < fresh_errors))
    if format.column_scale:  # All rows share these, so they stay only if they suit most rows.
        if 2 * sum(is_nearer.sum() for *_, is_nearer in nearer) <= len(common):
            return fresh
        peak, column_scale = statistics.largest_peak, old["column_scale"][0]
        fresh = round_uncorrelated(matrix, format, peak, statistics.importance, column_scale)
    by_row = [name for name, spec in component_specs(format, (1, 1)).items() if spec.axes[0]]
    for rows, kept, is_nearer in nearer:
        for name in by_row:
            fresh[name][rows] = torch.where(is_nearer[:, None], kept[name], fresh[name][rows])
    return fresh


def requantize(weight: Tensor, old: StoredWeight, is_rewrite: bool) -> StoredWeight:
    """Quantizes an `[experts,] out, in` weight in the format of `old`. Only `out` may differ."""

    def method(index: int, matrix: Tensor, format: Format, statistics: Statistics) -> Components:
        if format != old.format:
            return rtn_matrix(matrix, format, statistics)
        own = {name: c[index] if weight.ndim == 3 else c for name, c in old.components.items()}
        return _rewrite_matrix(matrix, format, statistics, own)

    return quantize_with(method, weight, old.format, is_rewrite)
