"""AWQ checkpoints in the GEMM layout. AWQ's own scales are already in the norms and weights."""

from functools import partial

import torch
from torch import Tensor

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.formats import StoredWeight
from tsquant.formats.bits import pack_bits
from tsquant.interop.reading import Found, Parts, Place, Settings, claim_layers, positive, take
from tsquant.interop.unpacking import (
    SCALE_DTYPES,
    ceil_div,
    even_groups,
    integer_weight,
    unpack_words,
)

_BITS = 4
# Where in a word each of its eight outputs lies.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS_AT_A_TIME = 64


def _unpack(words: Tensor) -> Tensor:
    """From `[n, out / 8]` to `[out, n]`."""
    codes = unpack_words(words, _BITS, words.shape[1] * len(_NIBBLES))
    return codes.unflatten(1, (-1, len(_NIBBLES)))[..., _NIBBLES].flatten(1).T


def _convert(settings: Settings, parts: Parts, place: Place) -> StoredWeight:
    packed = take(parts, "qweight", (None, None), [torch.int32])
    columns, words = packed.shape
    size = columns if settings.get("group_size") == -1 else positive(settings, "group_size")
    count = ceil_div(columns, size)
    scale = take(parts, "scales", (count, words * len(_NIBBLES)), SCALE_DTYPES)
    zero = _unpack(take(parts, "qzeros", (count, words), [torch.int32]))
    blocks = packed.split(_WORDS_AT_A_TIME, dim=1)
    stream = torch.cat([pack_bits(_unpack(block), _BITS) for block in blocks])
    return integer_weight(stream, _BITS, scale.T, zero, even_groups(columns, size))


def find_layers(tensors: LazyTensors, settings: Settings) -> Found:
    for field in ("version", "format", "checkpoint_format"):
        if (layout := str(settings.get(field) or "gemm").lower()) != "gemm":
            raise ValueError(f"its AWQ layout is {layout!r}, and only 'gemm' can be converted")
    if settings.get("backend") == "llm-awq":
        raise ValueError("its AWQ layout is that of llm-awq, and only 'gemm' can be converted")
    if settings.get("bits", _BITS) != _BITS:
        raise ValueError(f"it has {settings['bits']} bits, and AWQ converts at {_BITS}")
    others = ("qzeros", "scales")
    return Found(claim_layers(tensors, ["qweight"], others, partial(_convert, settings)))
