"""Reads AWQ's GEMM layout. AWQ's input scales are already folded into the norms and weights."""

import torch
from torch import Tensor

from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.interop.gptq.reader import read_even_groups
from tsquant.interop.reading import ForeignModel, Found, ModuleInfo, Parts, Settings, take
from tsquant.interop.unpacking import integer_weight, unpack_words

_BITS = 4
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The position in a word of each of its eight outputs.
_WORDS_AT_A_TIME = 64


def _unpack(words: Tensor) -> Tensor:
    """Unpacks words of shape `[n, out / 8]` into codes of shape `[out, n]`."""
    codes = unpack_words(words, _BITS)
    return codes.unflatten(1, (-1, len(_NIBBLES)))[..., _NIBBLES].flatten(1).T


def _convert(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight:
    packed = take(parts, "qweight", (None, None), [torch.int32])
    columns, words = packed.shape
    scale, groups = read_even_groups(settings, parts, words * len(_NIBBLES), columns)
    zero = _unpack(take(parts, "qzeros", (len(scale), words), [torch.int32]))
    blocks = packed.split(_WORDS_AT_A_TIME, dim=1)
    stream = torch.cat([pack_bits(_unpack(block), _BITS) for block in blocks])
    return integer_weight(stream, _BITS, scale.T, zero, groups)


def find_awq_layers(source: ForeignModel) -> Found:
    settings = source.settings
    for field in ("version", "format", "checkpoint_format"):
        if (layout := str(settings.get(field) or "gemm").lower()) != "gemm":
            raise ValueError(f"its AWQ layout is {layout!r}, and only 'gemm' can be converted")
    if settings.get("backend") == "llm-awq":
        raise ValueError("its AWQ layout is that of llm-awq, and only 'gemm' can be converted")
    if settings.get("bits", _BITS) != _BITS:
        raise ValueError(f"it has {settings['bits']} bits, and AWQ converts at {_BITS}")
    return Found(source.claim_layers(["qweight"], ["qzeros", "scales"], _convert))
