"""Packs codes densely into bytes. Code i of a row starts at bit `i * bits`, little-endian."""

import torch
import torch.nn.functional as F
from torch import Tensor


def row_bytes(columns: int, bits: int) -> int:
    return (columns * bits + 7) // 8


def _low_bits(count: int, lane_bits: int) -> int:
    """Returns a 64-bit mask with the lowest `count` bits of every lane set."""
    return sum(((1 << count) - 1) << at for at in range(0, 64, lane_bits))


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 codes along the last axis. `unpack_bits` is the inverse."""
    if bits == 8:
        return codes
    columns = codes.shape[-1]
    padded = F.pad(codes, (0, -columns % 8)) if columns % 8 else codes
    words = padded.clone(memory_format=torch.contiguous_format).bitwise_and_(2**bits - 1)
    # Each step takes words of twice the width, and moves the codes in a word's high half down
    # against those in its low half. That ends when the codes of a word fill whole bytes.
    for dtype in (torch.int16, torch.int32, torch.int64):
        words, count = words.view(dtype), dtype.itemsize
        words = words.add(words >> 4 * count, alpha=2 ** (count // 2 * bits) - 2 ** (4 * count))
        if count * bits % 8 == 0:
            break
    if count * bits == 8:
        stream = words.to(torch.uint8)
    else:
        octets = words.view(torch.uint8)
        filled = [octets[..., index::count] for index in range(count * bits // 8)]
        stream = torch.stack(filled, -1).flatten(-2)
    return stream[..., : row_bytes(columns, bits)]


def unpack_bits(stream: Tensor, bits: int, columns: int) -> Tensor:
    if bits == 8:
        return stream
    count = (columns + 7) // 8
    octets = F.pad(stream, (0, count * bits - stream.shape[-1])).unflatten(-1, (count, bits))
    padded = F.pad(octets, (0, 8 - bits)).flatten(-2)
    words = padded.clone(memory_format=torch.contiguous_format).view(torch.int64)
    # An int64 starts with eight codes in its lowest `bits` bytes. Each step opens a gap between two
    # runs of `joined` codes, so that each code ends up in a byte of its own.
    for joined in (4, 2, 1):
        mask = _low_bits(joined * bits, 16 * joined)
        words = (words & mask) | (((words >> (joined * bits)) & mask) << (8 * joined))
    return words.view(torch.uint8)[..., :columns]
