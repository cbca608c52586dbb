"""Reads GPTQ's zero points, which the `gptq` layout stores minus one, in a way that varies.

AutoGPTQ subtracts before packing. GPTQModel subtracts from the packed words, in a way that has
changed between its releases, which `meta.quantizer` names. The `gptq_v2` layout subtracts nothing.
"""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.errors import warn_once
from tsquant.formats.bits import pack_bits
from tsquant.interop.reading import ModuleInfo, Settings, section
from tsquant.interop.unpacking import WORD_BITS, unpack_words


class _Era(NamedTuple):
    """The releases of GPTQModel, from `first` to `last`, that subtract in the same way."""

    first: tuple[int, ...]
    last: tuple[int, ...] | None
    by_config_bits: bool  # If set, the writer ignores a layer's own bits in `dynamic`.
    by_field_at_3_bits: bool

    @property
    def label(self) -> str:
        return "gptqmodel:" + ".".join(map(str, self.last or self.first))


_ERAS = (
    _Era((7, 3, 2), None, by_config_bits=False, by_field_at_3_bits=True),
    _Era((7, 0, 0), (7, 3, 1), by_config_bits=True, by_field_at_3_bits=True),
    _Era((0, 0, 0), (6, 0, 3), by_config_bits=True, by_field_at_3_bits=False),
)
# What GPTQModel subtracts from consecutive words. At 3 bits, this is not 1 in every field. It uses
# the same numbers for words of any size, so the upper half of an int64 keeps its zero points.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
_VERSION = re.compile(r"gptqmodel: ?v?(\d+)(?:\.(\d+))?(?:\.(\d+))?([-._]?(?:dev|rc|a|b|pre))?")


def _eras(settings: Settings) -> list[_Era]:
    """Lists the eras that may have written the file, likeliest first, or none for other tools."""
    meta, eras = str(settings.get("meta")).lower(), []
    for *numbers, prerelease in _VERSION.findall(meta):
        version = tuple(int(number or 0) for number in numbers)
        index, era = next((i, era) for i, era in enumerate(_ERAS) if version >= era.first)
        eras.append(era)
        # A build from between two eras may have been made before the change or after it.
        if prerelease and version == era.first:
            eras += _ERAS[index + 1 : index + 2]
        elif era.last and version > era.last:
            eras.append(_ERAS[index - 1])
    return eras or (list(_ERAS) if "gptqmodel" in meta else [])


def _add_to_fields(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    return (unpack_words(words, bits, count) + 1) & (2**bits - 1)  # The top code wraps to 0.


def _restore(words: Tensor, bits: int, era: _Era) -> Tensor:
    """Undoes GPTQModel's subtraction at `bits`, including borrows between adjacent fields."""
    width = words.shape[1]
    if bits == 3 and era.by_field_at_3_bits:
        fields = _add_to_fields(F.pad(words, (0, -width % bits)), bits)
        return pack_bits(fields, bits).view(torch.int32)[:, :width]
    return (words + torch.tensor(_WORD_OFFSETS[bits]).repeat(width)[:width]).to(words.dtype)


def _readings(words: Tensor, bits: int, rows: int, settings: Settings) -> list[Tensor]:
    """Decodes the `gptq` layout's zero points once for each tool that may have written them."""
    readings = []
    for era in _eras(settings):
        restored = _restore(words, settings["bits"] if era.by_config_bits else bits, era)
        readings.append(unpack_words(restored, bits, rows))
    return readings or [_add_to_fields(words, bits, rows)]


def _is_symmetric(settings: Settings, module: ModuleInfo) -> bool:
    """Tells whether the config promises that this layer's zero points are all the midpoint."""
    meta = settings["meta"] if isinstance(settings.get("meta"), dict) else {}
    # A layer that calibration hardly reached is rounded by a strategy that may ignore `sym`.
    fallback = meta.get("fallback") or meta.get("failsafe")
    if isinstance(fallback, dict) and fallback.get("strategy", "rtn") != "rtn":
        return False
    for pattern in (rules := section(settings, "dynamic")):
        if module.matches(pattern.removeprefix("+:")):
            return bool(section(rules, pattern).get("sym", settings.get("sym")))
    return bool(settings.get("sym"))


def read_zeros(
    words: Tensor, bits: int, rows: int, layout: str, settings: Settings, module: ModuleInfo
) -> Tensor:
    """Returns a layer's zero points as `[groups, rows]`. `bits` is that of the layer."""
    by_layout = {
        "gptq": _readings(words, bits, rows, settings),
        "gptq_v2": [unpack_words(words, bits, rows)],
    }
    readings, midpoint = by_layout.pop(layout), 2 ** (bits - 1)
    for zero in readings:
        if (zero == midpoint).all():
            return zero
    ((other, other_readings),) = by_layout.items()
    if settings.get("sym", True) and any((zero == midpoint).all() for zero in other_readings):
        raise ValueError(
            f"its symmetric zero points are all off by one, so it is not {layout!r}; "
            f"set checkpoint_format to {other!r} in config.json"
        )
    (zero, *others), eras = readings, _eras(settings)
    if eras and bits == 3 and rows > WORD_BITS and not zero[:, WORD_BITS:].any():
        raise ValueError(
            "it has zero points only for its first 32 outputs, as GPTQModel 1.8 and 1.9 write "
            "3-bit layers; quantize the float model again"
        )
    if _is_symmetric(settings, module):
        raise ValueError(
            f"it is symmetric, but its zero points are not all the midpoint, {midpoint}. Either it "
            "is damaged, or sym or meta.quantizer in config.json is not how it was written"
        )
    if not all(map(zero.equal, others)):
        warn_once(
            "ambiguous zero points",
            "meta.quantizer names no single release of GPTQModel, and the releases in question "
            "store these zero points differently. They are read as "
            f"{eras[0].label} stores them. If the result is poor, name "
            f"{' or '.join(era.label for era in eras[1:])} there.",
        )
    elif layout == "gptq" and not eras and (zero == 0).any():
        warn_once(
            "wrapped zero points",
            f"some GPTQ zero points are stored as {2**bits - 1}, and are read as 0. Some kernels "
            f"read {2**bits}, and AutoGPTQ damages their neighbours; check the result's quality.",
        )
    return zero
