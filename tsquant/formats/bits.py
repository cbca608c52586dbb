"""Packs codes densely into bytes. Code i of a row starts at bit `i * bits`, little-endian."""

import torch
import torch.nn.functional as F
from torch import Tensor


def row_bytes(columns: int, bits: int) -> int:
    return (columns * bits + 7) // 8


def _low_bits(count: int, lane_bits: int) -> int:
    """Returns a 64-bit mask with the lowest `count` bits of every lane set."""
    return sum(((1 << count) - 1) << at for at in range(0, 64, lane_bits))


def _as_words(octets: Tensor) -> Tensor:
    return octets.clone(memory_format=torch.contiguous_format).view(torch.int64)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 codes along the last axis. `unpack_bits` is the inverse."""
    if bits == 8:
        return codes
    columns = codes.shape[-1]
    # An int64 starts with eight codes, one in each byte. Each step closes the gap between two runs
    # of `joined` codes, so that all eight end up in its lowest `bits` bytes.
    words = _as_words(F.pad(codes, (0, -columns % 8)))
    for joined in (1, 2, 4):
        mask = _low_bits(joined * bits, 16 * joined)
        words = (words & mask) | (((words >> (8 * joined)) & mask) << (joined * bits))
    stream = words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return stream[..., : row_bytes(columns, bits)]


def unpack_bits(stream: Tensor, bits: int, columns: int) -> Tensor:
    if bits == 8:
        return stream
    count = (columns + 7) // 8
    octets = F.pad(stream, (0, count * bits - stream.shape[-1])).unflatten(-1, (count, bits))
    words = _as_words(F.pad(octets, (0, 8 - bits)).flatten(-2))
    for joined in (4, 2, 1):  # Undoes the steps of `pack_bits`.
        mask = _low_bits(joined * bits, 16 * joined)
        words = (words & mask) | (((words >> (joined * bits)) & mask) << (8 * joined))
    return words.view(torch.uint8)[..., :columns]
