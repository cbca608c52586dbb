"""Chooses a convolution's codes so that the errors of each filter nearly cancel.

Its inputs usually come from a ReLU or the like, and so have a positive mean. The sum of a filter's
errors then shifts every output pixel alike, which no later pooling averages away. This is GPTQ for
inputs that share a mean and are otherwise independent, and is in the spirit of SQuant (Guo et al.).

The taps of one channel have the same mean, so their errors are made to cancel. A filter of one tap
has to make do with neighbouring channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.algorithms.rtn import is_near_limit
from tsquant.algorithms.statistics import row_blocks
from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.formats.codec import decode_groups, encode_groups, group_parameters
from tsquant.formats.stored import take_rows

_RUN = 32  # The errors of this many channels cancel, in a filter that has only one tap.
_BLOCK_ELEMENTS = 1 << 19


def _codes(block: Tensor, stored: StoredWeight, taps: int) -> Tensor:
    format, columns = stored.format, block.shape[1]
    places = torch.arange(columns, device=block.device)
    if taps > 1:
        runs = places.view(taps, -1)
    else:  # The last run may repeat the last column, whose first code is the one that counts.
        runs = F.pad(places, (0, -columns % _RUN), value=columns - 1).view(-1, _RUN).T
    scale, zero = group_parameters(stored.components, format)
    codes, error = [], block.new_zeros(())
    for index, chosen in enumerate(runs):
        values, groups = block[:, chosen], chosen // format.group_width(columns)
        own = scale[:, groups, 0], None if zero is None else zero[:, groups, 0]
        # Each column that is left takes an equal share of the error so far.
        codes.append(encode_groups(values + error / (len(runs) - index + 1), format, *own))
        error = error + values - decode_groups(codes[-1], format, *own)
    return torch.stack(codes, 1 if taps > 1 else 2).flatten(1)[:, :columns]


@torch.no_grad()
def cancel_errors(matrix: Tensor, stored: StoredWeight, taps: int) -> None:
    """Replaces the codes of `stored`, which are the nearest to `matrix`. Its scales stay."""
    format = stored.format
    if format.column_scale or format.rotation or format.permutation:
        return  # The inputs of these codes do not share a mean.
    if is_near_limit(max(matrix.amax().item(), -matrix.amin().item()), matrix.dtype):
        return
    for rows in row_blocks(matrix, _BLOCK_ELEMENTS if matrix.is_cpu else None):
        part = stored._replace(components=take_rows(stored.components, format, rows))
        stored.components["qdata"][rows] = pack_bits(
            _codes(matrix[rows].float(), part, taps), format.bits
        )
