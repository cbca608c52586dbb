"""Chooses a convolution's codes so that the errors of neighbouring channels nearly cancel.

Its inputs usually come from a ReLU or the like, and so have a positive mean. The sum of a filter's
errors then shifts every output pixel alike, which no later pooling averages away. This is GPTQ for
inputs that share a mean and are otherwise independent, and is in the spirit of SQuant (Guo et al.).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.algorithms.rtn import is_near_limit
from tsquant.algorithms.statistics import row_blocks
from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import decode_groups, encode_groups, group_parameters
from tsquant.formats.stored import take_rows

_RUN = 32  # Errors cancel within this many columns, or within a group if that is shorter.
_BLOCK_ELEMENTS = 1 << 19


def _codes(block: Tensor, stored: StoredWeight) -> Tensor:
    format, columns = stored.format, block.shape[1]
    width = _RUN if format.group_size == "row" else math.gcd(format.group_size, _RUN)
    runs = F.pad(block, (0, -columns % width)).unflatten(1, (-1, width)).permute(2, 0, 1)
    groups = torch.arange(0, columns, width, device=block.device) // format.group_width(columns)
    scale, zero = group_parameters(stored.components, format)
    scale, zero = scale[:, groups, 0], None if zero is None else zero[:, groups, 0]
    codes, error = [], torch.zeros_like(scale)
    for index, values in enumerate(runs.contiguous()):
        # Each column that is left takes an equal share of the error so far.
        codes.append(encode_groups(values + error / (width - index + 1), format, scale, zero))
        error += values - decode_groups(codes[-1], format, scale, zero)
    return torch.stack(codes, -1).flatten(1)[:, :columns]


@torch.no_grad()
def cancel_errors(matrix: Tensor, stored: StoredWeight) -> None:
    """Replaces the codes of `stored`, which are the nearest to `matrix`. Its scales stay."""
    format = stored.format
    if format.column_scale or format.rotation or format.permutation:
        return  # The inputs of these codes do not share a mean.
    if is_near_limit(max(matrix.amax().item(), -matrix.amin().item()), matrix.dtype):
        return
    for rows in row_blocks(matrix, _BLOCK_ELEMENTS if matrix.is_cpu else None):
        part = stored._replace(components=take_rows(stored.components, format, rows))
        stored.components["qdata"][rows] = pack_bits(
            _codes(matrix[rows].float(), part), format.bits
        )
