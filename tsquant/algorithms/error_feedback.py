"""GPTQ's loop: rounds a column at a time, and feeds its error into the columns that follow.

The update is written as in QuIP's LDLQ, which is equivalent and needs no inverse Hessian. Feedback
changes a group's values, so a scale that fitted them before is no longer the best. Each group is
therefore rounded under several candidate scales when its turn comes, and the best one is kept.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.algorithms.candidates import candidate_scales
from tsquant.algorithms.statistics import row_blocks
from tsquant.formats import Components, Format
from tsquant.formats.codec import (
    decode_groups,
    encode_codes,
    encode_groups,
    group_parameters,
    rotate,
    split_groups,
    to_stored_basis,
)
from tsquant.formats.stored import take_rows
from tsquant.kernels import find_kernel
from tsquant.kernels.cpu import CpuKernel

# After a rotation, float32 cannot factorize a Hessian whose diagonal spreads more than this.
MAX_IMPORTANCE_RATIO = 1e4
_BATCH_ELEMENTS = 1 << 20
_CPU = torch.device("cpu")


class Feedback(NamedTuple):
    """A Hessian as `L.T @ diag(costs) @ L`, where L is `shares` with ones on its diagonal."""

    order: Tensor  # The columns in the order of rounding, which the other fields follow.
    # Column j gets `shares[j, i]` of the error of an earlier column i. If errors stay within their
    # group, this is only as wide as a group, and i counts from the group's start.
    shares: Tensor
    costs: Tensor  # The weight of each column's squared error, after it has received its shares.

    @classmethod
    def of(cls, reversed_hessian: Tensor, order: Tensor) -> "Feedback":
        """Factorizes one Hessian, or one for each group, whose axes run from last to first."""
        lower = torch.linalg.cholesky(reversed_hessian)
        pivots = lower.diagonal(0, -2, -1).clone()
        shares = lower.div_(pivots[..., None, :]).mT.flip(-2, -1).flatten(0, -2)[: len(order)]
        costs = (pivots / pivots.amax()).square().flip(-1).flatten()[: len(order)]
        return cls(order.cpu(), shares.contiguous().cpu(), costs.cpu())


def _as_rounded(format: Format) -> Format:
    """Returns the format that the loop sees: float scales and zero points, in small groups."""
    return replace(
        format.with_plain_scales("float32"),
        group_size=32 if format.group_size == "row" else format.group_size,
        zero_point="float" if format.zero_point else None,
    )


def feedback_in_groups(importance: Tensor, format: Format) -> Feedback:
    """Returns the feedback for uncorrelated inputs. A rotation mixes those within each group."""
    grouped, columns = _as_rounded(format), len(importance)
    order = torch.arange(columns, device=importance.device)
    width = grouped.group_width(columns)
    basis = (order % width == torch.arange(width, device=order.device)[:, None]).float()
    basis = split_groups(rotate(basis) if format.rotation else basis, grouped).transpose(0, 1)
    weights = split_groups(importance, grouped)[:, None]
    with torch.autocast(importance.device.type, enabled=False):
        hessians = (basis * weights) @ basis.mT
    hessians.diagonal(0, -2, -1).add_(weights.amax(-1) / MAX_IMPORTANCE_RATIO)
    return Feedback.of(hessians.flip(-2, -1), order)


def _round_groups(
    targets: Tensor, updated: Tensor, format: Format, shares: Tensor, costs: Tensor, *grids: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds `[groups, width, rows]` values under `[candidates, groups, rows]` scales and zeros."""
    scales, zeros = (each.transpose(0, 1) for each in grids)
    grid = scales, zeros if format.zero_point else None
    errors = targets.new_zeros(*targets.shape[:2], *scales.shape[1:])
    total = torch.zeros_like(scales)
    for j in range(targets.shape[1]):
        received = torch.bmm(shares[:, j, None, :j], errors[:, :j].flatten(2))
        values = updated[:, j, None] + received.view(scales.shape)
        rounded = decode_groups(encode_groups(values, format, *grid), format, *grid)
        errors[:, j] = targets[:, j, None] - rounded
        total += (values - rounded).square_() * costs[:, j, None, None]
    choices = total.argmin(1)
    return targets - errors.take_along_dim(choices[:, None, None], 2)[:, :, 0], choices


def round_in_torch(
    targets: Tensor, format: Format, shares: Tensor, costs: Tensor, scales: Tensor, zeros: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the rounded `[columns, rows]` targets, and each group's choice among the candidates.

    `scales` and `zeros` are `[candidates, groups, rows]`. The native kernel computes the same.
    """
    columns, width = len(targets), format.group_width(len(targets))
    filler = -columns % width
    values, costs = F.pad(targets, (0, 0, 0, filler)), F.pad(costs, (0, filler)).view(-1, width)
    shares = F.pad(shares, (0, -shares.shape[1] % width, 0, filler)).unflatten(0, (-1, width))
    groups = values.unflatten(0, (-1, width))
    if shares.shape[2] == width:
        rounded, choices = _round_groups(groups, groups, format, shares, costs, scales, zeros)
        return rounded.flatten(0, 1)[:columns], choices
    rounded, errors = torch.empty_like(groups), torch.empty_like(groups)
    choices = torch.empty_like(scales[0], dtype=torch.int64)
    for index in range(len(groups)):
        own, first = slice(index, index + 1), index * width
        updated = groups[own] + shares[index, :, :first] @ errors[:index].flatten(0, 1)
        within, grids = shares[own, :, first : first + width], (scales[:, own], zeros[:, own])
        results = _round_groups(groups[own], updated, format, within, costs[own], *grids)
        rounded[own], choices[own] = results
        errors[own] = groups[own] - rounded[own]
    return rounded.flatten(0, 1)[:columns], choices


def round_rows(
    values: Tensor, rows: slice | Tensor, components: Components, format: Format, feedback: Feedback
) -> Tensor:
    """Gives `rows` of a matrix new scales and codes, and returns the values that they now have.

    `values` are those rows' targets in the stored basis. Everything is on the CPU.
    """
    stored = take_rows(components, format, rows)
    grouped, order = _as_rounded(format), feedback.order
    candidates = candidate_scales(stored, format)
    scales, zeros = group_parameters(stored | candidates, format)
    if zeros is None or format.zero_point == "int":
        zeros = torch.zeros_like(scales) if zeros is None else -zeros * scales
    groups = order[:: grouped.group_width(len(order))] // format.group_width(len(order))
    # In units of each row's peak, squared errors neither overflow nor vanish.
    unit = values.abs().amax(-1).clamp_(min=torch.finfo(torch.float32).tiny)
    grids = (each[..., 0].mT.index_select(1, groups).div_(unit) for each in (scales, zeros))
    kernel = find_kernel(format, _CPU, torch.float32)
    loop = kernel.round_with_feedback if isinstance(kernel, CpuKernel) else round_in_torch
    with torch.autocast("cpu", enabled=False):
        targets = values.T.index_select(0, order).div_(unit)
        rounded, choices = loop(targets, grouped, feedback.shares, feedback.costs, *grids)
    rounded = (rounded * unit).index_select(0, order.argsort()).T.contiguous()
    choices = choices.index_select(0, groups.argsort()[: scales.shape[2]]).T[None]
    chosen = {name: each.gather(0, choices)[0] for name, each in candidates.items()}
    chosen["qdata"] = encode_codes(rounded, stored | chosen, format)
    for name, each in chosen.items():
        components[name][rows] = each
    return rounded


def round_columns(
    matrix: Tensor, components: Components, format: Format, feedback: Feedback
) -> Components:
    """Returns better scales and codes than those of `components`, with each row by itself."""
    result = {name: each.cpu() for name, each in components.items()}
    for rows in row_blocks(matrix, _BATCH_ELEMENTS):
        values = to_stored_basis(matrix[rows].cpu(), result, format)
        round_rows(values, rows, result, format, feedback)
    return {name: each.to(matrix.device) for name, each in result.items()}
