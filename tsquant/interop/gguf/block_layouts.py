"""The byte layout of each quantized GGML type. One table serves for reading and for writing.

A block is a run of fields. Each field holds some bits of every value of one component, such as the
low four bits of the codes. The components have the names that they have in a `StoredWeight`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.formats import FORMATS, Format
from tsquant.formats.table import K_QUANTS


class Field(NamedTuple):
    component: str
    nbytes: int
    width: int = 8  # How many bits of each value the field holds.
    # Byte j of each `run` bytes holds values j, j + run, j + 2 * run and so on, lowest bits first.
    run: int = 1
    position: int = 0  # The lowest of those bits within the value.

    def read(self, data: Tensor) -> Tensor:
        """Turns the field's bytes, `[blocks, nbytes]`, into one byte for each value."""
        if self.width == 8:
            return data
        # Shifting eight bytes at a time is several times faster, where the runs are that long.
        dtype = torch.int64 if self.run % 8 == 0 else torch.uint8
        words = data.clone(memory_format=torch.contiguous_format).view(dtype)
        mask = int.from_bytes(bytes([2**self.width - 1] * dtype.itemsize), "little")
        runs = words.view(-1, self.run // dtype.itemsize)
        values = torch.cat([(runs >> shift) & mask for shift in range(0, 8, self.width)], 1)
        values = values << self.position if self.position else values
        return values.view(torch.uint8).view(len(data), -1)

    def write(self, values: Tensor) -> Tensor:
        if self.width == 8:
            return values
        kept = (values >> self.position) & ((1 << self.width) - 1)
        shifts = torch.arange(0, 8, self.width, dtype=torch.uint8, device=values.device)
        placed = kept.unflatten(1, (-1, len(shifts), self.run)) << shifts[:, None]
        return placed.sum(2, dtype=torch.uint8).flatten(1)


# Q4_K and Q5_K have 8 scales and 8 zero points of 6 bits, in three words. The first two words have
# the first four scales and zero points. The last four of each have their low bits in the third
# word, and their top two bits at the top of the first two words.
_SIX_BIT_PAIRS = Field("scale and zero_point", 12)


def _read_six_bit_pairs(data: Tensor) -> Iterator[tuple[str, Tensor]]:
    scales, zeros, low = data.clone(memory_format=torch.contiguous_format).view(torch.int32).T
    for name, first, nibbles in (("scale", scales, low), ("zero_point", zeros, low >> 4)):
        last = (nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030)
        yield name, torch.stack([first & 0x3F3F3F3F, last], 1).view(torch.uint8)


def _write_six_bit_pairs(values: dict[str, Tensor]) -> Tensor:
    scales, zeros = values["scale"].chunk(2, 1), values["zero_point"].chunk(2, 1)
    words = [first | (last >> 4 << 6) for first, last in (scales, zeros)]
    return torch.cat([*words, (scales[1] & 15) | (zeros[1] << 4)], 1)


class BlockLayout(NamedTuple):
    format: Format
    fields: tuple[Field, ...]
    biased: tuple[str, int] | None = None  # A component, and what the file adds to its bytes.

    @property
    def width(self) -> int:
        """The number of weights in a block."""
        return self.format.super_group or self.format.group_width(0)

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def read(self, blocks: Tensor) -> dict[str, Tensor]:
        """Returns the bytes of each component of `[blocks, nbytes]`. Each code takes a byte."""
        values: dict[str, Tensor] = {}
        pieces = blocks.split([field.nbytes for field in self.fields], 1)
        for field, data in zip(self.fields, pieces, strict=True):
            if field is _SIX_BIT_PAIRS:
                values.update(_read_six_bit_pairs(data))
            elif field.component in values:
                values[field.component] |= field.read(data)
            else:
                values[field.component] = field.read(data)
        return self._convert(values, -1)

    def write(self, values: dict[str, Tensor]) -> Tensor:
        """Returns the blocks from which `read` gives `values`."""
        values = self._convert(values, 1)
        pieces = [
            _write_six_bit_pairs(values) if f is _SIX_BIT_PAIRS else f.write(values[f.component])
            for f in self.fields
        ]
        return torch.cat(pieces, 1)

    def _convert(self, values: dict[str, Tensor], direction: int) -> dict[str, Tensor]:
        """Applies the bias, and negates `super_zero`, since GGML subtracts its zero points."""
        values = dict(values)
        if self.biased:
            name, bias = self.biased
            values[name] = values[name] + direction * bias % 256
        if "super_zero" in values:
            low, high = values["super_zero"].chunk(2, 1)
            values["super_zero"] = torch.cat([low, high ^ 0x80], 1)
        return values


def _codes(count: int, width: int, run: int, position: int = 0) -> Field:
    return Field("qdata", count * width // 8, width, run, position)


def _with_offset(name: str) -> Format:
    return replace(FORMATS[name], zero_point="float")


_SCALE, _ZERO = Field("scale", 2), Field("zero_point", 2)
_SUPER_SCALE, _SUPER_ZERO = Field("super_scale", 2), Field("super_zero", 2)
_NIBBLES, _FIFTH_BITS = _codes(32, 4, 16), _codes(32, 1, 1, position=4)
_K_HEAD = (_SUPER_SCALE, _SUPER_ZERO, _SIX_BIT_PAIRS)

LAYOUTS = {
    "Q4_0": BlockLayout(FORMATS["int4"], (_SCALE, _NIBBLES)),
    "Q4_1": BlockLayout(_with_offset("int4"), (_SCALE, _ZERO, _NIBBLES)),
    "Q5_0": BlockLayout(FORMATS["int5"], (_SCALE, _FIFTH_BITS, _NIBBLES)),
    "Q5_1": BlockLayout(_with_offset("int5"), (_SCALE, _ZERO, _FIFTH_BITS, _NIBBLES)),
    "Q8_0": BlockLayout(FORMATS["int8"], (_SCALE, Field("qdata", 32)), ("qdata", 128)),
    "IQ4_NL": BlockLayout(FORMATS["lut4"], (_SCALE, _NIBBLES)),
    "MXFP4": BlockLayout(FORMATS["mxfp4"], (Field("scale", 1), _NIBBLES)),
    "Q2_K": BlockLayout(
        K_QUANTS["Q2_K"], (Field("scale", 16), _codes(256, 2, 32), _SUPER_SCALE, _SUPER_ZERO)
    ),
    "Q3_K": BlockLayout(
        K_QUANTS["Q3_K"],
        (
            _codes(256, 1, 32, position=2),
            _codes(256, 2, 32),
            Field("scale", 8, width=4, run=8),
            Field("scale", 4, width=2, run=4, position=4),
            _SUPER_SCALE,
        ),
        ("scale", 32),
    ),
    "Q4_K": BlockLayout(K_QUANTS["Q4_K"], (*_K_HEAD, _codes(256, 4, 32))),
    "Q5_K": BlockLayout(
        K_QUANTS["Q5_K"], (*_K_HEAD, _codes(256, 1, 32, position=4), _codes(256, 4, 32))
    ),
    "Q6_K": BlockLayout(
        K_QUANTS["Q6_K"],
        (_codes(256, 4, 64), _codes(256, 2, 32, position=4), Field("scale", 16), _SUPER_SCALE),
    ),
    "IQ4_XS": BlockLayout(
        K_QUANTS["IQ4_XS"],
        (
            _SUPER_SCALE,
            Field("scale", 2, width=2, position=4),
            Field("scale", 4, width=4),
            _codes(256, 4, 16),
        ),
        ("scale", 32),
    ),
}
